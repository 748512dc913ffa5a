"""Child processes that work side by side, each on one job at a time."""

import contextlib
import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from tuner.backends.compiler import CompileError
from tuner.core.cores import usable_cores
from tuner.jit.child import Child


class Pool:
    """Each child hosts a `factory()`. They start when they are needed."""

    def __init__(self, factory: Callable[[], object], jobs: int | None = None) -> None:
        self.jobs = jobs or usable_cores()
        self._factory = factory
        self._threads = ThreadPoolExecutor(self.jobs, thread_name_prefix="build")
        self._futures: dict[Hashable, Future[Any]] = {}
        self._idle: queue.LifoQueue[Child] = queue.LifoQueue()
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def start_children(self, count: int) -> None:
        """Ahead of their jobs, for children that are slow to start."""
        for _ in range(min(count, self.jobs) - len(self._children)):
            self._idle.put(self._new_child())

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill(wait=False)
        self._threads.shutdown()
        for child in self._children:
            child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _once(self, key: Hashable, job: Callable[[], object]) -> Future[Any]:
        """Starts the job in a thread, unless one with this key was started and not cancelled."""
        future = self._futures.get(key)
        if future is None or future.cancelled():
            future = self._futures[key] = self._start(job)
        return future

    def _start(self, job: Callable[[], object]) -> Future[Any]:
        # The pool takes no work once the main thread has ended, though a server's threads and the
        # exit handlers still run then.
        with contextlib.suppress(RuntimeError):
            return self._threads.submit(job)
        future: Future[Any] = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        return future

    def _call(self, method: str, *arguments: object, timeout_s: float) -> Any:
        """In an idle child, which is used again unless it fails with more than a CompileError."""
        try:
            child = self._idle.get_nowait()
        except queue.Empty:
            child = self._new_child()
        try:
            answer = child.call(method, *arguments, timeout_s=timeout_s)
        except CompileError:
            self._idle.put(child)
            raise
        except Exception:
            child.kill(wait=False)
            raise
        self._idle.put(child)
        return answer

    def _new_child(self) -> Child:
        with self._lock:
            if self._closed:
                raise CompileError("the build was cancelled")
            self._children.append(Child(self._factory, own_temporary_folder=True))
            return self._children[-1]
