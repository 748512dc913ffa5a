"""The tuner's hold on one device: the compilers, and a worker that is replaced when it dies."""

import functools
import signal
import sys
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, Self

from tuner.core.errors import TunerError
from tuner.jit.build import Builder
from tuner.jit.child import Child, ChildDied, ChildTimeout
from tuner.measuring.first_calls import FirstCallPool
from tuner.measuring.messages import Facts, Loading, Setup
from tuner.search.subject import Rejected
from tuner.store.records import Ceilings

# The worker has its own watchdog, set by the device's speed. These are for a driver that is stuck.
_SET_UP_S = 900
_LAST_RESORT_S = 24 * 3600
_MOST_BINARIES = 700  # every kernel stays loaded


class Supervisor:
    """The worker starts at once, and `facts` waits for it."""

    def __init__(self, device_name: str | None = None) -> None:
        # The threads in use are part of a CPU's identity, so the application's choice carries over.
        torch = sys.modules.get("torch")
        self._arguments = (device_name, torch.get_num_threads() if torch else None)
        self._child = self._start_worker(first=True)
        self._ceilings: dict[str, Ceilings] = {}
        self._wanted: Setup | None = None
        self._is_loaded = False
        self._binaries: set[str] = set()
        self.epoch = 0  # changes whenever the worker forgets its meters
        self.builder = Builder()
        self.first_calls = FirstCallPool()
        self.built: dict[Hashable, set[Hashable]] = defaultdict(set)  # for each variant

    @functools.cached_property
    def facts(self) -> Facts:
        return self._set_up("facts")

    def ceilings(self, dtype: str) -> Ceilings:
        if dtype not in self._ceilings:
            self.first_calls.wait()
            self._ceilings[dtype] = self._set_up("ceilings", dtype)
        return self._ceilings[dtype]

    def load(self, setup: Setup) -> Loading:
        """Makes this the problem that calls are about, in this worker and in its successors."""
        self._wanted = setup
        self.epoch += 1
        loading = self._set_up("load", setup, self.ceilings(setup.problem.product_element.name))
        self._is_loaded = not loading.refusal
        return loading

    def call(self, method: str, *arguments: object) -> Any:
        """Raises Rejected if the worker dies of it, and then starts another."""
        if not self._is_loaded and self._wanted and (refusal := self.load(self._wanted).refusal):
            raise Rejected("does_not_fit", refusal)
        try:
            return self._child.call(method, *arguments, timeout_s=_LAST_RESORT_S)
        except (ChildDied, RuntimeError, ValueError) as error:
            self.renew()
            by_watchdog = isinstance(error, ChildDied) and error.signal_number == signal.SIGALRM
            if by_watchdog or isinstance(error, ChildTimeout):
                raise Rejected("timeout", "it did not return within its deadline") from None
            cause = f"its worker {error}" if isinstance(error, ChildDied) else str(error)
            raise Rejected("crashed", cause.partition("\n")[0]) from None

    def make_room(self, digest: str) -> None:
        """Call it before a binary's first trial. It replaces a worker that has loaded too many."""
        self._binaries.add(digest)
        if len(self._binaries) > _MOST_BINARIES:
            self.renew()

    def renew(self) -> None:
        self._child.close()
        self._child = self._start_worker(first=False)
        self._is_loaded = False
        self._binaries.clear()
        self.epoch += 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.builder.close()
        self.first_calls.close()
        self._child.close()

    def _start_worker(self, first: bool) -> Child:
        return Child(_worker, *self._arguments, first, own_temporary_folder=True)

    def _set_up(self, method: str, *arguments: object) -> Any:
        try:
            return self._child.call(method, *arguments, timeout_s=_SET_UP_S)
        except (ChildDied, RuntimeError) as error:
            self.renew()
            cause = str(error).partition("\n")[0]
            raise TunerError(
                f"the device could not be set up ({cause}); see `python -m tuner doctor`"
            ) from None


def _worker(*arguments: Any) -> object:
    from tuner.measuring.worker import Worker

    return Worker(*arguments)
