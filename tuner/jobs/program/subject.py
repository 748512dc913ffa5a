"""A whole program as the search sees it."""

import contextlib
import fcntl
import hashlib
import os
import re
import tempfile
import threading
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from tuner.core.config import Config
from tuner.core.cores import usable_cores
from tuner.core.errors import TunerError
from tuner.core.limits import LARGEST_FIGURE
from tuner.core.privacy import excerpt
from tuner.jobs.program.process import CommandResult, execute
from tuner.jobs.program.spec import BASELINE, ProgramSpec, Step
from tuner.search.subject import Rejected, Sampler, Subject
from tuner.store.records import Candidate, Status, Trial

_MOST_BUILDS = 4  # at once; a build often uses several cores itself
_KEPT_CHARACTERS = 16_000
_FAILURES: dict[Step, Status] = {"build": "compile_error", "check": "wrong", "run": "crashed"}
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")


class ProgramSubject(Subject):
    """A context manager. Leaving it ends every command and removes the build folders."""

    def __init__(self, spec: ProgramSpec) -> None:
        self.spec, self.name, self.goal = spec, spec.name, spec.goal
        self.width = 1 if spec.builds_in_place else min(_MOST_BUILDS, usable_cores())
        self.built = self._builds = dict[Hashable, Future[CommandResult]]()
        self.seconds: dict[Step, list[float]] = defaultdict(list)  # of each command that passed
        self._checked: set[Config] = set()
        self._stop = threading.Event()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            if self.spec.builds_in_place:
                stack.callback(os.close, _claim(self.spec.folder))
            scratch = tempfile.TemporaryDirectory("", "attention-tuner-", None, True)
            self._scratch = Path(stack.enter_context(scratch))
            self._threads = ThreadPoolExecutor(self.width, thread_name_prefix="build")
            stack.callback(self._threads.shutdown, cancel_futures=True)
            stack.callback(self._stop.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def build_key(self, candidate: Candidate) -> Hashable:
        return self.spec.command("build", candidate.config)

    def build(self, candidate: Candidate) -> Future[Any]:
        """A build in place would replace the one before it, so it waits until it is needed."""
        return super().build(candidate) if self.spec.builds_in_place else self._build(candidate)

    def trial(self, candidate: Candidate) -> Trial:
        outputs: list[str] = []
        status: Status
        try:
            status, reason, metric = "ok", "", self._measure(candidate, outputs)
        except Rejected as fault:
            status, reason, metric = fault.status, fault.reason, None
        return Trial(
            problem=self.name,
            kernel=candidate.kernel,
            config=candidate.config,
            status=status,
            reason=reason,
            metric=metric,
            output=_shortened(outputs[-1]),
        )

    def sampler(self, candidate: Candidate) -> Sampler:
        return lambda _: self._measure(candidate, [])

    def install(self, candidate: Candidate) -> CommandResult:
        """Sees to it that the next command finds this candidate's build."""
        if self.spec.builds_in_place and self.build_key(candidate) not in self._builds:
            self._builds.clear()
        return self._build(candidate).result()

    def _build(self, candidate: Candidate) -> Future[CommandResult]:
        key = self.build_key(candidate)
        if key not in self._builds or self._builds[key].cancelled():
            self._builds[key] = self._threads.submit(self._execute, "build", candidate)
        return self._builds[key]

    def _measure(self, candidate: Candidate, outputs: list[str]) -> float:
        def passed(step: Step, ending: CommandResult) -> str:
            outputs.append(ending.output)
            if ending.how != "ok":
                raise _rejection(step, ending)
            return ending.output

        passed("build", self.install(candidate))
        # Once a process, so also after `--resume`: the program's source may have changed since.
        if candidate.config not in self._checked:
            passed("check", self._execute("check", candidate))
            self._checked.add(candidate.config)
        output = passed("run", self._execute("run", candidate))
        # `require` proves that the tuned path ran, which the baseline is there to avoid.
        required = None if candidate.config == BASELINE else self.spec.require
        if required and not required.search(output):
            raise Rejected("wrong", f"the output lacks the required '{required.pattern}'")
        return _metric(self.spec, output)

    def _execute(self, step: Step, candidate: Candidate) -> CommandResult:
        spec = self.spec
        if not spec.command(step, candidate.config):
            return CommandResult("ok", "", "", 0.0)
        digest = hashlib.sha256(repr(self.build_key(candidate)).encode()).hexdigest()[:12]
        (build_dir := self._scratch / digest).mkdir(exist_ok=True)
        # make looks at dates and not at flags, so it would keep the last config's binary.
        forced = {"MAKEFLAGS": f"-B {os.environ.get('MAKEFLAGS', '')}"}
        variables = forced if step == "build" and spec.builds_in_place else {}
        words = spec.command(step, candidate.config, str(build_dir))
        ending = execute(words, spec.folder, spec.timeout_s, self._stop, variables)
        if ending.how == "ok":
            self.seconds[step].append(ending.seconds)
        return ending


def _claim(folder: Path) -> int:
    """Locks the folder, since a second tuner's builds would be measured as ours."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise TunerError(f"another tuner is building in {folder}; wait for it to end") from None
    except OSError:
        pass  # some network file systems lock no folders
    return descriptor


def _rejection(step: Step, ending: CommandResult) -> Rejected:
    status = _FAILURES[step]
    if ending.how == "timeout" or (ending.how == "crashed" and step == "check"):
        status = ending.how
    lines = ending.output.strip().splitlines()
    errors = [line for line in lines if step == "build" and "error" in line.lower()]
    clue = [excerpt(line.strip(), 200) for line in errors[:1] or lines[-1:]]
    return Rejected(status, ": ".join([f"the {step} {ending.cause}", *clue]))


def _metric(spec: ProgramSpec, output: str) -> float:
    # A benchmark prints its summary after its progress.
    texts = [(match[1] or "").strip() for match in spec.metric.finditer(output)]
    if not texts:
        raise Rejected("implausible", f"no match for the metric '{spec.metric.pattern}'")
    text = texts[-1].rstrip(".,")
    with contextlib.suppress(ValueError):
        value = float(text.replace(",", "") if _THOUSANDS.fullmatch(text) else text)
        if abs(value) < LARGEST_FIGURE:
            return value
    wanted = f"a finite number below {LARGEST_FIGURE}"
    raise Rejected("implausible", f"the metric matched {excerpt(texts[-1], 80)!r}, not {wanted}")


def _shortened(output: str) -> str:
    half = _KEPT_CHARACTERS // 2
    if len(output) <= 2 * half:
        return output
    return f"{excerpt(output, half)}\n[...]\n{excerpt(output, half, from_end=True)}"
