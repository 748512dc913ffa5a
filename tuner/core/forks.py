"""Lets the application fork at any moment, from any thread.

A fork copies only its own thread. Whatever another thread held stays held in the new process for
ever: one of our locks, the lock of an import or of a cached property, a new pipe's end. So a fork
waits here until no other thread is inside `delayed`, and the new process finds each `lock` free.
"""

import contextlib
import os
import threading
from collections.abc import Iterator

_PATIENCE_S = 10.0  # after it the fork goes ahead, in case the other thread is waiting for this one

_changed = threading.Condition()
_delaying: set[int] = set()
_forking: set[int] = set()


@contextlib.contextmanager
def delayed(delays: bool = True) -> Iterator[None]:
    """Other threads' forks wait for this block, which must be short. It excludes nothing else."""
    before = threading.get_ident() in _delaying
    try:
        _set_delaying(delays)
        yield
    finally:
        _set_delaying(before)


def allowed() -> contextlib.AbstractContextManager[None]:
    """Suspends `delayed` for a long wait, as for a compiler."""
    return delayed(False)


def lock() -> contextlib.AbstractContextManager[bool]:
    """A lock that a forked process finds free. It is never collected, so keep it in a module.

    If its holder may enter `delayed`, wait for the lock inside `allowed`.
    """
    new = threading.RLock()
    os.register_at_fork(after_in_child=new._at_fork_reinit)  # type: ignore[attr-defined]
    return new


def _set_delaying(delays: bool) -> None:
    thread = threading.get_ident()
    if (thread in _delaying) == delays:
        return
    with _changed:
        if delays:
            # A waiting fork goes first, or a busy thread could keep it waiting.
            _changed.wait_for(lambda: _forking <= {thread}, _PATIENCE_S)
            _delaying.add(thread)
        else:
            _delaying.discard(thread)
            _changed.notify_all()


def _before_fork() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.wait_for(lambda: _delaying <= _forking, _PATIENCE_S)


def _in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _delaying.intersection_update({threading.get_ident()})
    _forking.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
