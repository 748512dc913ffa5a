"""From a source to a binary: out of the cache, or compiled in a child process."""

import contextlib
import os
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tuner.backends import compiler_for
from tuner.backends.compiler import Binary, CompileError, Source, source_hash
from tuner.jit.child import Child, ChildDied
from tuner.store.cache import cache_key, load_binary, save_binary

_COMPILE_TIMEOUT_S = 180


def binary_key(source: Source) -> str:
    version = compiler_for(source.vendor).version()
    return cache_key(source_hash(source.path), source.defines, source.arch, version)


def build(source: Source) -> Binary:
    """Raises CompileError."""
    with Builder(jobs=1) as builder:
        return builder.submit(source).result()


class Builder:
    """Builds on all cores, each source once. A compiler that dies costs one CompileError."""

    def __init__(self, jobs: int | None = None) -> None:
        self.jobs = jobs or len(os.sched_getaffinity(0))
        self._threads = ThreadPoolExecutor(self.jobs, thread_name_prefix="build")
        self._futures: dict[Source, Future[Binary]] = {}
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, source: Source) -> Future[Binary]:
        future = self._futures.get(source)
        if future is None or future.cancelled():
            future = self._futures[source] = self._threads.submit(self._build, source)
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            self._closed = True
        for child in self._children:
            child.kill()
        self._threads.shutdown()
        for child in self._children:
            child.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build(self, source: Source) -> Binary:
        key = binary_key(source)
        if binary := load_binary(key):
            return binary
        child = self._take_child()
        try:
            binary = child.call("build", source, timeout_s=_COMPILE_TIMEOUT_S)
        except ChildDied as error:
            raise CompileError(f"the compiler {error}") from None
        except CompileError:
            self._idle.put(child)
            raise
        self._idle.put(child)
        save_binary(key, binary)
        return binary

    def _take_child(self) -> Child:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        with self._lock:
            if self._closed:
                raise CompileError("the build was cancelled")
            self._children.append(Child(_Compilers))
            return self._children[-1]


class _Compilers:
    def __init__(self) -> None:
        os.nice(5)  # the process that is timing kernels comes first

    def build(self, source: Source) -> Binary:
        return compiler_for(source.vendor).build(source)
