"""Writes the attention calls that a model makes as a workload."""

import contextlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tuner.core.errors import UsageError
from tuner.core.problem import Problem
from tuner.core.workload import workload_text
from tuner.runtime import tally
from tuner.runtime.buckets import bucketed
from tuner.runtime.errors import require_path
from tuner.runtime.patching import intercepting
from tuner.runtime.ragged.samples import Samples, sampling
from tuner.store.files import replace_atomically


@contextlib.contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes the calls of PyTorch's attention and of ours that are made inside it to a CSV file.

    Each problem is one row, weighted by its calls. Lengths and batches that vary share a few rows.
    """
    file = _writable(require_path("path", path))  # now, not after the model has run
    counts: Counter[Problem] = Counter()
    samples = Samples()
    try:
        with tally.counting(tally.recording) as counts, sampling(samples), intercepting("record"):
            yield
    finally:
        counts.update(samples.typical())
        if counts:  # also after Ctrl-C, which is how a server is stopped
            replace_atomically(file, workload_text(bucketed(counts)).encode())
    if not counts:
        message = f"attention-tuner: no call could be recorded, so {file} is not written"
        warnings.warn(message, RuntimeWarning, stacklevel=3)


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
