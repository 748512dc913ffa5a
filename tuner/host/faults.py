"""What is wrong with a machine, and how to mend it: pure functions of its facts."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.device import Device, cuda_target
from tuner.host.machine import Card, Hardware, Machine

DEFAULT_BUILD = "cu130"  # what a plain `pip install torch` brings
_OLDEST_SM = 50
_OLDEST_SM_OF_CUDA_13 = 75
_ROCM_VERSION = (7, 2)
_ROCM_BUILD = "rocm{}.{}".format(*_ROCM_VERSION)
# A Radeon runs the code of its generation's first card if HSA_OVERRIDE_GFX_VERSION names that one.
_OVERRIDES = {"gfx103": ("gfx1030", "10.3.0"), "gfx110": ("gfx1100", "11.0.0")}
# What tuning the default workload takes; that of a CPU is smaller.
_GPU_NEED_BYTES, _CPU_NEED_BYTES = 3 * 10**9, 10**9


@dataclass(frozen=True)
class Fault:
    problem: str
    mend: str
    stops: str | None = None  # the device on which nothing can be tuned until it is mended

    def __str__(self) -> str:
        return f"{self.problem}; {self.mend}"


def diagnose(machine: Machine) -> list[Fault]:
    faults = [
        Fault(*first, stops=name)
        for name, card in machine.cards.items()
        # One cause has many symptoms, so only the first is named.
        if (first := next(_card_faults(machine, card), None))
    ]
    if error := machine.compiler_errors.get("cpu"):
        problem, _, mend = error.partition("; ")
        faults.append(Fault(problem, mend, stops="cpu"))
    stopped = {fault.stops for fault in faults}
    usable = [card for name, card in machine.cards.items() if name not in stopped]
    return [*faults, *_older_targets(machine, usable), *_warnings(machine)]


def memory_fault(device: str, free_bytes: int) -> Fault | None:
    need_bytes = _CPU_NEED_BYTES if device == "cpu" else _GPU_NEED_BYTES
    if free_bytes >= need_bytes:
        return None
    return Fault(
        f"{device} has {free_bytes / 1e9:.1f} GB of memory free and the default workload takes up "
        f"to {need_bytes / 1e9:.0f} GB, so shapes may be skipped",
        "close the programs that hold memory, or tune smaller shapes with --shape",
    )


def unfused_baseline_fault(device: Device) -> Fault:
    """For a GPU on which PyTorch has no fused attention."""
    # PyTorch's fused kernels need matrix units, and it holds them back on some cards with WMMA.
    held_back = (
        "run `export TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1`, or if that is set, install a "
        "newer PyTorch"
    )
    return Fault(
        f"PyTorch has no fused attention on the {device.name} ({device.arch}), so kernels can be "
        "compared only with unfused attention, which is easy to beat",
        held_back if device.matrix_units == "wmma" else "say so beside any speed-up that you quote",
    )


def default_build_fault(hardware: Hardware, python: str) -> Fault | None:
    """Why a plain `pip install torch` would be of no use on this hardware, or None."""
    if not hardware.cards or build_for(card := hardware.cards[0], hardware) == DEFAULT_BUILD:
        return None
    driver = hardware.driver_cuda if card.vendor == "nvidia" else None
    under = f" under a driver for CUDA {driver[0]}.{driver[1]}" if driver else ""
    problem = f"PyTorch's default build cannot use the {card.name} ({card.arch}){under}"
    return Fault(problem, build_mend(card, hardware, python), stops="cuda:0")


def build_for(card: Card, hardware: Hardware) -> str | None:
    """The PyTorch build that runs on this card with this driver, if there is one."""
    if card.vendor == "amd":
        return _ROCM_BUILD
    driver = hardware.driver_cuda or (13, 0)
    if driver >= (13, 0) and card.sm >= _OLDEST_SM_OF_CUDA_13:
        return DEFAULT_BUILD
    if card.sm >= 100:
        return "cu128" if driver >= (12, 8) else None
    return "cu126" if driver >= (12, 0) and card.sm >= _OLDEST_SM else None


def build_mend(card: Card, hardware: Hardware, python: str) -> str:
    if build := build_for(card, hardware):
        command = (
            f"{shlex.quote(python)} -m pip install --force-reinstall torch "
            f"--index-url https://download.pytorch.org/whl/{build}"
        )
        if card.arch.startswith("gfx103") and card.arch != "gfx1030":  # no wheel has their code
            return f"{_override_mend('gfx1030', '10.3.0')}, and install the ROCm build: {command}"
        return f"install the build for this card: {command}"
    if card.sm < _OLDEST_SM:
        return "no PyTorch build runs on so old a card, so use a newer one"
    return "update the NVIDIA driver to release 580 or later"


def _override_mend(arch: str, version: str) -> str:
    return f"run `export HSA_OVERRIDE_GFX_VERSION={version}`, so that it takes the code for {arch}"


def _rocm_mend(machine: Machine, card: Card) -> str:
    """For a card that the installed ROCm build of PyTorch, or its compiler, has no code for."""
    arch, version = _OVERRIDES.get(card.arch[:-1], ("", ""))
    if card.arch != arch and arch in machine.torch.archs:
        # The variable acts on every card, and one of another generation would crash.
        if all(other.arch[:-1] == card.arch[:-1] for other in machine.cards.values()):
            return _override_mend(arch, version)
        return f"use another card, or hide the others and {_override_mend(arch, version)}"
    installed = re.search(r"rocm(\d+)\.(\d+)", machine.torch.version)
    if installed and tuple(map(int, installed.groups())) >= _ROCM_VERSION:
        return f"install a PyTorch that AMD's ROCm documentation lists for {card.arch}"
    return build_mend(card, machine.hardware, machine.python)


def _compiler_target(machine: Machine, card: Card) -> str | None:
    """What this machine's compiler builds for the card, or None if it can build nothing."""
    if not machine.compiler_archs or card.arch in machine.compiler_archs:
        return card.arch
    return cuda_target(card.arch, machine.compiler_archs) if card.vendor == "nvidia" else None


