"""Reads outputs of `python -m tuner bench --json`, for the manual's chart and tables."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from tuner.core.timing import TimingMethod


@dataclass(frozen=True)
class Row:
    group: str
    title: str
    kernel: str
    time_us: float
    peer: str  # the fastest of PyTorch's back ends and unfused attention
    peer_us: float

    @property
    def speed_up(self) -> float:
        return self.peer_us / self.time_us


@dataclass(frozen=True)
class Bench:
    card: str
    pytorch: str
    timing: TimingMethod
    rows: list[Row]

    @property
    def speed_ups(self) -> dict[str, list[float]]:
        """Those of each group."""
        groups: dict[str, list[float]] = {}
        for row in self.rows:
            groups.setdefault(row.group, []).append(row.speed_up)
        return groups


def read_benches(paths: Sequence[Path]) -> list[Bench]:
    benches = [_read(path) for path in paths]
    if len({bench.timing for bench in benches}) > 1:
        methods = (f"{p} {bench.timing.phrase}" for p, bench in zip(paths, benches, strict=True))
        raise click.UsageError(f"times by two methods cannot stand together: {', '.join(methods)}")
    return benches


def _read(path: Path) -> Bench:
    try:
        results = json.loads(path.read_text())
        return Bench(
            results["device"]["name"],
            results["versions"]["torch"],
            TimingMethod(results.get("timing", TimingMethod.BACK_TO_BACK)),
            [_row(path, row) for row in results["rows"]],
        )
    except (KeyError, TypeError, ValueError):
        raise click.UsageError(f"{path} is not the output of `bench --json`") from None


def _row(path: Path, row: dict[str, Any]) -> Row:
    served = row["served"]
    peers = [(peer["time_us"], name) for name, peer in row["backends"].items() if peer["time_us"]]
    if not (served and served["time_us"] and peers):
        raise click.UsageError(f"{path} has no speed-up for {row['title']}")
    peer_us, peer = min(peers)
    return Row(row["group"], row["title"], served["kernel"], served["time_us"], peer, peer_us)
