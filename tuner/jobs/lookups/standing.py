"""Whether an entry still stands for the code that was timed, and when one entry beats another."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tuner.backends import compiler_for
from tuner.backends.compiler import Binary, CompileError, Source
from tuner.backends.plan import Plan
from tuner.core.errors import TunerError, UsageError, Warn
from tuner.core.privacy import anonymous
from tuner.core.problem import Problem
from tuner.core.timing import LONG_SAMPLE_NOISE, TimingMethod
from tuner.families import built_ins
from tuner.families.family import Family, Refusal
from tuner.families.user_function import PythonKernel
from tuner.jit.build import Builder, binary_key
from tuner.jobs.lookups.places import run_folder
from tuner.operations import libraries
from tuner.store import digests
from tuner.store.cache import load_binary
from tuner.store.entries import Choice, Entry
from tuner.store.records import Candidate
from tuner.store.run import read_finals
from tuner.store.tiers import LookupFile

RUN_TO_RUN = 0.02  # an interval covers one run's noise; two runs differ by about this beyond it

State = Literal["current", "stale", "foreign", "skipped"]


@dataclass(frozen=True)
class Standing:
    """A stale choice is still served. A foreign one needs its space, and a skipped one never is."""

    state: State
    reason: str = ""


CURRENT = Standing("current")
_FOREIGN = Standing("foreign", "not a built-in family; it needs its space given to tuner.use")
_NEW_PLAN = Standing("stale", "the kernel's launch plan has changed")
_NEW_CODE = Standing("stale", "the kernel's source has changed, and so has the code that it gives")
_NEW_SOURCE = Standing("stale", "the kernel's source has changed")  # and nothing more is known


@dataclass(frozen=True)
class _Comparison:
    """A choice whose source has changed. It is current if that source still gives its binary."""

    source: Source
    is_as_timed: Callable[[Binary], bool]


class Judge:
    """Gives entries their standing. It needs no GPU.

    With `compilers`, an entry is also stale if this machine has another version of its compiler.
    With `on_compile`, it compiles the kernels whose source has changed, and first says so there.
    Without, it compares only the binaries that are in the cache.
    """

    def __init__(
        self,
        families: Mapping[str, Family] | None = None,
        *,
        compilers: bool = False,
        on_compile: Warn | None = None,
    ) -> None:
        self._families = families or built_ins()
        self._compilers, self._on_compile = compilers, on_compile
        self._fingerprints = functools.cache(_fingerprints)

    def standings(
        self, file: LookupFile, entries: Iterable[Entry] | None = None
    ) -> dict[Problem, list[Standing]]:
        """For these entries of the file, or else all, the standing of each of their `choices`."""
        found = {
            entry.problem: [self._standing(choice, entry, file) for choice in entry.choices]
            for entry in (file.lookup.entries if entries is None else entries)
        }
        doubtful = (one for each in found.values() for one in each if isinstance(one, _Comparison))
        binaries = self._binaries({comparison.source for comparison in doubtful}, file.path)

        def settled(one: Standing | _Comparison) -> Standing:
            if isinstance(one, Standing):
                return one
            if one.source not in binaries:
                return _NEW_SOURCE
            binary = binaries[one.source]
            return CURRENT if binary and one.is_as_timed(binary) else _NEW_CODE

        return {problem: list(map(settled, each)) for problem, each in found.items()}

    def _standing(self, choice: Choice, entry: Entry, file: LookupFile) -> Standing | _Comparison:
        problem, device = entry.problem, file.lookup.device
        if choice.candidate.library:
            if not choice.candidate.backend:
                return Standing("skipped", "its config does not name a back end")
            return self._by_compiler(choice, choice.kernel)
        if (family := self._families.get(choice.kernel)) is None:
            return _FOREIGN
        if isinstance(config := family.resolve(choice.config, problem, device), Refusal):
            return Standing("skipped", config.reason)
        if isinstance(family, PythonKernel):  # it has neither a plan nor a binary to compare
            return CURRENT if choice.source_hash == family.source_hash else _NEW_SOURCE
        plan = family.plan(problem, problem.variant(), config, device)
        if choice.plan_digest and choice.plan_digest != digests.plan_digest(plan):
            return _NEW_PLAN
        if choice.source_hash == family.source_hash:
            return self._by_compiler(choice, device.vendor)
        # Another compiler gives another binary even for the same source, so that proves nothing.
        if _installed(device.vendor) != choice.compiler:
            return _NEW_SOURCE
        if (is_as_timed := self._binary_test(choice, entry, plan, file.path)) is None:
            return _NEW_SOURCE
        return _Comparison(family.source(problem.variant(), config, device), is_as_timed)

    def _by_compiler(self, choice: Choice, maker: str) -> Standing:
        here = _installed(maker) if self._compilers else None
        if here and _release(here) != _release(choice.compiler):
            return Standing("stale", f"tuned with {choice.compiler}, and {here} is installed")
        return CURRENT

    def _binary_test(
        self, choice: Choice, entry: Entry, plan: Plan, lookup: Path
    ) -> Callable[[Binary], bool] | None:
        """An entry of release 0.1 has no digests, but its run may have the config's fingerprint."""
        if choice.binary_digest and choice.plan_digest:
            return lambda binary: digests.binary_digest(binary) == choice.binary_digest
        folder = run_folder(lookup, entry.run)
        key = entry.problem.as_shape(), choice.candidate
        if timed := folder and self._fingerprints(folder).get(key):
            return lambda binary: digests.fingerprint(choice.kernel, binary, plan) == timed
        return None

    def _binaries(self, sources: set[Source], lookup: Path) -> dict[Source, Binary | None]:
        """None stands for a source that no longer compiles."""
        cached = {source: load_binary(binary_key(source)) for source in sources}
        binaries: dict[Source, Binary | None] = {s: found for s, found in cached.items() if found}
        if self._on_compile and (missing := sources - binaries.keys()):
            self._on_compile(
                f"{lookup} was tuned with another kernel source; compiling to see whether the "
                f"code has changed too (kernels: {len(missing)})"
            )
            with Builder() as builder:
                for source, future in [(source, builder.submit(source)) for source in missing]:
                    binaries[source] = None
                    with contextlib.suppress(CompileError):
                        binaries[source] = future.result()
        return binaries


