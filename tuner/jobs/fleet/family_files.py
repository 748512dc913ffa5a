"""The families of a run on their way to a node, which need not share the driver's files."""

import os
from collections.abc import Mapping
from pathlib import Path

from tuner.backends.compiler import files_hash
from tuner.core.errors import TunerError
from tuner.core.paths import cache_folder, shipped
from tuner.families.family import Family
from tuner.families.user import UserKernel
from tuner.store.files import replace_atomically


class FamilyFiles:
    """A user's kernel travels with its source. A built-in one is installed on the node."""

    def __init__(self, families: Mapping[str, Family]) -> None:
        self._families = families
        self._hashes = {name: files_hash(family.files()) for name, family in families.items()}
        self._files = {
            name: _own_files(family)
            for name, family in families.items()
            if isinstance(family, UserKernel)
        }

    def unpack(self) -> dict[str, Family]:
        """Raises TunerError if this node would compile another source than the driver's."""
        families = dict(self._families)
        for name, (kernel, files) in self._files.items():
            folder = cache_folder() / "sources" / self._hashes[name]
            for path, content in files.items():
                replace_atomically(folder / path, content)
            families[name] = kernel.moved(folder.joinpath)
        for name, family in families.items():
            if files_hash(family.files()) != self._hashes[name]:
                raise TunerError(
                    f"its source of {name} differs from the driver's; "
                    "install the same attention-tuner on every node"
                )
        return families


def _own_files(kernel: UserKernel) -> tuple[UserKernel, dict[Path, bytes]]:
    """The kernel and the user's files, with paths relative to the folder that holds them all."""
    (first, text), *headers = kernel.files().items()
    ours = shipped("kernels").resolve()
    files = {first: text} | {path: text for path, text in headers if not path.is_relative_to(ours)}
    root = os.path.commonpath([*(p.parent for p in files), *(f.resolve() for f in kernel.include)])

    def relative(path: Path) -> Path:
        return path.resolve().relative_to(root)

    return kernel.moved(relative), {relative(path): text for path, text in files.items()}
