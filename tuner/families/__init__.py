"""Kernel families. Adding one takes a kernel folder, a TOML file and a module named here."""

import functools
import importlib

from tuner.core.errors import unknown
from tuner.families.family import Family

# Where several can serve a problem that nobody has tuned, the first one does.
NAMES = ("hopper", "mma", "simt", "cpu")


@functools.cache
def built_in(name: str) -> Family:
    if name not in NAMES:
        raise unknown("kernel", name, NAMES)
    return importlib.import_module(f"tuner.families.{name}").FAMILY


def built_ins() -> dict[str, Family]:
    return {name: built_in(name) for name in NAMES}
