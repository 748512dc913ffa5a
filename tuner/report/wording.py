"""Figures as text."""

import math
from collections.abc import Sequence

from tuner.report.document import Code
from tuner.store.records import Cause, Contender, Trial

TIMES = "\N{MULTIPLICATION SIGN}"
MICROSECONDS = "\N{MICRO SIGN}s"


def digits(value: float, significant: int = 3) -> str:
    if not 1e-4 <= abs(value) < 1e12:
        return f"{value:.{significant}g}"
    decimals = max(0, significant - 1 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def amount(trial: Trial) -> str:
    """Without its unit, which a heading gives."""
    return digits(trial.value, 4)


def reach(contender: Contender) -> str:
    """Half the width of its 95% interval."""
    if contender.interval is None or not contender.value:
        return ""
    low, high = contender.interval
    return f"±{size((high - low) / 2 / abs(contender.value))}"


def size(fraction: float, sign: str = "") -> str:
    """A difference in percent, with no more digits than mean something."""
    decimals = 2 if abs(fraction) < 0.001 else 1 if abs(fraction) < 1 else 0
    return f"{fraction:{sign},.{decimals}%}"


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1}f}{TIMES}"


def percent(fraction: float) -> str:
    """Never rounded to all or nothing, unless it is that."""
    return f"{min(max(fraction, 0.001), 0.999):.1%}" if 0 < fraction < 1 else f"{fraction:.0%}"


def prefixed(value: float, unit: str = "") -> str:
    """Such as 12.3 MB, in powers of 1000."""
    power = min(int(math.log10(value) // 3), 4) if value >= 1 else 0
    number = digits(value / 1000**power) if power else f"{value:.3g}"
    return f"{number} {('', 'k', 'M', 'G', 'T')[power]}{unit}".rstrip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def numbered(numbers: Sequence[int]) -> str:
    """Such as `shapes 1-4, 7`."""
    present = set(numbers)
    firsts = sorted(n for n in present if n - 1 not in present)
    lasts = sorted(n for n in present if n + 1 not in present)
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return f"shape{'s' * (len(present) > 1)} {', '.join(runs)}"


def kernel_name(trial: Trial) -> str:
    if library := trial.candidate.library:
        return f"{library.title} {trial.candidate.backend}"
    return Code(trial.kernel)


def failure(trial: Trial) -> str:
    if trial.cause is Cause.OUT_OF_MEMORY:
        return "out of memory"
    return trial.status.replace("_", " ")
