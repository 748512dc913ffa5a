"""From a source to a binary: out of the cache, or compiled in a child process."""

import contextlib
import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from tuner.backends import compiler_for
from tuner.backends.compiler import Binary, CompileError, Source, source_hash
from tuner.core import forks
from tuner.core.cores import usable_cores
from tuner.core.errors import TunerError
from tuner.jit.child import Child, ChildDied
from tuner.jit.compilers import Compilers
from tuner.store.cache import cache_key, load_binary, load_latest_binary, save_binary

_COMPILE_TIMEOUT_S = 180


def binary_key(source: Source) -> str:
    """Raises TunerError if there is no compiler."""
    return f"{_source_key(source)}-{cache_key(compiler_for(source.vendor).version())}"


def _source_key(source: Source) -> str:
    """All that decides what a binary computes and where it runs, whichever compiler made it."""
    flags = compiler_for(source.vendor).users_flags() + list(source.options)
    text = source_hash(source.path, source.include)
    return cache_key(text, source.defines, source.vendor, source.arch, flags)


def _cached(source: Source) -> Binary | None:
    """This compiler's binary or, where there is no compiler, that of any other."""
    with contextlib.suppress(TunerError):
        if compiler_for(source.vendor).version():
            return load_binary(binary_key(source))
    return load_latest_binary(_source_key(source))


def build(source: Source) -> Binary:
    """Raises CompileError."""
    with Builder(jobs=1) as builder:
        return builder.submit(source).result()


class Builder:
    """Builds on all cores, each source once. A compiler that dies costs one CompileError."""

    def __init__(self, jobs: int | None = None) -> None:
        self.jobs = jobs or usable_cores()
        self._threads = ThreadPoolExecutor(self.jobs, thread_name_prefix="build")
        self._futures: dict[Source, Future[Binary]] = {}
        self._idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        self._children: list[Child] = []
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, source: Source) -> Future[Binary]:
        future = self._futures.get(source)
        if future is None or future.cancelled():
            future = self._futures[source] = self._start(source)
        return future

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

    def _start(self, source: Source) -> Future[Binary]:
        # The pool takes no work once the main thread has ended, though a server's threads and the
        # exit handlers still run then.
        with contextlib.suppress(RuntimeError):
            return self._threads.submit(self._build, source)
        future: Future[Binary] = Future()
        try:
            future.set_result(self._build(source))
        except Exception as error:
            future.set_exception(error)
        return future

    def _build(self, source: Source) -> Binary:
        with forks.delayed():
            if binary := _cached(source):
                return binary
            key = binary_key(source)
        child = self._take_child()
        try:
            binary = child.call("build", source, timeout_s=_COMPILE_TIMEOUT_S)
        except ChildDied as error:
            raise CompileError(f"the compiler {error}") from None
        except CompileError:
            self._idle.put(child)
            raise
        self._idle.put(child)
        if key == binary_key(source):  # else a file was edited while it compiled
            save_binary(key, binary)
        return binary

    def _take_child(self) -> Child:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        with self._lock:
            if self._closed:
                raise CompileError("the build was cancelled")
            self._children.append(Child(Compilers, own_temporary_folder=True))
            return self._children[-1]
