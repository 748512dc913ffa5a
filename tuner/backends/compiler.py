"""What goes into a compiler and what comes out."""

import functools
import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tuner.core import limits
from tuner.core.errors import TunerError
from tuner.core.paths import shipped
from tuner.core.text import printable

_INCLUDE = re.compile(rb'^\s*#\s*include\s*(?:"([^"]+)"|<([^>\n]+)>)', re.MULTILINE)


class CompileError(TunerError):
    """This source does not compile with these macros; another config may."""


@dataclass(frozen=True)
class Source:
    path: Path
    defines: tuple[tuple[str, str], ...]
    vendor: str
    arch: str  # compute_NN asks NVRTC for PTX, which the driver finishes for the card

    @property
    def flags(self) -> list[str]:
        folders = (self.path.parent, shipped("kernels"))
        return [*(f"-I{f}" for f in folders), *(f"-D{n}={value}" for n, value in self.defines)]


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


def source_files(path: Path) -> dict[Path, bytes]:
    """The file and all that it includes, the system's headers aside, in a fixed order."""
    files: dict[Path, bytes] = {}
    pending = [path.resolve()]
    while pending:
        if (current := pending.pop()) in files:
            continue
        limits.SOURCE_BYTES.check(current.stat().st_size, printable(str(current)))
        files[current] = current.read_bytes()
        for quoted, bracketed in _INCLUDE.findall(files[current]):
            folders = [current.parent] * bool(quoted) + [path.parent, shipped("kernels")]
            places = [folder / os.fsdecode(quoted or bracketed) for folder in folders]
            pending += [place.resolve() for place in places if place.is_file()][:1]
    return files


def source_hash(path: Path) -> str:
    return hashlib.sha256(b"\0".join(source_files(path).values())).hexdigest()[:16]


def first_errors(log: str) -> str:
    """The lines of a compiler's log that say what is wrong."""
    errors = [line.strip() for line in log.splitlines() if re.search("error|fatal", line, re.I)]
    return "\n".join(errors[:3]) or log.strip()[-500:]
