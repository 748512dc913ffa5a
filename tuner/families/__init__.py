"""Kernel families. Adding one takes a kernel folder, a TOML file and a module named here."""

import functools
import importlib

from tuner.core.errors import unknown
from tuner.families.family import Family

# Where several can serve a problem that nobody has tuned, the first one does.
NAMES = ("hopper", "mma", "simt", "cpu")
# No user's kernel can have a dot in its name.
BACKWARD_NAMES: tuple[str, ...] = (
    "hopper.backward",
    "mma.backward",
    "cpu.backward",
)
ALL_NAMES = (*NAMES, *BACKWARD_NAMES)


@functools.cache
def built_in(name: str) -> Family:
    if name not in ALL_NAMES:
        raise unknown("kernel", name, ALL_NAMES)
    return importlib.import_module(f"tuner.families.{name.replace('.', '_')}").FAMILY


def backward_name(name: str) -> str:
    """Naming a family for a call or a run names this one too, if it exists."""
    return f"{name}.backward"


def built_ins() -> dict[str, Family]:
    return {name: built_in(name) for name in ALL_NAMES}
