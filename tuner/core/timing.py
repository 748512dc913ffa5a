"""The ways of timing a call. Times that were taken in different ways are never compared."""

from enum import StrEnum

from tuner.core.device import Device

# The most that the interval of a quiet GPU's long samples counts for, as a fraction of the time.
# Two such samples often have an interval of 50%, while their mean scatters by 2 or 3%.
LONG_SAMPLE_NOISE = 0.05


class TimingMethod(StrEnum):
    # Each call follows the one before it. On a GPU that lets a call start while its predecessor is
    # ending, as it never can in a model. A file that names no method was timed like this.
    BACK_TO_BACK = "back_to_back"
    # Each call follows a small ordinary kernel, and that kernel's own time is taken off.
    BEHIND_KERNEL = "behind_kernel"

    @classmethod
    def for_device(cls, device: Device) -> "TimingMethod":
        """How new times are taken. A call on a CPU returns when it is done, so none overlap."""
        return cls.BACK_TO_BACK if device.vendor == "cpu" else cls.BEHIND_KERNEL

    @property
    def phrase(self) -> str:
        return "back to back" if self is TimingMethod.BACK_TO_BACK else "behind a small kernel"
