"""Runs a user's command with a deadline, and leaves none of its processes behind."""

import contextlib
import json
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

_KEEPER = Path(__file__).with_name("keeper.py")
_TICK_S = 0.2
_KILL_S = 10.0  # a process that is stuck in a driver may never die
_MOST_OUTPUT_BYTES = 2**28
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class Ending:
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
) -> Ending:
    """Another thread may set `stop` to end it early."""
    start = time.monotonic()
    with tempfile.TemporaryFile() as log:
        keeper = subprocess.Popen(
            [sys.executable, "-I", "-S", _KEEPER],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,  # out of Ctrl-C's reach, so that it can clean up
        )
        assert keeper.stdin and keeper.stdout
        answer = None
        try:
            order = [words, {**os.environ, "PWD": str(folder), **variables}]
            keeper.stdin.write(json.dumps(order).encode() + b"\n")
            keeper.stdin.flush()
            while not (stop.is_set() or _is_flooded(log)) and time.monotonic() < start + timeout_s:
                if select.select([keeper.stdout], [], [], _TICK_S)[0]:
                    answer = json.loads(keeper.stdout.read() or str(-signal.SIGKILL))
                    break
        finally:
            keeper.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                keeper.wait(_KILL_S)
            keeper.stdout.close()
        rest = (_text(log), time.monotonic() - start)
        if answer is None and _is_flooded(log):
            return Ending("crashed", f"printed more than {_MOST_OUTPUT_BYTES >> 20} MiB", *rest)
    if answer is None:
        return Ending("timeout", f"did not end within the timeout of {timeout_s:g} s", *rest)
    if isinstance(answer, str):
        return Ending("crashed", f"could not start {words[0]}: {answer}", *rest)
    if answer < 0:
        return Ending("crashed", f"died ({signal.strsignal(-answer)})", *rest)
    return Ending("failed" if answer else "ok", f"ended with exit status {answer}", *rest)


def _is_flooded(log: IO[bytes]) -> bool:
    return os.fstat(log.fileno()).st_size > _MOST_OUTPUT_BYTES


def _text(log: IO[bytes]) -> str:
    log.seek(0)
    text = log.read(4096 if _is_flooded(log) else _MOST_OUTPUT_BYTES).decode(errors="replace")
    return _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")
