"""What is installed on this machine. The set-up script uses this too, before any dependency is."""

import ctypes
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tuner.core.errors import TunerError

_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_NO_DEVICE = 100  # of CUresult
_CAPABILITY = (75, 76)  # of CUdevice_attribute: the major and the minor number
# The cards that PyTorch's ROCm wheels have code for, and the RX 6700, 6600 and 6500, which run the
# RX 6800's. Many processors hold a smaller Radeon, and it is no fault that PyTorch cannot use that.
_USABLE_AMD_ARCHS = re.compile("gfx(908|90a|942|950|103[0124]|110[0-3]|115[01]|120[01])")


@dataclass(frozen=True)
class Card:
    vendor: str
    name: str
    arch: str

    @property
    def sm(self) -> int:
        return int(self.arch.removeprefix("sm_")) if self.vendor == "nvidia" else 0


@dataclass(frozen=True)
class Hardware:
    """The GPUs as their drivers report them, whatever PyTorch sees."""

    cards: tuple[Card, ...] = ()
    driver_cuda: tuple[int, int] | None = None  # the newest CUDA that NVIDIA's driver runs
    driver_error: int = 0  # why NVIDIA's driver does not start


@dataclass(frozen=True)
class Torch:
    version: str
    vendor: str  # whose GPUs it was built for, or cpu
    cuda_major: int = 0
    archs: tuple[str, ...] = ()  # as in sm_80, compute_90 and gfx942
    cards: tuple[Card, ...] = ()  # those that it can open


@dataclass(frozen=True)
class Machine:
    python: str
    hardware: Hardware
    torch: Torch
    compilers: Mapping[str, str] = field(default_factory=dict)  # versions, by vendor
    compiler_errors: Mapping[str, str] = field(default_factory=dict)
    compiler_archs: tuple[str, ...] = ()  # of the compiler for PyTorch's GPUs; empty if unknown
    tune_owner: str | None = None  # the package whose `tune` the shell finds first
    cache: str = ""
    cache_error: str | None = None

    @property
    def cards(self) -> dict[str, Card]:
        """By the name that `--device` takes, or will take once PyTorch can open the card."""
        cards = self.torch.cards or self.hardware.cards
        return {f"cuda:{index}": card for index, card in enumerate(cards)}


def examine() -> Machine:
    from tuner.backends import compiler_for
    from tuner.core.paths import cache_folder

    torch = installed_torch()
    compilers, errors = {}, {}
    for vendor in dict.fromkeys((torch.vendor, "cpu")):
        try:
            compilers[vendor] = compiler_for(vendor).version()
        except TunerError as error:
            errors[vendor] = str(error)
    return Machine(
        python=sys.executable or "python",
        hardware=find_hardware(),
        torch=torch,
        compilers=compilers,
        compiler_errors=errors,
        compiler_archs=() if torch.vendor in errors else compiler_for(torch.vendor).architectures(),
        tune_owner=script_owner("tune"),
        cache=str(cache_folder()),
        cache_error=write_error(cache_folder()),
    )


def find_hardware() -> Hardware:
    nvidia = _nvidia()
    amd = amd_cards(_KFD_NODES) if Path("/dev/kfd").exists() else ()
    return Hardware(nvidia.cards + amd, nvidia.driver_cuda, nvidia.driver_error)


def _nvidia() -> Hardware:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Hardware()

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        cuda[function](ctypes.byref(answer), *arguments)
        return answer.value

    def card(index: int) -> Card:
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", number, device) for number in _CAPABILITY)
        return Card("nvidia", name.value.decode(errors="replace"), f"sm_{major}{minor}")

    if status := cuda.cuInit(0):
        return Hardware(driver_error=0 if status == _NO_DEVICE else status)
    version = ask("cuDriverGetVersion")
    cards = tuple(map(card, range(ask("cuDeviceGetCount"))))
    return Hardware(cards, (version // 1000, version % 1000 // 10))


def amd_cards(nodes: Path) -> tuple[Card, ...]:
    """From the kernel driver's list, which needs no ROCm. There, 90010 stands for gfx90a."""
    cards = []
    for path in sorted(nodes.glob("*/properties")):
        try:
            found = re.search(r"^gfx_target_version (\d+)", path.read_text(), re.MULTILINE)
        except OSError:  # a container may not read the nodes of cards that it was not given
            continue
        number = int(found[1]) if found else 0
        arch = f"gfx{number // 10000}{number // 100 % 100:x}{number % 100:x}"
        if _USABLE_AMD_ARCHS.fullmatch(arch):
            cards.append(Card("amd", "AMD GPU", arch))
    return tuple(cards)


def installed_torch() -> Torch:
    import torch

    if not (torch.version.hip or torch.version.cuda):
        return Torch(str(torch.__version__), "cpu")
    vendor = "amd" if torch.version.hip else "nvidia"

    def card(index: int) -> Card:
        found = torch.cuda.get_device_properties(index)
        arch = found.gcnArchName if vendor == "amd" else f"sm_{found.major}{found.minor}"
        return Card(vendor, found.name, arch.partition(":")[0])

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Torch(
        version=str(torch.__version__),
        vendor=vendor,
        cuda_major=int((torch.version.cuda or "0").partition(".")[0]),
        # The public `get_arch_list` is empty exactly when it is needed: where no card opens.
        archs=tuple((torch._C._cuda_getArchFlags() or "").split()),
        cards=tuple(map(card, range(count))),
    )


def has_fused_attention(device_name: str) -> bool:
    """Whether PyTorch has a fused kernel for the most ordinary call on this GPU, which it opens."""
    import torch

    cuda = torch.backends.cuda
    rows = torch.empty(1, 1, 64, 64, dtype=torch.float16, device=device_name)
    call = cuda.SDPAParams(rows, rows, rows, None, 0.0, False, False)
    return cuda.can_use_efficient_attention(call) or cuda.can_use_flash_attention(call)


def script_owner(command: str) -> str | None:
    """The package behind a command that pip installed; None if that cannot be told."""
    if (path := shutil.which(command)) is None or not os.access(path, os.R_OK):
        return None
    with Path(path).open("rb") as script:
        found = re.search(rb"^from (\w+)[\w.]* import ", script.read(4096), re.MULTILINE)
    return found[1].decode() if found else None


def write_error(folder: Path) -> str | None:
    """Why nothing can be saved in this folder, or None. It leaves no trace."""
    try:
        existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(bytes(4096))
    except OSError as error:
        return error.strerror
    return None
