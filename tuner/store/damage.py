"""Finds values that have the right types, but that no run can have written."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import fields, is_dataclass
from typing import Any

from tuner.core.device import VENDORS, Device
from tuner.core.errors import unknown
from tuner.core.limits import LARGEST_FIGURE, SMALLEST_FIGURE
from tuner.core.problem import Problem
from tuner.store.entries import AnyEntry, Baseline, Choice, Entry, ProgramEntry
from tuner.store.records import Contender, Final, Manifest, Trial

# By vendor, the patterns of `arch` and the choices of `matrix_units`.
_ARCHS = {
    "nvidia": "sm_[1-9][0-9]{1,2}",
    "amd": "gfx[0-9a-f]{3,4}",
    "cpu": "avx512_bf16|avx512|avx2|sse2|neon",
}
_UNITS = {"nvidia": ("none", "mma", "wgmma"), "amd": ("none", "wmma", "mfma"), "cpu": ("none",)}


def check_names(plain: dict[str, Any], value: Any, allows_notes: bool = True) -> None:
    """Raises ValueError for a field of `plain` that `value`, which was read from it, has lost.

    A field of the user's own may stand as a note, but not in a problem, whose meaning it might
    change, and not where it looks like a misspelling of a field that then took its default.
    """
    known = [field.name for field in fields(value)]
    for name in plain:
        if name not in known:
            absent = [other for other in known if other not in plain]
            is_note = allows_notes and not isinstance(value, Problem)
            if not is_note or difflib.get_close_matches(name, absent, cutoff=0.85):
                raise unknown(f"{type(value).__name__.lower()} field", name, known)
        elif is_dataclass(inner := getattr(value, name)):
            check_names(plain[name], inner, allows_notes)
        elif isinstance(inner, tuple) and inner and is_dataclass(inner[0]):
            for written, item in zip(plain[name], inner, strict=True):
                check_names(written, item, allows_notes)


def check_device(device: Device) -> None:
    """Raises ValueError for facts that no device has."""
    if device.vendor not in VENDORS:
        raise unknown("vendor", device.vendor, VENDORS)
    if not re.fullmatch(_ARCHS[device.vendor], device.arch):
        raise ValueError(f"{device.arch!r} is not an arch of the vendor {device.vendor}")
    if device.matrix_units not in _UNITS[device.vendor]:
        raise unknown(f"{device.vendor} matrix_units", device.matrix_units, _UNITS[device.vendor])
    if device.vendor != "cpu" and device.warp_size not in (32, 64):
        raise ValueError(f"a GPU's warp_size must be 32 or 64, not {device.warp_size}")
    for name, value in vars(device).items():
        least = 1 if name == "multiprocessors" else 0
        most = 2**50 if name in ("memory_bytes", "cache_bytes") else 2**24
        if isinstance(value, int) and not least <= value <= most:
            raise ValueError(f"the device's {name} must be from {least} to {most}, not {value}")


def check_entry(entry: AnyEntry) -> None:
    """Raises ValueError for figures that no final gives."""
    if isinstance(entry, ProgramEntry):
        _check_metrics(entry)
    else:
        _check_figures(entry)


def check_record(record: Manifest | Trial | Final) -> None:
    """Raises ValueError, so that whoever has read a record can compute with it."""
    match record:
        case Manifest(device=device):
            if (device is None) if record.workload else (device and not record.machine):
                raise ValueError("it is damaged: a device and a workload go together")
            if device:
                check_device(device)
        case Trial():
            _check_trial(record)
        case Final():
            _check_final(record)


def _check_trial(trial: Trial) -> None:
    if (library := trial.candidate.library) and not trial.candidate.backend:
        raise ValueError(f"a config of {library.title}'s must name its backend")
    times = [trial.time_us]
    if isinstance(trial, Contender):
        if len(trial.samples) == 1:
            raise ValueError("one sample gives no interval")
        if trial.metric is None:  # a program's metric may be any number
            times += trial.samples
            _require_amounts("an interval", trial.interval or ())
    _require_amounts("a time", times, may_be_zero=False)
    _require_amounts("a tolerance", [trial.tolerance])
    counts = [trial.compared, trial.shared_bytes, trial.resident_blocks, trial.peak_bytes]
    if used := trial.resources:
        counts += (used.registers, used.spill_bytes, used.static_shared_bytes)
    _require_amounts("a count", counts)


def _check_final(final: Final) -> None:
    for contender in (*final.contenders, *final.neighbours):
        _check_trial(contender)
    for chosen in map(final.at, (final.winner, final.own, final.baseline)):
        if chosen and not (chosen.status == "ok" and chosen.interval):
            raise ValueError("its winner or its baseline was not measured")
    _require_amounts("a figure", (final.seconds, final.noise, final.sustained_speedup))
    if final.ceilings:
        _require_amounts("a ceiling", vars(final.ceilings).values(), may_be_zero=False)


def _require_amounts(what: str, values: Iterable[float | None], may_be_zero: bool = True) -> None:
    for value in values:
        if value is None or (value == 0 and may_be_zero):
            continue
        if not SMALLEST_FIGURE < value < LARGEST_FIGURE:
            raise ValueError(f"{what} of {str(value)[:40]} cannot be right")


def _check_figures(entry: Entry) -> None:
    timed: tuple[Choice | Baseline | None, ...] = (entry, entry.own, entry.baseline)
    if (shortest := min(one.time_us for one in timed if one)) <= 0:
        raise ValueError(f"time_us must be above 0, not {shortest}")
    figures = [one.time_us for one in timed if one]
    figures += (x for c in entry.choices for x in (*c.interval_us, c.error, c.tolerance))
    if shortest < SMALLEST_FIGURE or max(figures) > LARGEST_FIGURE:
        raise ValueError(f"a figure is outside the limits, {SMALLEST_FIGURE} to {LARGEST_FIGURE}")
    for choice in entry.choices:
        if not 0 <= choice.interval_us[0] <= choice.interval_us[1]:
            raise ValueError(f"interval_us {list(choice.interval_us)} must be [low, high]")
        if min(choice.error, choice.tolerance) < 0:
            raise ValueError("error and tolerance cannot be negative")


def _check_metrics(entry: ProgramEntry) -> None:
    low, high = entry.interval
    if max(map(abs, (entry.metric, low, high, entry.start_metric or 0))) > LARGEST_FIGURE:
        raise ValueError(f"a figure is over the limit of {LARGEST_FIGURE}")
    if low > high:
        raise ValueError(f"interval {[low, high]} must be [low, high]")
