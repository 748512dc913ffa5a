"""Writes the attention calls that a model makes as a workload."""

import contextlib
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.workload import Row, workload_text
from tuner.runtime import tally
from tuner.runtime.errors import require_path
from tuner.runtime.patching import intercepting
from tuner.store.files import replace_atomically

_MAX_FIXED_LENGTHS = 16  # a kind of call with more takes whatever length its data has


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the calls of PyTorch's attention and of ours that are made inside it to a CSV file.

    Each problem is one row, weighted by its calls. Lengths that grow share a few rows.
    """
    file = _writable(require_path("path", path))  # now, not after the model has run
    counts: Counter[Problem] = Counter()
    try:
        with tally.counting() as counts, intercepting("record"):
            yield
    finally:
        if counts:  # also after Ctrl-C, which is how a server is stopped
            replace_atomically(file, workload_text(bucketed(counts)).encode())
    if not counts:
        message = f"attention-tuner: no call could be recorded, so {file} is not written"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


def bucketed(counts: Mapping[Problem, int]) -> list[Row]:
    """A row for each fixed size. Growing lengths get one for each factor of four, at their median.

    So every call is within the reach of `nearest` from its row.
    """
    kinds: dict[Problem, set[tuple[int, int]]] = defaultdict(set)
    for problem in counts:
        kinds[_without_lengths(problem)].add((problem.q_len, problem.kv_len))
    buckets: dict[object, list[Problem]] = defaultdict(list)
    for problem in counts:
        kind, lengths = _without_lengths(problem), (problem.q_len, problem.kv_len)
        if _is_growing(lengths, kinds[kind]):
            octaves = [(length.bit_length() + 1) // 2 for length in lengths]
            buckets[kind, problem.align, *octaves].append(problem)
        else:
            buckets[problem].append(problem)
    return [_median_row(problems, counts) for problems in buckets.values()]


def _without_lengths(problem: Problem) -> Problem:
    """Decoding steps stay apart from prompts, which they have little in common with."""
    length = min(problem.q_len, 2)
    return replace(problem, q_len=length, kv_len=length)


def _is_growing(lengths: tuple[int, int], seen: set[tuple[int, int]]) -> bool:
    q_len, kv_len = lengths
    steps = ((0, 1), (1, 1), (0, -1), (-1, -1))  # a token more or less, with a cache or without
    return len(seen) > _MAX_FIXED_LENGTHS or any((q_len + q, kv_len + k) in seen for q, k in steps)


def _median_row(problems: list[Problem], counts: Mapping[Problem, int]) -> Row:
    calls, passed = sum(counts[problem] for problem in problems), 0
    for problem in sorted(problems, key=lambda problem: (problem.kv_len, problem.q_len)):
        passed += counts[problem]
        if 2 * passed >= calls:
            break
    return Row(problem, float(calls))


def _writable(path: str) -> Path:
    try:
        file = Path(path).expanduser().resolve()
        folder = next(parent for parent in file.parents if parent.exists()) if file.name else file
        is_folder = file.is_dir()
    except (OSError, RuntimeError) as error:  # a name is too long, or `~` stands for nothing
        raise UsageError(f"cannot record to {path}: {error}") from None
    if is_folder or not folder.is_dir() or not os.access(folder, os.W_OK):
        cause = "it is a folder" if is_folder else f"{folder} is not a writable folder"
        raise UsageError(f"cannot record to {file}: {cause}")
    return file