def _card_faults(machine: Machine, card: Card) -> Iterator[tuple[str, str]]:
    torch, driver = machine.torch, machine.hardware.driver_cuda
    mend = build_mend(card, machine.hardware, machine.python)
    which = f"the {card.name} ({card.arch})"
    if torch.vendor != card.vendor:
        kind = {"cpu": "a CPU-only", "nvidia": "a CUDA", "amd": "a ROCm"}[torch.vendor]
        yield f"PyTorch {torch.version} is {kind} build and cannot use {which}", mend
    if card.vendor == "nvidia" and not torch.cards and driver and driver[0] < torch.cuda_major:
        either = build_for(card, machine.hardware) and card.sm >= _OLDEST_SM_OF_CUDA_13
        yield (
            f"the NVIDIA driver is too old: it runs CUDA {driver[0]}.{driver[1]}, and PyTorch "
            f"{torch.version} needs CUDA {torch.cuda_major}",
            f"update the driver, or {mend}" if either else mend,
        )
    lacking = _rocm_mend(machine, card) if card.vendor == "amd" else mend
    if _compiler_target(machine, card) is None:
        yield f"{machine.compilers[card.vendor]} cannot compile for {which}", lacking
    if torch.archs and not any(_runs_on(built, card) for built in torch.archs):
        built = " ".join(torch.archs)
        yield f"PyTorch {torch.version} has no code for {which}, only for {built}", lacking
    if error := machine.compiler_errors.get(card.vendor):
        yield error.rpartition("; ")[0] or error, mend
    if not torch.cards:
        yield f"PyTorch {torch.version} cannot open {which}", _ACCESS_MENDS[card.vendor]


_ACCESS_MENDS = {
    "nvidia": "see that `nvidia-smi` works, and that CUDA_VISIBLE_DEVICES does not hide the card",
    "amd": "join the groups that may use it (`sudo usermod -aG render,video $USER`, then log in "
    "again), and see that HIP_VISIBLE_DEVICES does not hide it",
}


def _runs_on(built: str, card: Card) -> bool:
    if match := re.fullmatch(r"(sm|compute)_(\d+)([a-z]?)", built):
        kind, sm, suffix = match[1], int(match[2]), match[3]
        if suffix == "a":
            return sm == card.sm
        # Machine code runs on later cards of its generation, and PTX on all later cards.
        return sm <= card.sm and (kind == "compute" or sm // 10 == card.sm // 10)
    if built.endswith("-generic"):  # as in gfx11-generic and gfx10-3-generic
        return card.arch.startswith(built.removesuffix("-generic").replace("-", ""))
    return built.partition(":")[0] == card.arch


def _older_targets(machine: Machine, cards: list[Card]) -> Iterator[Fault]:
    for card in dict.fromkeys(cards):
        if (target := _compiler_target(machine, card)) != card.arch:
            yield Fault(
                f"{machine.compilers[card.vendor]} does not know the {card.name} ({card.arch}), so "
                f"kernels are built for {target}, which it runs too",
                "install a PyTorch for a newer CUDA to compile them for the card itself",
            )


def _warnings(machine: Machine) -> Iterator[Fault]:
    if status := machine.hardware.driver_error:
        yield Fault(
            f"the NVIDIA driver does not start (error {status}), so no NVIDIA GPU can be used",
            "restart the machine if the driver was just updated; in a container, pass --gpus all",
        )
    if machine.cache_error:
        yield Fault(
            f"the cache {machine.cache} cannot be written ({machine.cache_error}), so every run "
            "compiles again",
            "set TUNER_CACHE to a folder that you can write",
        )
    if machine.tune_owner not in (None, "tuner"):
        yield Fault(
            f"the `tune` command here belongs to the package {machine.tune_owner}",
            "run `python -m tuner` or `attention-tuner` instead",
        )
