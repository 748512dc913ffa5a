"""Trying hard inputs on a family, in a process that is replaced when a kernel takes it down."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from tuner.core.privacy import excerpt
from tuner.jit.child import Child, ChildDied
from tuner.jobs.doctor.contract.backward import BACKWARD_INPUTS
from tuner.jobs.doctor.contract.hard_inputs import HARD_INPUTS
from tuner.jobs.doctor.contract.served import NotServed, Result, Served, require
from tuner.operations import operation_of
from tuner.runtime.call import Call
from tuner.runtime.options import Options

_COMPILING_S = 1800
_INPUT_S = 240  # an input may need a binary that was not compiled ahead
_MOST_CRASHES = 8  # each costs a restart, and a hang the whole deadline too
_LONGEST_DETAIL = 2000


class Status(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"  # a wrong result, or a kernel that does not build or pass the usual check
    CRASHED = "crashed"  # an error, a dead process or a hang
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Attempt:
    input: str
    status: Status
    detail: str = ""
    config: dict[str, object] = field(default_factory=dict)  # of its last call, where known

    @property
    def is_fault(self) -> bool:
        return self.status in (Status.FAILED, Status.CRASHED)


def compile_ahead(family_name: str, device_name: str) -> None:
    """Fills the cache on all cores. What goes wrong here does so again in an attempt."""
    with _child(family_name, device_name) as child, contextlib.suppress(Exception):
        child.call("compile", timeout_s=_COMPILING_S)


def attempts(family_name: str, device_name: str, names: Sequence[str]) -> Iterator[Attempt]:
    """One for each of these hard inputs, with no private name in its text."""
    left = iter(names)
    for _ in range(_MOST_CRASHES):
        with _child(family_name, device_name) as child:
            for name in left:
                yield (attempt := _attempt(child, name))
                if attempt.status is Status.CRASHED:  # a GPU's context does not survive its faults
                    break
            else:
                return
    for name in left:
        yield Attempt(name, Status.SKIPPED, f"not tried after {_MOST_CRASHES} crashes")


def judge(
    result: Result | Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    **options: Any,
) -> None:
    """By the float64 reference and the tolerance that every trial is held to."""
    inputs = Call.parse(query, key, value, mask, Options(**options)).inputs()
    reference = operation_of(inputs.problem).reference(inputs)
    parts = result if isinstance(result, tuple) else (result,)
    for part, expected in zip(parts, reference.values(), strict=False):
        error, allowed = expected.error(part), expected.tolerance
        above = f"error {error:.3g} is above the tolerance {allowed:.3g}"
        require(error <= allowed, f"on {inputs.problem}: {expected.label} {above}")


def _child(family_name: str, device_name: str) -> contextlib.closing[Child]:
    return contextlib.closing(Child(_Runner, family_name, device_name, own_temporary_folder=True))


def _attempt(child: Child, name: str) -> Attempt:
    try:
        attempt = child.call("attempt", name, timeout_s=_INPUT_S)
    except ChildDied as death:
        attempt = Attempt(name, Status.CRASHED, f"the process {death}")
    except Exception as error:  # the device no longer opens
        attempt = Attempt(name, Status.CRASHED, str(error))
    return replace(attempt, detail=excerpt(attempt.detail, _LONGEST_DETAIL))


class _Runner:
    def __init__(self, family_name: str, device_name: str) -> None:
        self._served = Served(family_name, device_name, judge)
        if self._served.device.type == "cuda":
            torch.cuda.set_device(self._served.device)

    def compile(self) -> None:
        self._served.compile_on_all_cores()

    def attempt(self, name: str) -> Attempt:
        self._served.config = {}
        try:
            {**HARD_INPUTS, **BACKWARD_INPUTS}[name](self._served)
            status, detail = Status.PASSED, ""
        except AssertionError as error:
            status, detail = Status.FAILED, str(error)
        except NotServed as refusal:
            status, detail = Status.SKIPPED, str(refusal)
        except torch.OutOfMemoryError:
            status, detail = Status.SKIPPED, "the card has too little free memory"
        except Exception as error:
            status, detail = Status.CRASHED, f"{type(error).__name__}: {error}"
        return Attempt(name, status, detail, self._served.config)
