"""A user's CUDA, HIP or C++ kernel that takes our argument struct, and that we compile."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tuner.backends.compiler import Source, source_files
from tuner.backends.plan import Launch, Plan
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import UsageError, quoted
from tuner.core.expression import Expression
from tuner.core.problem import Problem, Variant
from tuner.core.space import FACT_NAMES, Space
from tuner.families.limits import too_much_shared
from tuner.families.user import UserKernel, existing_file, padded_facts, strings, switch

_LAUNCH_KEYS = ("grid", "block", "shared_bytes", "threads", "workspace_bytes")
_MACROS = ("DTYPE", "MASK", "HEAD_DIM", "V_HEAD_DIM", "SOFTCAP")
_MAX_THREADS = 1024
_MAX_GRID = (2**31 - 1, 65535, 65535)


class TemplateKernel(UserKernel):
    _REQUIRED = (
        ("source", '"attention.cu", or python = "flash.py:attention"'),
        ("entry", '"attention"'),
    )
    _OPTIONAL = (*_LAUNCH_KEYS, "include", "flags", "lse")

    def _read(self, table: Mapping[str, Any]) -> None:
        space = self.space
        self.entry = _entry(table)
        self.path = existing_file(table["source"], "source", space)
        self.include = tuple(_folder(name, space) for name in strings(table, "include", "folders"))
        self._flags = _flags(table)
        self.writes_lse = switch(table, "lse", default=True)
        _check_macros(space)
        self._on_gpu = "grid" in table or self.path.suffix in (".cu", ".hip")
        self._launch = _launch(table, self._on_gpu, (*space.parameters, *FACT_NAMES))
        space.check_size([rule for rules in self._launch.values() for rule in rules])

    def files(self) -> dict[Path, bytes]:
        return source_files(self.path, self.include)

    def source(self, variant: Variant, config: Config, device: Device) -> Source:
        plain = super().source(variant, config, device)
        return replace(plain, include=self.include, options=self._flags, toolkit_headers=True)

    def plan(self, problem: Problem, variant: Variant, config: Config, device: Device) -> Plan:
        return self._plan(padded_facts(problem, device) | dict(config))

    def _refusal(self, problem: Problem, device: Device) -> str | None:
        if self._on_gpu == (device.vendor == "cpu"):
            return f"it runs only on a {'GPU' if self._on_gpu else 'CPU'}"
        return super()._refusal(problem, device)

    def _launch_refusal(self, known: Mapping[str, Any], device: Device) -> str | None:
        return _beyond(self._plan(known), device)

    def _plan(self, known: Mapping[str, Any]) -> Plan:
        def count(key: str, axis: int = 0) -> int:
            rule = self._launch[key][axis]
            if not isinstance(value := rule(known), int) or value < 0:
                raise UsageError(f"{key} {rule.text!r} gives {value!r}, which is not a count")
            return int(value)

        grid = (count("grid"), count("grid", 1), count("grid", 2))
        threads = count("block" if self._on_gpu else "threads")
        launch = Launch(self.entry, threads, grid, count("shared_bytes"))
        return Plan((launch,), count("workspace_bytes"))


def _beyond(plan: Plan, device: Device) -> str | None:
    (launch,) = plan.launches
    if not 1 <= launch.threads <= _MAX_THREADS:
        return f"it would have {launch.threads} threads, and may have 1 to {_MAX_THREADS}"
    if not all(1 <= size <= most for size, most in zip(launch.grid, _MAX_GRID, strict=True)):
        return f"the grid {launch.grid} is empty or exceeds {_MAX_GRID}"
    return too_much_shared(launch.shared_bytes, device.shared_bytes)


def _entry(table: Mapping[str, Any]) -> str:
    entry = table["entry"]
    if not (isinstance(entry, str) and entry.isidentifier() and entry.isascii()):
        raise UsageError(f'entry must be the name of an extern "C" function, not {quoted(entry)}')
    return entry


def _folder(name: str, space: Space) -> Path:
    with contextlib.suppress(OSError):  # such as a name that is too long
        if (path := space.path.parent / name).is_dir():
            return path
    start = space.path.parent
    raise UsageError(f"include {quoted(name)} is not a folder; a path starts from {start}")


def _flags(table: Mapping[str, Any]) -> tuple[str, ...]:
    flags = strings(table, "flags", "compiler flags")
    for flag in flags:
        # A change to a header that we do not know of would leave an old binary in the cache.
        if flag.startswith(("-I", "--include-path")):
            raise UsageError(f'flags has {quoted(flag)}; list folders as include = ["headers"]')
        if not flag.isprintable() or " -" in flag:
            raise UsageError(f"flags has {quoted(flag)}; give each flag a string of its own")
    return flags


def _check_macros(space: Space) -> None:
    macros = set(_MACROS)
    for name in space.parameters:
        if name.upper() in macros:
            raise UsageError(f"parameter {name} would redefine the macro {name.upper()}; rename it")
        macros.add(name.upper())


def _launch(
    table: Mapping[str, Any], on_gpu: bool, names: Sequence[str]
) -> dict[str, list[Expression]]:
    for key in ("threads",) if on_gpu else ("block", "shared_bytes"):
        if key in table:
            kinds = "a GPU kernel has grid and block, and a CPU kernel has threads"
            raise UsageError(f"{key} does not go with the rest of [kernel]: {kinds}")
    for key, example in (("grid", '["q_len", "heads", "batch"]'), ("block", '"nthreads"')):
        if on_gpu and key not in table:
            raise UsageError(f"[kernel] lacks {key}, such as {key} = {example}")
    launch = {}
    defaults = {"grid": 1, "block": 1, "threads": "multiprocessors"}
    for key in _LAUNCH_KEYS:
        written = table.get(key, defaults.get(key, 0))
        listed = written if isinstance(written, list) else [written]
        most = 3 if key == "grid" else 1
        if not (1 <= len(listed) <= most and all(type(text) in (str, int) for text in listed)):
            amount = "up to three expressions" if key == "grid" else "one expression"
            raise UsageError(f"{key} must be {amount} in quotes, not {quoted(written)}")
        if any("/" in str(text).replace("//", "") for text in listed):
            raise UsageError(f"{key} needs whole numbers; divide as in (q_len + 63) // 64")
        launch[key] = [Expression(str(text), names) for text in (*listed, 1, 1)[:most]]
    return launch
