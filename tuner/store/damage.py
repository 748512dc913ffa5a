"""Records that have the right types, but that no run can have written."""

from collections.abc import Iterable

from tuner.core.limits import LARGEST_FIGURE, SMALLEST_FIGURE
from tuner.store.lookup import check_device
from tuner.store.records import TORCH, Contender, Final, Manifest, Trial


def check_record(record: Manifest | Trial | Final) -> None:
    """Raises ValueError, so that whoever has read a record can compute with it."""
    match record:
        case Manifest(device=device):
            if (device is None) == bool(record.workload):
                raise ValueError("it is damaged: a device and a workload go together")
            if device:
                check_device(device)
        case Trial():
            _check_trial(record)
        case Final():
            _check_final(record)


def _check_trial(trial: Trial) -> None:
    if trial.kernel == TORCH and "backend" not in trial.config:
        raise ValueError("a config of PyTorch's must name its backend")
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
