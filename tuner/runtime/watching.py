"""Shows what served each attention call that reached us."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tuner.core.problem import Problem
from tuner.runtime import tally
from tuner.runtime.advice import with_shapes
from tuner.runtime.buckets import bucketed, buckets, middle_row
from tuner.runtime.tally import ServedPass

_NO_CALLS = (
    "No attention call reached attention-tuner. It sees those made by tuner.attention, inside "
    'tuner.patch() or `run`, and with attn_implementation="tuner".'
)


@dataclass(frozen=True)
class WatchedRow:
    problem: str  # a size that varied is a range, as in k33..127
    operation: str  # forward or backward
    kernel: str  # these three are as in `explain`
    source: str
    reason: str
    calls: int


class Watch:
    """The calls so far. It prints as a table."""

    def __init__(self, counter: Counter[ServedPass]) -> None:
        self._counter = counter

    @property
    def rows(self) -> list[WatchedRow]:
        """The most frequent first."""
        rows = []
        alike: dict[tuple[str, str], Counter[Problem]] = defaultdict(Counter)
        reasons: dict[tuple[str, str, Problem], str] = {}
        for served, calls in tally.so_far(self._counter).items():
            problem, kernel, source, reason, _, operation = served
            if isinstance(problem, str):
                rows.append(WatchedRow(problem, operation, kernel, source, reason, calls))
            else:
                alike[kernel, source][problem] += calls
                reasons[kernel, source, problem] = reason
        for (kernel, source), counts in alike.items():
            for problems in buckets(counts):
                middle = middle_row(problems, counts)
                words = (_spanned(middle.problem, problems), middle.problem.operation)
                called = problems[0] if problems[0].ragged else middle.problem
                reason = reasons[kernel, source, called]
                rows.append(WatchedRow(*words, kernel, source, reason, int(middle.weight)))
        return sorted(rows, key=lambda row: -row.calls)

    @property
    def commands(self) -> list[str]:
        """They tune what went to PyTorch for want of an entry: one for each device."""
        untuned: dict[str, Counter[Problem]] = defaultdict(Counter)
        for served, calls in tally.so_far(self._counter).items():
            if served.tuning_command and isinstance(served.problem, Problem):
                untuned[served.tuning_command][served.problem] += calls
        return [
            with_shapes(command, (row.problem for row in bucketed(counts)))
            for command, counts in untuned.items()
        ]

    def __str__(self) -> str:
        if not (rows := self.rows):
            return _NO_CALLS
        ours = sum(row.calls for row in rows if row.kernel != "torch")
        lines = [*_table(rows), ""]
        lines.append(f"Our kernels served {ours} of {sum(row.calls for row in rows)} calls.")
        if commands := self.commands:
            lines += ["To tune those that went to PyTorch untuned, run:", *commands]
        return "\n".join(lines)

    __repr__ = __str__  # for a notebook


@contextlib.contextmanager
def watch() -> Iterator[Watch]:
    """Yields a table of the attention calls that reach us inside it, from any thread.

    It changes no choice and no result. PyTorch's own calls reach us only inside `patch`.
    """
    with tally.counting(tally.watching) as counter:
        yield Watch(counter)


def _spanned(middle: Problem, problems: list[Problem]) -> str:
    """The words of `middle`, with the range of each size that differs among the problems."""
    words = [word for word in str(middle).split() if word != middle.operation]
    if middle.ragged:
        return _ragged_spanned(" ".join(words), problems)
    for place, letter, name in ((0, "b", "batch"), (2, "q", "q_len"), (3, "k", "kv_len")):
        words[place] = letter + _span(problems, name)
    return " ".join(words)


def _ragged_spanned(title: str, problems: list[Problem]) -> str:
    batch, tokens, q_len, kv_tokens, kv_len = (
        _span(problems, name) for name in ("batch", "tokens", "q_len", "kv_tokens", "kv_len")
    )
    keys = f"max {kv_len}" if problems[0].page_size else f"sum {kv_tokens} max {kv_len}"
    heads, rest = title.split()[1], title.rpartition("]")[2]
    return f"b{batch} {heads} q[sum {tokens} max {q_len}] k[{keys}]{rest}"


def _span(problems: list[Problem], name: str) -> str:
    sizes = {getattr(problem, name) for problem in problems}
    return f"{min(sizes)}..{max(sizes)}" if len(sizes) > 1 else str(*sizes)


def _table(rows: list[WatchedRow]) -> Iterator[str]:
    cells = [("calls", "problem", "operation", "kernel", "source", "")]
    for row in rows:
        # The other sources say enough, and their reasons are long.
        reason = row.reason if row.source == "unsupported" else ""
        cells.append((str(row.calls), row.problem, row.operation, row.kernel, row.source, reason))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for calls, *others in cells:
        yield "  ".join([calls.rjust(widths[0]), *map(str.ljust, others, widths[1:])]).rstrip()
