#!/usr/bin/env python3
"""Counts what hiprtc makes of a kernel for an AMD architecture. It needs no AMD card.

\b
    python scripts/amd_counts.py gfx1151 gfx942 --shape prefill --set tile_q=128

The instructions are those of one wave in a usual step: one that lies inside the band, has an
aligned mask and leaves the output's scale alone. Where one step holds all the keys, they are those
of the whole kernel. These are counts, not times.
"""

import itertools
import json
import re
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # for scripts and tests.devices

from scripts.amd_disassembly import Instruction, disassemble
from scripts.amd_paths import UsualPath, is_product, usual_path
from tests.devices import GPUS
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.core.workload import parse_shape
from tuner.families import built_in
from tuner.families.family import Family, Refusal
from tuner.families.limits import resident_warps
from tuner.jit.build import build

CARDS = {card.arch: card for card in GPUS if card.vendor == "amd"}
SHAPES = {
    "chess": "batch=64,heads=24,q_len=64,head_dim=32,mask=bias",
    "prefill": "batch=1,heads=32,kv_heads=8,q_len=2048,head_dim=128,causal=true",
    "decode": "batch=1,heads=32,kv_heads=8,q_len=1,kv_len=8192,head_dim=128",
    "fp32": "batch=8,heads=8,q_len=512,head_dim=64,dtype=fp32",
}

# An instruction belongs to the first kind whose pattern matches its name.
KINDS = {
    "matrix": r"v_(wmma|mfma)",
    "vector": r"v_",
    "lds": r"ds_",
    "memory": r"(global|flat|scratch)_",
    "barrier": r"s_barrier(_wait)?$",
    "wait": r"s_(wait|delay|nop|clause|barrier)|buffer_",
    "scalar": r"s_",
}


@dataclass(frozen=True)
class Counts:
    arch: str
    problem: str
    kernel: str
    config: dict[str, object]
    vector_registers: int
    scalar_registers: int
    spill_bytes: int
    lds_bytes: int
    waves_a_simd: float
    trips_to_memory: int
    whole_kernel: bool  # it has no main loop
    step: dict[str, int]  # instructions by kind
    # `mma` counts matrix instructions. `simt` counts a lane's FMAs in its two products, by 16.
    unit: str
    vector_a_unit: float
    lds_a_unit: float
    names: dict[str, int]

    def __str__(self) -> str:
        def listed(values: dict) -> str:
            return ", ".join(f"{name} {value}" for name, value in values.items())

        product = "last" if self.whole_kernel else "first"
        rows = {
            "config": " ".join(f"{name}={value}" for name, value in self.config.items()),
            "registers": f"{self.vector_registers} vector, {self.scalar_registers} scalar, "
            f"{self.spill_bytes} bytes spilled",
            "LDS": f"{self.lds_bytes} bytes a block",
            "waves a SIMD": f"{self.waves_a_simd:g}",
            "trips to memory": f"{self.trips_to_memory} in turn before the {product} product",
            "the whole kernel" if self.whole_kernel else "a step": listed(self.step),
            self.unit: f"{self.vector_a_unit:.1f} vector, {self.lds_a_unit:.2f} LDS",
            "LDS by name": listed({n: c for n, c in self.names.items() if n.startswith("ds_")}),
        }
        lines = (f"  {label:20}{text}" for label, text in rows.items())
        return "\n".join([f"{self.kernel} on {self.arch}: {self.problem}", *lines])


def count(
    family: Family, problem: Problem, config: Config, card: Device
) -> tuple[Counts, UsualPath]:
    variant = problem.variant()
    if isinstance(refusal := family.resolve(config, problem, card), Refusal):
        raise TunerError(f"{family.name} on {card.arch}: {refusal}")
    launch = family.plan(problem, variant, config, card).launches[0]
    code = disassemble(build(family.source(variant, config, card)).code, launch.entry, card.arch)
    path = usual_path(code.instructions)
    kinds = Counter(map(_kind, path.step))
    if any(map(is_product, path.step)):
        unit, units = "a matrix operation", kinds["matrix"]
    else:
        fmas = config["tile_q"] * config["nbatch_fa"] * (variant.head_dim + variant.v_head_dim)
        unit, units = "16 FMAs", fmas / launch.threads / 16
    warps = resident_warps(launch.threads, code.vector_registers, launch.shared_bytes, card)
    counts = Counts(
        arch=card.arch,
        problem=str(problem),
        kernel=family.name,
        config=dict(config),
        vector_registers=code.vector_registers,
        scalar_registers=code.scalar_registers,
        spill_bytes=code.spill_bytes,
        lds_bytes=launch.shared_bytes,
        waves_a_simd=warps / 4,
        trips_to_memory=path.trips_to_memory(),
        whole_kernel=not path.start,
        step={kind: kinds[kind] for kind in KINDS},
        unit=unit,
        vector_a_unit=kinds["vector"] / units,
        lds_a_unit=kinds["lds"] / units,
        names=dict(Counter(instruction.name for instruction in path.step).most_common()),
    )
    return counts, path


def _family(name: str | None, problem: Problem, card: Device) -> Family:
    """The named one, or else `mma` where it serves the problem and `simt` elsewhere."""
    family = built_in(name or ("simt" if built_in("mma").refusal(problem, card) else "mma"))
    if refusal := family.refusal(problem, card):
        raise TunerError(refusal)
    return family


def _kind(instruction: Instruction) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.match(pattern, instruction.name))


def _setting(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    try:
        return name, json.loads(value.lower())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not name=value", param_hint="--set") from None


@click.command(help=__doc__)
@click.argument("archs", type=click.Choice(list(CARDS)), nargs=-1, required=True, metavar="ARCH...")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    default=list(SHAPES),
    help=f"As for tune, or one of {', '.join(SHAPES)}. By default all of those.",
)
@click.option(
    "--kernel", type=click.Choice(["mma", "simt"]), help="By default mma where it serves."
)
@click.option("--set", "settings", multiple=True, help="Changes a parameter, as in tile_q=128.")
@click.option("--all-starts", is_flag=True, help="Every starting point, not just the default.")
@click.option("--listing", is_flag=True, help="Also print the instructions that were counted.")
@click.option("--json", "as_json", is_flag=True)
def main(
    archs: tuple[str, ...],
    shapes: tuple[str, ...],
    kernel: str | None,
    settings: tuple[str, ...],
    all_starts: bool,
    listing: bool,
    as_json: bool,
) -> None:
    changes = dict(map(_setting, settings))
    results = []
    try:
        problems = [parse_shape(SHAPES.get(shape, shape)).problem for shape in shapes]
        for card, problem in itertools.product((CARDS[arch] for arch in archs), problems):
            family = _family(kernel, problem, card)
            starts = family.starts(problem, problem.variant(), card)
            for start in starts if all_starts else starts[:1]:
                counts, path = count(family, problem, family.complete(dict(start) | changes), card)
                results.append(asdict(counts))
                if not as_json:
                    print(counts, *(path.step if listing else ()), sep="\n")
    except TunerError as error:
        raise click.ClickException(str(error)) from None
    if as_json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
