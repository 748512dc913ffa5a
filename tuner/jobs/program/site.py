"""The card and the machine that a program runs on. PyTorch tells, in a process that then ends."""

import contextlib
import os
import platform
import sys
from dataclasses import dataclass, field

from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.versions import own_versions
from tuner.jit.child import Child

_DEADLINE_S = 300


@dataclass(frozen=True)
class Site:
    device: Device | None  # None if it could not be identified, and then `doubt` says why
    machine: str = ""
    versions: dict[str, str] = field(default_factory=own_versions)
    doubt: str = ""


def find_site(device_name: str | None) -> Site:
    """A program needs nothing of ours, so a card that PyTorch cannot open is no error.

    The child keeps none of the card's memory from the program.
    """
    # The threads in use are part of a CPU's identity, so the application's choice carries over.
    torch = sys.modules.get("torch")
    with contextlib.closing(
        Child(_DeviceProbe, torch.get_num_threads() if torch else None)
    ) as child:
        try:
            return child.call("site", device_name, timeout_s=_DEADLINE_S)
        except (TunerError, RuntimeError, ImportError, OSError) as error:
            return Site(None, doubt=f"the device cannot be identified ({error})")


class _DeviceProbe:
    def __init__(self, threads: int | None) -> None:
        import torch

        if threads:
            torch.set_num_threads(threads)

    def site(self, device_name: str | None) -> Site:
        from tuner.backends import open_backend
        from tuner.host.machine import find_hardware, installed_torch
        from tuner.measuring.probes import driver_version

        cpu = open_backend("cpu").device
        machine = (
            f"{cpu.name}, {os.cpu_count()} threads, {cpu.memory_bytes / 2**30:.0f} GiB, "
            f"{platform.system()} {platform.machine()}"
        )
        # A card that only its driver knows must not pass for the CPU.
        cards = installed_torch().cards or find_hardware().cards
        models = list(dict.fromkeys(f"{card.name} ({card.arch})" for card in cards))
        try:
            backend = open_backend(device_name or ("cuda" if cards else "cpu"))
        except (TunerError, RuntimeError) as error:
            doubt = f"the device cannot be identified ({error})"
            return Site(None, ", ".join([machine, *models]), doubt=doubt)
        versions, doubt = own_versions(), ""
        if backend.device.vendor != "cpu" and (driver := driver_version(backend)):
            versions["driver"] = driver
        if len(models) > 1 and not device_name:
            doubt = f"of several GPUs, this takes {models[0]}; --device can name another"
        return Site(backend.device, machine, versions, doubt)
