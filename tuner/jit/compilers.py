"""What a compiler child hosts. Each child starts by importing this, so it imports little."""

import os

from tuner.backends import compiler_for
from tuner.backends.compiler import Binary, Source


class Compilers:
    def __init__(self) -> None:
        os.nice(5)  # the process that is timing kernels comes first

    def build(self, source: Source) -> Binary:
        return compiler_for(source.vendor).build(source)