def overall(standings: Sequence[Standing]) -> Standing:
    """Of an entry's choices. PyTorch's win is stale once the kernel that it beat has changed."""
    winner, *beaten = standings
    stale = [found for found in beaten if found.state == "stale"]
    return stale[0] if stale and winner.state == "current" else winner


def is_faster(entry: Entry, other: Entry) -> bool:
    """For times from different runs: by more than both intervals, and than runs differ anyway."""
    assert entry.conditions == other.conditions, "times taken in different ways cannot be compared"
    reach_us = _reach_us(entry) + _reach_us(other)
    return other.time_us - entry.time_us > max(reach_us, RUN_TO_RUN * other.time_us)


def _reach_us(entry: Entry) -> float:
    """How far its time may be off."""
    low, high = entry.interval_us
    is_of_quiet_gpu = entry.timing is TimingMethod.BEHIND_KERNEL and not entry.noisy
    return min((high - low) / 2, LONG_SAMPLE_NOISE * entry.time_us if is_of_quiet_gpu else math.inf)


def _fingerprints(run: Path) -> dict[tuple[str, Candidate], str]:
    """By problem and config. A lookup file often travels without its runs."""
    try:
        finals = read_finals(run)
    except UsageError:
        return {}
    return {(f.problem, c.candidate): c.fingerprint for f in finals for c in f.contenders}


@functools.cache
def _installed(maker: str) -> str | None:
    if library := libraries().get(maker):
        return library.installed_version()
    try:
        return anonymous(compiler_for(maker).version(), paths_only=True) or None
    except TunerError:
        return None


def _release(version: str) -> str:
    """PyTorch's module may state its build, as in 2.11.0+cu130, where its metadata does not."""
    return version.partition("+")[0] if version[:1].isdigit() else version
