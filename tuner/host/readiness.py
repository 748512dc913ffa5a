"""Whether a device can be tuned on."""

from tuner.core.errors import TunerError
from tuner.host.faults import diagnose
from tuner.host.machine import Machine, examine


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


def chosen_device(machine: Machine, device_name: str | None) -> str:
    name = device_name or ("cuda" if machine.cards else "cpu")
    return "cuda:0" if name == "cuda" else name
