"""Whether an entry's choice still stands in this release, and when one beats another."""

import functools
import importlib.metadata
from dataclasses import dataclass
from typing import Literal

from tuner.backends import compiler_for
from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.privacy import anonymous
from tuner.core.problem import Problem
from tuner.families import NAMES, built_in
from tuner.families.family import Refusal
from tuner.store.lookup import Choice, Entry
from tuner.store.records import TORCH

RUN_TO_RUN = 0.02  # an interval covers one run's noise; two runs differ by about this beyond it

State = Literal["current", "stale", "foreign", "skipped"]


@dataclass(frozen=True)
class Standing:
    """A stale choice is still served. A foreign one needs its space, and a skipped one never is."""

    state: State
    reason: str = ""


def standing(choice: Choice, problem: Problem, device: Device, compilers: bool = True) -> Standing:
    """With `compilers`, another version of the compiler than this machine's makes it stale too."""
    if choice.kernel not in (TORCH, *NAMES):
        return Standing("foreign", "not a built-in family; it needs its space given to tuner.use")
    if reason := _refusal(choice, problem, device):
        return Standing("skipped", reason)
    if choice.kernel != TORCH and choice.source_hash != built_in(choice.kernel).source_hash:
        return Standing("stale", "the kernel's source has changed")
    here = _installed(TORCH if choice.kernel == TORCH else device.vendor) if compilers else None
    if here and _release(here) != _release(choice.compiler):
        return Standing("stale", f"tuned with {choice.compiler}, and {here} is installed")
    return Standing("current")


def entry_standing(entry: Entry, device: Device, compilers: bool = True) -> Standing:
    """A win of PyTorch's is stale too once the kernel that it beat has changed."""
    winner, *beaten = (standing(c, entry.problem, device, compilers) for c in entry.choices)
    stale = [found for found in beaten if found.state == "stale"]
    return stale[0] if stale and winner.state == "current" else winner


def is_faster(choice: Choice, other: Choice) -> bool:
    """For times from different runs: by more than both intervals, and than runs differ anyway."""
    reach_us = sum(high - low for low, high in (choice.interval_us, other.interval_us)) / 2
    return other.time_us - choice.time_us > max(reach_us, RUN_TO_RUN * other.time_us)


def _refusal(choice: Choice, problem: Problem, device: Device) -> str | None:
    if choice.kernel == TORCH:
        named = list(choice.config) == ["backend"] and isinstance(choice.config["backend"], str)
        return None if named else "its config does not name a back end"
    config = built_in(choice.kernel).resolve(choice.config, problem, device)
    return config.reason if isinstance(config, Refusal) else None


@functools.cache
def _installed(maker: str) -> str | None:
    try:
        if maker == TORCH:
            return importlib.metadata.version("torch")
        return anonymous(compiler_for(maker).version(), paths_only=True)
    except (TunerError, importlib.metadata.PackageNotFoundError):
        return None


def _release(version: str) -> str:
    """PyTorch's module may state its build, as in 2.11.0+cu130, where its metadata does not."""
    return version.partition("+")[0] if version[:1].isdigit() else version
