#!/usr/bin/env python3
"""Sets our best kernel's times beside those of other libraries, which a CSV file gives.

\b
    python scripts/bench_peers.py serving.csv dense.csv --workload serving --save ours.json
    python scripts/bench_peers.py serving.csv dense.csv --bench ours.json

The first times the workload back to back, and the second reads such times, or the output of
`bench --kernel own --back-to-back --json`. Tune first.

A PEERS file has a `shape`, such as `b4 h32/8 q4096 k4096 d128 bf16 causal` or
`h32/8 d128 q[1*8] k[256..4096*8] page16 window-`, and a column NAME_us for each library. Columns
with `backward` in their names are for the backward pass. Machines differ by a few percent, so two
dense rows are timed too, and cuDNN's times on them are given here and there.
"""

import csv
import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tuner.cli.bench import print_progress
from tuner.cli.output import print_table, warn
from tuner.core.errors import TunerError
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.core.workload import parse_shape, read_workload
from tuner.store.files import to_plain

YARDSTICK_GROUP = "yardstick"
YARDSTICKS = (
    "batch=4,heads=16,q_len=4096,head_dim=128,dtype=bf16,causal=true",
    "batch=16,heads=32,kv_heads=8,q_len=1,kv_len=4096,head_dim=128,dtype=bf16",
)
# These columns of a PEERS file are no library's time on the row's own problem.
_NO_PEER = re.compile("^(floor|best|ours)_|_(fp8|deterministic)_")
_WORD = re.compile(r"\S*\[.*?\]|\S+")
_SPELLINGS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


@dataclass(frozen=True)
class PeerRow:
    words: frozenset[str]  # of its shape
    times_us: dict[str, float]  # by column, without the ending

    def times_of(self, operation: str) -> dict[str, float]:
        wanted = operation == "backward"
        return {name: us for name, us in self.times_us.items() if ("backward" in name) == wanted}


@dataclass(frozen=True)
class Pair:
    """Our time and the peers' times on one problem."""

    line: dict[str, Any]  # a row of `bench --json`
    peers_us: dict[str, float]

    @property
    def peer(self) -> str:
        return min(self.peers_us, key=self.peers_us.__getitem__)

    @property
    def ours_us(self) -> float | None:
        served = self.line["served"]
        return served["time_us"] if served and served["kernel"] != "torch" else None

    @property
    def speed_up(self) -> float | None:
        return self.peers_us[self.peer] / self.ours_us if self.ours_us else None


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("peers", nargs=-1, required=True, type=_FILE)
@click.option("--workload", default="serving", show_default=True, help="The rows to time.")
@click.option("--group", "groups", multiple=True, help="Only this group of them. Repeatable.")
@click.option("--budget", type=float, metavar="SECONDS", help="As for `bench`.")
@click.option("--save", type=Path, metavar="FILE", help="Keep the times, for --bench.")
@click.option("--bench", "saved", multiple=True, type=_FILE, help="Read times, and take none.")
def main(
    peers: tuple[Path, ...],
    workload: str,
    groups: tuple[str, ...],
    budget: float | None,
    save: Path | None,
    saved: tuple[Path, ...],
) -> None:
    rows = [row for path in peers for row in read_peers(path)]
    try:
        benches = [read_bench(path) for path in saved] or [measure(rows, workload, groups, budget)]
    except TunerError as error:
        raise click.ClickException(str(error)) from None
    if save and not saved:
        save.write_text(json.dumps(benches[0], indent=1))
    pairs = []
    for line in (line for bench in benches for line in bench["rows"]):
        if times_us := peer_times(rows, Problem(**line["problem"])):
            pairs.append(Pair(line, times_us))
        elif line["group"] != YARDSTICK_GROUP:
            warn(f"no peer was timed on {line['title']}")
    click.echo(f"{benches[0]['device']['name']}; microseconds a call, back to back")
    compared = [pair for pair in pairs if pair.line["group"] != YARDSTICK_GROUP]
    print_rows(compared)
    print_groups(compared)
    print_yardstick(pairs)


def read_peers(path: Path) -> Iterator[PeerRow]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        for cells in (reader := csv.DictReader(file, restval="")):
            columns = (n for n in cells if n and n.endswith("_us") and not _NO_PEER.search(n))
            try:
                words = frozenset(_SPELLINGS.get(w, w) for w in _WORD.findall(cells["shape"]))
                yield PeerRow(words, {n[:-3]: float(cells[n]) for n in columns if cells[n]})
            except (KeyError, ValueError):
                raise click.UsageError(
                    f"{path} line {reader.line_num}: it needs a shape, and numbers under NAME_us"
                ) from None


def peer_times(rows: Sequence[PeerRow], problem: Problem) -> dict[str, float]:
    """Those of the first row that describes the problem, so that no order has to be trusted."""
    words = shape_words(problem)
    found = (row.times_of(problem.operation) for row in rows if row.words == words)
    return next(filter(None, found), {})


