"""attention_tuner.h: the entries as tables, and the function that chooses among them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, starmap

from tuner.core.config import Value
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
class Row:
    """An entry without what the runtime would pass over, and with complete configs."""

    file: int  # a position among the exported files
    device: Device
    problem: Problem
    fastest: Choice
    own: Choice | None  # the best that is not PyTorch's, which may be `fastest` itself


def header_text(files: Sequence[LookupFile], rows: Sequence[Row]) -> str:
    configs = dict.fromkeys(c.config for row in rows for c in (row.fastest, row.own) if c)
    # One spare setting comes last, since C++ has no empty arrays.
    settings = [*(", ".join(starmap(_setting, c.items())) for c in configs if c), "{}"]
    starts = dict(zip(configs, accumulate(map(len, configs), initial=0), strict=False))

    def choice_text(choice: Choice | None) -> str:
        if choice is None:
            return "{}"
        first, last = starts[choice.config], starts[choice.config] + len(choice.config)
        span = f"kSettings + {first}, kSettings + {last}"
        return f"{{{quoted(choice.kernel)}, {choice.time_us!r}, {span}}}"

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
        array("inline constexpr Entry kEntries", entries),
    )
    return filled(HEADER, "\n\n".join(tables))


def filled(template: str, text: str) -> str:
    return _GAP.sub(lambda _: text, (TEMPLATES / template).read_text())


def array(declaration: str, elements: Iterable[str]) -> str:
    return f"{declaration}[] = {{\n" + "".join(f"    {text},\n" for text in elements) + "};"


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
