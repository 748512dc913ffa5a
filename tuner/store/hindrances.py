"""What can hold a device back while it is timed."""

import re
from collections.abc import Iterable
from enum import Enum


class Hindrance(Enum):
    CPU_BUSY = "cpu_busy"
    GPU_BUSY = "gpu_busy"
    SLOW_COPY = "slow_copy"
    POWER_LIMIT = "power_limit"
    TEMPERATURE = "temperature"
    HARDWARE_SLOWDOWN = "hardware_slowdown"

    @property
    def note(self) -> str:
        return _NOTES[self]

    @property
    def is_other_work(self) -> bool:
        """Other work distorts ratios. Throttling is only how a card runs under load."""
        return self in (Hindrance.CPU_BUSY, Hindrance.GPU_BUSY, Hindrance.SLOW_COPY)


_NOTES = {
    Hindrance.CPU_BUSY: "the CPU was busy with other work",
    Hindrance.GPU_BUSY: "the GPU was busy before tuning began",
    Hindrance.SLOW_COPY: "the GPU was busy or throttled: it copied far slower than at the start",
    Hindrance.POWER_LIMIT: "the GPU was throttled by its power limit",
    Hindrance.TEMPERATURE: "the GPU was throttled by its temperature",
    Hindrance.HARDWARE_SLOWDOWN: "the GPU was throttled by a hardware slowdown",
}
# Release 0.1 stored only the notes. This is a file format, so it stays when a note is reworded.
_RELEASED_NOTES = {
    Hindrance.CPU_BUSY: "the CPU was busy with other work",
    Hindrance.GPU_BUSY: r"the GPU was \d+% busy before tuning began",
    Hindrance.SLOW_COPY: "the GPU was busy or throttled: .*",
    Hindrance.POWER_LIMIT: "the GPU was throttled by its power limit",
    Hindrance.TEMPERATURE: "the GPU was throttled by its temperature",
    Hindrance.HARDWARE_SLOWDOWN: "the GPU was throttled by a hardware slowdown",
}


def from_released_notes(notes: Iterable[str]) -> tuple[Hindrance, ...]:
    patterns = _RELEASED_NOTES.items()
    return tuple(kind for note in notes for kind, text in patterns if re.fullmatch(text, note))