def shape_words(problem: Problem) -> frozenset[str]:
    """As a PEERS file has them. It gives a ragged row no dtype but FP8, and no `causal`."""
    if problem.ragged:
        window = "-" if problem.window_left is None else problem.window_left
        words = [f"h{problem.heads}/{problem.kv_heads}", f"d{problem.head_dim}", f"window{window}"]
        words += [f"q[{problem.q_lens}]", f"k[{problem.kv_lens}]", f"page{problem.page_size}"]
        return frozenset(words if problem.kv_dtype == "same" else [*words, problem.kv_dtype])
    heads = f"h{problem.heads}/{problem.kv_heads}".removesuffix(f"/{problem.heads}")
    words = [f"b{problem.batch}", heads, f"q{problem.q_len}", f"k{problem.kv_len}"]
    words += [f"d{problem.head_dim}", problem.kv_dtype if problem.fp8_query else problem.dtype]
    unwritten = {
        f"dtype={problem.dtype}",
        "align=bottom_right",
        "layout=bhld",
        "operation=backward",
    }
    if problem.fp8_query:
        unwritten |= {"fp8_query", f"kv_dtype={problem.kv_dtype}"}
    if problem.q_len == 1 and problem.align == "bottom_right":
        unwritten.add("causal")
    return frozenset([*words, *problem.features - unwritten])


def measure(
    peers: Sequence[PeerRow], workload: str, groups: Sequence[str], budget: float | None
) -> Any:
    from tuner.jobs.bench import bench
    from tuner.jobs.tune.request import Request

    rows = [row for row in read_workload(workload) if not groups or row.group in groups]
    if not (rows := [row for row in rows if peer_times(peers, row.problem)]):
        raise click.UsageError("no peer was timed on any of these rows")
    yardsticks = (parse_shape(f"{shape},group={YARDSTICK_GROUP}") for shape in YARDSTICKS)
    rows += [row for row in yardsticks if peer_times(peers, row.problem)]
    shapes = tuple(f"{r.problem.as_shape()},group={r.group or 'other'}" for r in rows)
    request = Request(shapes=shapes, budget_s=budget)
    timing = TimingMethod.BACK_TO_BACK
    return to_plain(bench(request, "own", on_line=print_progress, warn=warn, timing=timing))


def read_bench(path: Path) -> Any:
    try:
        bench = json.loads(path.read_text())
        timing, _ = bench["timing"], bench["rows"]
    except (KeyError, TypeError, ValueError):
        raise click.UsageError(f"{path} is not the output of `bench --json`") from None
    if timing != TimingMethod.BACK_TO_BACK:
        raise click.UsageError(f"{path} was not timed as the peers were; pass --back-to-back")
    return bench


def print_rows(pairs: Sequence[Pair]) -> None:
    def cells(pair: Pair) -> list[str]:
        line, ours_us = pair.line, pair.ours_us
        return [
            *(line["title"], line["served"]["kernel"] if ours_us else "-", line["source"]),
            f"{ours_us:,.1f}" if ours_us else "-",
            *(pair.peer, f"{pair.peers_us[pair.peer]:,.1f}"),
            f"{pair.speed_up:.3f}x" if pair.speed_up else "-",
        ]

    columns = ("problem", "kernel", "source", "ours", "peer", "theirs", "speed-up")
    print_table(columns, map(cells, pairs), ("problem", "kernel", "source", "peer"))
    for pair in pairs:
        if not pair.ours_us:
            warn(f"{pair.line['title']}: {'; '.join(pair.line['notes']) or 'PyTorch served it'}")


def print_groups(pairs: Sequence[Pair]) -> None:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.line["group"]].append(pair)

    def cells(name: str, members: list[Pair]) -> list[str]:
        ranked = sorted((p.speed_up, p.line["title"]) for p in members if p.speed_up)
        count = f"{len(ranked)} of {len(members)}"
        if not ranked:
            return [name, count, "-", "-", "-"]
        mean = statistics.geometric_mean(speed_up for speed_up, _ in ranked)
        return [name, count, f"{mean:.3f}x", f"{ranked[0][0]:.3f}x", ranked[0][1]]

    columns = ("group", "rows compared", "geometric mean", "worst", "worst row")
    print_table(columns, (cells(*group) for group in groups.items()), ("group", "worst row"))


def print_yardstick(pairs: Sequence[Pair]) -> None:
    rows = [
        [pair.line["title"], f"{here:,.1f}", f"{there:,.1f}", f"{there / here:.3f}x"]
        for pair in pairs
        if (there := pair.peers_us.get("cudnn"))
        and (here := pair.line["backends"].get("cudnn", {}).get("time_us"))
    ]
    if rows:
        print_table(("cuDNN on", "here", "there", "this machine's speed"), rows, ("cuDNN on",))
    else:
        warn("there is no yardstick, since cuDNN was timed on no row both here and there")


if __name__ == "__main__":
    main()
