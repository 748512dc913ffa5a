"""Whether a run's winner takes the place of the entry that its lookup file has for the problem."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path

from tuner.core.problem import Problem
from tuner.jobs.tune.entries import still_holds
from tuner.store.lookup import Entry
from tuner.store.records import Candidate, Final, Manifest
from tuner.store.run import run_start


class Precedence:
    """Decides whether a run's new entry replaces the one in the lookup file.

    It replaces an entry that took part in its final. It leaves one that another run has stored
    meanwhile if that is better, and a resumed run leaves any that is newer than its own start.
    """

    def __init__(self, runs: Path, manifest: Manifest, is_resumed: bool) -> None:
        self._id, self._is_resumed = manifest.id, is_resumed
        self._start_of = functools.cache(functools.partial(run_start, runs))
        self._started = self._start_of(manifest.id) or datetime.now(UTC)
        self._met: dict[Problem, set[Candidate]] = {}
        self.at_start: Mapping[Problem, Entry] = {}  # what the file held when this process read it
        self.outranked: set[Problem] = set()  # problems whose entry is newer than this run

    def note_earlier(self, problem: Problem, final: Final) -> None:
        """For a final from before the interruption, with its configs as files have them."""
        self._met[problem] = {contender.candidate for contender in final.contenders}

    def replaces(self, new: Entry, old: Entry) -> bool:
        if still_holds(old, new):
            return False
        if old.run == self._id:  # from this run: replace it only if its final had to be held again
            return new.problem not in self._met
        is_overtaken = old != self.at_start.get(new.problem) and _is_better(old, new)
        if is_overtaken or (self._is_resumed and self._is_newer(old, new)):
            self.outranked.add(new.problem)
            return False
        return True

    def _is_newer(self, old: Entry, new: Entry) -> bool:
        started = self._start_of(old.run)
        if started and started > self._started:
            return True
        met = self._met.get(new.problem)
        if met is None or old.candidate in met:
            return False
        # It was not in our final, so a merge or an editor may have put it there since.
        return started is None or _is_better(old, new)


def _is_better(old: Entry, new: Entry) -> bool:
    """Times count only between entries that were measured alike."""
    if old.evidence_rank != new.evidence_rank:
        return old.evidence_rank < new.evidence_rank
    return old.time_us < new.time_us
