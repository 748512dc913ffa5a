"""Whether a device can be tuned on."""

from tuner.backends.backend import Backend
from tuner.core.errors import TunerError
from tuner.host.faults import Fault, diagnose, memory_fault, unfused_baseline_fault
from tuner.host.machine import Machine, examine, has_fused_attention


def require_ready(device_name: str | None) -> list[str]:
    """Raises TunerError if nothing can be tuned on this device, and else returns the warnings."""
    machine = examine()
    name = chosen_device(machine, device_name)
    faults = diagnose(machine)
    for fault in faults:
        if fault.stops == name:
            other = "" if name == "cpu" else "\nTo tune on the CPU instead, pass --device cpu."
            raise TunerError(f"{fault}{other}")
    return [str(fault) for fault in faults if fault.stops is None]


def device_warnings(backend: Backend) -> list[Fault]:
    """Those that show only once the device is open."""
    name, device = str(backend.torch_device), backend.device
    unfused = device.vendor != "cpu" and not has_fused_attention(name)
    scarce = memory_fault(name, backend.free_bytes())
    return [*filter(None, [scarce]), *([unfused_baseline_fault(device)] if unfused else [])]


def chosen_device(machine: Machine, device_name: str | None) -> str:
    name = device_name or ("cuda" if machine.cards else "cpu")
    return "cuda:0" if name == "cuda" else name
