"""From a source to a binary: out of the cache, or compiled in a child process."""

import contextlib
from concurrent.futures import Future

from tuner.backends import compiler_for
from tuner.backends.compiler import Binary, CompileError, Source, source_hash
from tuner.core import forks
from tuner.core.errors import TunerError
from tuner.jit.child import ChildDied
from tuner.jit.compilers import Compilers
from tuner.jit.pool import Pool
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


class Builder(Pool):
    """Builds on all cores, each source once. A compiler that dies costs one CompileError."""

    def __init__(self, jobs: int | None = None) -> None:
        super().__init__(Compilers, jobs)

    def submit(self, source: Source) -> Future[Binary]:
        return self._once(source, lambda: self._build(source))

    def _build(self, source: Source) -> Binary:
        with forks.delayed():
            if binary := _cached(source):
                return binary
            key = binary_key(source)
        try:
            binary = self._call("build", source, timeout_s=_COMPILE_TIMEOUT_S)
        except ChildDied as error:
            raise CompileError(f"the compiler {error}") from None
        if key == binary_key(source):  # else a file was edited while it compiled
            save_binary(key, binary)
        return binary
