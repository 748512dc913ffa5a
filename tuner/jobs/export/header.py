"""attention_tuner.h: the entries as tables, and the function that chooses among them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, starmap

from tuner.core.config import Config, Value
from tuner.core.device import Device
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.store.lookup import Choice
from tuner.store.tiers import MAX_RATIO, LookupFile

HEADER = "attention_tuner.h"
TEMPLATES = shipped("kernels") / "export"

_GAP = re.compile("^// The export writes here: .*$", re.MULTILINE)
_PLAIN_BYTES = re.compile(rb"[\w .,()+-]")
_LONGEST_REACH = 2**62
_LARGEST_NUMBER = 10**308


@dataclass(frozen=True)
class HeaderRow:
    """An entry without what the runtime would pass over, and with complete configs."""

    file: int  # a position among the exported files
    device: Device
    problem: Problem
    fastest: Choice
    own: Choice | None  # the best that is not PyTorch's, which may be `fastest` itself


def header_text(files: Sequence[LookupFile], rows: Sequence[HeaderRow]) -> str:
    """With every whole program of the files."""
    programs = [(n, entry) for n, file in enumerate(files) for entry in file.lookup.programs]
    configs = dict.fromkeys(c.config for row in rows for c in (row.fastest, row.own) if c)
    configs |= dict.fromkeys(entry.config for _, entry in programs)
    # One spare setting comes last, since C++ has no empty arrays.
    settings = [*(", ".join(starmap(_setting, c.items())) for c in configs if c), "{}"]
    starts = dict(zip(configs, accumulate(map(len, configs), initial=0), strict=False))

    def config_text(name: str, time_us: float, config: Config) -> str:
        first, last = starts[config], starts[config] + len(config)
        return f"{{{quoted(name)}, {time_us!r}, kSettings + {first}, kSettings + {last}}}"

    def choice_text(choice: Choice | None) -> str:
        return config_text(choice.kernel, choice.time_us, choice.config) if choice else "{}"

    winners = [
        f"{{{number}, {quoted(entry.program)}, {entry.metric!r}, {quoted(entry.unit)},\n"
        f"     {config_text(entry.program, 0, entry.config)}}}"
        for number, entry in programs
    ]
    entries = [
        f"{{{row.file}, {_problem(row.problem)},\n"
        f"     {choice_text(row.fastest)}, {choice_text(row.own)}}}"
        for row in rows
    ]
    tables = (
        f"inline constexpr double kMaxRatio = {MAX_RATIO!r};",
        array("inline constexpr Device kDevices", (_device(f.lookup.device) for f in files)),
        array("inline constexpr int kPlaces", (str(file.place) for file in files)),
        array("inline constexpr Setting kSettings", settings),
        _table("Entry", "kEntries", entries),
        _table("Program", "kPrograms", winners),
    )
    return filled(HEADER, "\n\n".join(tables))


def filled(template: str, text: str) -> str:
    return _GAP.sub(lambda _: text, (TEMPLATES / template).read_text())


def array(declaration: str, elements: Iterable[str]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"    {text},\n" for text in elements) + "};"


def _table(kind: str, name: str, elements: Sequence[str]) -> str:
    if elements:
        return array(f"inline constexpr {kind} {name}", elements)
    return f"inline constexpr std::array<{kind}, 0> {name}{{}};"


def quoted(text: str) -> str:
    """A string_view's initialiser, in which no name can end the literal or form a trigraph."""
    raw = text.encode(errors="replace")
    octal = (chr(b) if _PLAIN_BYTES.match(bytes([b])) else f"\\{b:03o}" for b in raw)
    literal = f'"{"".join(octal)}"'
    return f"{{{literal}, {len(raw)}}}" if b"\0" in raw else literal


def _device(device: Device) -> str:
    names = map(quoted, (device.vendor, device.name, device.arch, device.matrix_units))
    sizes = map(str, (device.multiprocessors, device.shared_bytes, device.memory_bus_bits))
    return f"{{{', '.join((*names, *sizes))}}}"


def _problem(p: Problem) -> str:
    windows = (-1 if n is None else min(n, _LONGEST_REACH) for n in (p.window_left, p.window_right))
    values = (
        *(p.batch, p.heads, p.q_len, p.head_dim, p.kv_heads, p.kv_len, p.v_head_dim),
        *(f"Dtype::{p.dtype}", str(p.causal).lower(), f"Align::{p.align}"),
        *("Mask::boolean" if p.mask == "bool" else f"Mask::{p.mask}", quoted(p.mask_shape)),
        *(*windows, float(p.softcap or 0), f"Layout::{p.layout}"),
    )
    return f"{{{', '.join(map(str, values))}}}"


def _setting(name: str, value: Value) -> str:
    if isinstance(value, str):
        return f"{{{quoted(name)}, 0, {quoted(value)}}}"
    number = float(max(-_LARGEST_NUMBER, min(value, _LARGEST_NUMBER)))
    return f'{{{quoted(name)}, {number!r}, ""}}'
