"""Takes a run's winners to its lookup file, at a cost for each that does not grow with the file."""

import time
from pathlib import Path

from tuner.core.device import Device
from tuner.core.problem import Problem
from tuner.store.lookup import Entry, Replaces, Warn, open_lookup, update_folder

# Each write rewrites the whole file, so new entries are collected. They are written once they make
# up _LEAST_PART of the file, or sooner if writing takes at most _MOST_TIME of the run's time.
_LEAST_PART = 1 / 100
_MOST_TIME = 1 / 20


class Publisher:
    """`replaces` is asked under the file's lock, so it sees what other tuners have stored."""

    def __init__(self, folder: Path, device: Device, replaces: Replaces, warn: Warn) -> None:
        self._folder, self._device, self._replaces = folder, device, replaces
        self.path, lookup = open_lookup(folder, device, warn)
        self.stored: dict[Problem, Entry] = {entry.problem: entry for entry in lookup.entries}
        self._waiting: list[Entry] = []
        self._next_write = 0.0

    def add(self, *entries: Entry) -> None:
        self._waiting += entries
        are_many = len(self._waiting) >= _LEAST_PART * len(self.stored)
        if are_many or time.monotonic() >= self._next_write:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        started = time.monotonic()
        self.path, lookup = update_folder(
            self._folder, self._device, self._waiting, self._replaces, likely=self.path
        )
        self.stored = {entry.problem: entry for entry in lookup.entries}
        self._waiting = []
        self._next_write = started + (time.monotonic() - started) / _MOST_TIME
