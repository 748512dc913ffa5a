"""What goes into a compiler and what comes out."""

import functools
import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tuner.core import limits
from tuner.core.errors import TunerError
from tuner.core.paths import shipped
from tuner.core.text import printable

_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:"([^"]+)"|<([^>\n]+)>)', re.MULTILINE)
# A variable, a template's parameter or an enumerator, whose name is in capitals as a macro's is.
_DECLARATION = re.compile(
    r"\b(?:int|long|short|unsigned|bool|char|float|double|auto|typename|class|struct|using|\w+_t)"
    r" +([A-Z_][A-Z0-9_]*)\b|[{,] *([A-Z_][A-Z0-9_]*) *=(?!=)"
)


class CompileError(TunerError):
    """This source does not compile with these macros; another config may."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log  # all that the compiler said


@dataclass(frozen=True)
class Source:
    path: Path
    defines: tuple[tuple[str, str], ...]
    vendor: str
    arch: str  # compute_NN asks NVRTC for PTX, which the driver finishes for the card
    # The rest is for users' templates. Our own kernels include nothing from outside.
    include: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()
    toolkit_headers: bool = False  # whether to search those of CUDA or HIP, where there are any

    @property
    def flags(self) -> list[str]:
        folders = (self.path.parent, shipped("kernels"), *self.include)
        macros = (f"-D{name}={value}" for name, value in self.defines)
        return [*(f"-I{folder}" for folder in folders), *macros, *self.options]


@dataclass(frozen=True)
class Resources:
    """What the compiler reports of a binary's most demanding kernel."""

    registers: int = 0
    spill_bytes: int = 0
    static_shared_bytes: int = 0
    remark: str = ""  # the compiler's warning that the code will be slow


@dataclass(frozen=True)
class Binary:
    code: bytes
    resources: Resources

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.code).hexdigest()


class Compiler(Protocol):
    """A module with these functions. `build` may kill its process, so children call it."""

    def version(self) -> str:
        """Such as `nvrtc 13.0`. Raises TunerError, with the mend, if the compiler is missing."""

    def architectures(self) -> tuple[str, ...]:
        """The GPU architectures that it has a back end for; empty where that cannot be told."""

    def users_flags(self) -> list[str]:
        """Those that the environment adds to every build. It needs no compiler to answer."""

    def build(self, source: Source) -> Binary: ...


def source_files(path: Path, include: Sequence[Path] = ()) -> dict[Path, bytes]:
    """The file and all that it includes, the system's headers aside, in a fixed order."""
    files: dict[Path, bytes] = {}
    pending = [path.resolve()]
    while pending:
        if (current := pending.pop()) in files:
            continue
        limits.SOURCE_BYTES.check(current.stat().st_size, printable(str(current)))
        files[current] = current.read_bytes()
        for quoted, bracketed in _INCLUDE.findall(files[current]):
            folders = [current.parent] * bool(quoted) + [path.parent, shipped("kernels"), *include]
            places = [folder / os.fsdecode(quoted or bracketed) for folder in folders]
            pending += [place.resolve() for place in places if place.is_file()][:1]
    return files


def source_hash(path: Path, include: Sequence[Path] = ()) -> str:
    return files_hash(source_files(path, include))


def files_hash(files: Mapping[Path, bytes]) -> str:
    return hashlib.sha256(b"\0".join(files.values())).hexdigest()[:16]


def failure(source: Source, log: str) -> CompileError:
    """The error for a failed build. Every compiler quotes the offending lines in its log."""
    declared = {name for match in _DECLARATION.findall(log) for name in match}
    clashes = [
        f"the tuner defines {name} as a macro, and the source declares that name too; "
        "rename it there"
        for name, _ in source.defines
        if name in declared
    ]
    return CompileError("\n".join([*clashes, first_errors(log)]), log)


def first_errors(log: str) -> str:
    """The lines of a compiler's log that say what is wrong."""
    errors = [line.strip() for line in log.splitlines() if re.search("error|fatal", line, re.I)]
    return "\n".join(errors[:3]) or log.strip()[-500:]
