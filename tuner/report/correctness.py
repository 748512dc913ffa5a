"""How near the reference the kernels came, and every config that was rejected."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from tuner.report import wording
from tuner.report.document import Block, Cell, Code, Fold, Highlight, Paragraph, table
from tuner.report.result import SHORT
from tuner.report.subjects import Tuned
from tuner.report.wording import counted, percent
from tuner.store.records import Candidate, Trial

UNCHECKED = "Correctness was not checked: the space has no check command."
_LONGEST_REASON = 300


def highlight(tuned: list[Tuned], checked: bool) -> Highlight:
    statuses = [trial.status for subject in tuned for trial in subject.trials]
    label = "trials passed the check" if checked else "trials ran, unchecked"
    return Highlight(f"{statuses.count('ok'):,} of {len(statuses):,}", label)


def blocks(tuned: list[Tuned], checked: bool) -> Iterator[Block]:
    trials = [trial for subject in tuned for trial in subject.trials]
    if not checked:
        yield Paragraph(UNCHECKED)
    yield Paragraph(_pass_rate(trials, checked) + _largest_error(trials))
    if rows := [_row(shape) for shape in tuned if shape.problem and shape.trials]:
        legend = Paragraph(
            "The error is the winner's largest difference from the reference in any case, those "
            "with peaked scores included. The tolerance is that case's."
        )
        yield Fold("The check of each shape", (table(rows), legend), len(rows) <= SHORT)
    if rejected := _rejected(tuned):
        title = f"{counted(len(rejected), 'rejected config')}, with the reasons"
        listing = table(rejected, ("kernel", "config", "status", "reason", "on"))
        yield Fold(title, (listing,), len(rejected) <= SHORT)


def _pass_rate(trials: list[Trial], checked: bool) -> str:
    if not trials:
        return "No trial has finished."
    statuses = Counter(trial.status for trial in trials)
    passed = statuses.pop("ok", 0)
    verb = "passed the check" if checked else "gave a metric"
    text = (
        f"{passed:,} of {counted(len(trials), 'trial')} {verb} ({percent(passed / len(trials))})."
    )
    others = [f"{status.replace('_', ' ')} ({count:,})" for status, count in statuses.most_common()]
    return f"{text} Rejected: {wording.listed(others)}." if others else text


def _largest_error(trials: list[Trial]) -> str:
    judged = [(t.error, t.tolerance) for t in trials if t.status == "ok" and t.tolerance]
    errors = [(error, tolerance) for error, tolerance in judged if error is not None]
    if not errors:
        return ""
    error, tolerance = max(errors)
    return (
        f" In all, {sum(trial.compared for trial in trials):,} elements were compared with the "
        f"reference. The largest error that passed was {error:.2e}, under a tolerance of "
        f"{tolerance:.2e}."
    )


def _row(shape: Tuned) -> dict[str, Cell | str | None]:
    row: dict[str, Cell | str | None] = dict(shape.label)
    if (winner := shape.winner) and winner.error is not None and winner.tolerance:
        share = winner.error / winner.tolerance
        row |= {
            "largest error": f"{winner.error:.2e}",
            "tolerance": f"{winner.tolerance:.2e}",
            "used": Cell(f"{share:.0%}", bar=min(share, 1)),
            "elements compared": f"{winner.compared:,}",
        }
    passed, count = sum(trial.status == "ok" for trial in shape.trials), len(shape.trials)
    return row | {"pass rate": Cell(percent(passed / count), f"({passed} of {count})")}


def _rejected(tuned: list[Tuned]) -> list[dict[str, Cell | str | None]]:
    """From the search, the final and the neighbours. One fault on many shapes is one row."""
    shapes: dict[tuple[Candidate, str, str], list[int]] = defaultdict(list)
    for subject in tuned:
        for trial in (*subject.trials, *subject.final.contenders, *subject.final.neighbours):
            if trial.status != "ok" and not trial.candidate.library:
                shapes[trial.candidate, trial.status, trial.reason].append(subject.number)
    is_attention = any(subject.problem for subject in tuned)
    return [
        {
            "on": wording.numbered(numbers) if is_attention else None,
            "kernel": Code(candidate.kernel) if is_attention else None,
            "config": Code(candidate.config) or "the baseline command",
            "status": Cell(status.replace("_", " "), tone="bad"),
            "reason": Code(_shortened(reason)),
        }
        for (candidate, status, reason), numbers in shapes.items()
    ]


def _shortened(reason: str) -> str:
    line = " ".join(reason.split())
    return line if len(line) <= _LONGEST_REASON else f"{line[:_LONGEST_REASON]}..."
