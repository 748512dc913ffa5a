"""Runs a user's command with a deadline, and leaves none of its processes behind."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.core.process import Process

_TICK_S = 0.2
_MOST_OUTPUT_BYTES = 2**28
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class CommandResult:
    how: Literal["ok", "failed", "crashed", "timeout"]
    cause: str  # completes "the build ..."
    output: str  # standard output and standard error, interleaved
    seconds: float


def execute(
    words: Sequence[str],
    folder: Path,
    timeout_s: float,
    stop: threading.Event,
    variables: Mapping[str, str],
) -> CommandResult:
    """Another thread may set `stop` to end it early."""
    start = time.monotonic()
    process = Process(words, folder=folder, variables={"PWD": str(folder), **variables})
    with contextlib.closing(process):
        answer = None
        while answer is None and time.monotonic() < start + timeout_s:
            if stop.is_set() or _is_flooded(process):
                break
            answer = process.wait(_TICK_S)
        process.kill()
        rest = (_text(process), time.monotonic() - start)
        if answer is None and _is_flooded(process):
            return CommandResult(
                "crashed", f"printed more than {_MOST_OUTPUT_BYTES >> 20} MiB", *rest
            )
    if answer is None:
        return CommandResult("timeout", f"did not end within the timeout of {timeout_s:g} s", *rest)
    if isinstance(answer, str):
        return CommandResult("crashed", f"could not start {words[0]}: {answer}", *rest)
    if answer < 0:
        return CommandResult("crashed", f"died ({signal.strsignal(-answer)})", *rest)
    return CommandResult("failed" if answer else "ok", f"ended with exit status {answer}", *rest)


def _is_flooded(process: Process) -> bool:
    return process.output_bytes > _MOST_OUTPUT_BYTES


def _text(process: Process) -> str:
    text = process.output(0, 4096 if _is_flooded(process) else _MOST_OUTPUT_BYTES)
    return _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
