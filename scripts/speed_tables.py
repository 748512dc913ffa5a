"""Prints the manual's tables from outputs of `python -m tuner bench --json`, one for each card."""

import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from scripts.benches import Bench, read_benches


def table(texts: list[str], figures: list[str], rows: Iterable[list[str]]) -> str:
    """`texts` and `figures` name the columns. Figures are aligned to the right."""
    head, *body = (f"| {' | '.join(cells)} |" for cells in (texts + figures, *rows))
    return "\n".join([head, "|" + "---|" * len(texts) + "--:|" * len(figures), *body])


def tables(benches: list[Bench]) -> Iterator[str]:
    """The means by card, the means and worst rows by group, and then every row."""
    groups = benches[0].speed_ups
    yield table(["card"], [*groups], ([b.card, *map(_mean, b.speed_ups.values())] for b in benches))

    def summary(group: str) -> list[str]:
        cards = [bench.speed_ups[group] for bench in benches]
        cells = (cell for ratios in cards for cell in (_mean(ratios), f"{min(ratios):.2f}x"))
        return [f"`{group}`", str(len(groups[group])), *cells]

    columns = [name for bench in benches for name in (f"{bench.card}, mean", "worst row")]
    yield table(["rows"], ["count", *columns], map(summary, groups))

    lines = []
    for rows in zip(*(bench.rows for bench in benches), strict=True):
        kernels = ", ".join(dict.fromkeys(f"`{row.kernel}`" for row in rows))
        lines.append([rows[0].group, rows[0].title, kernels])
        for row in rows:
            lines[-1] += [
                _us(row.time_us),
                f"{_us(row.peer_us)} {row.peer}",
                f"{row.speed_up:.2f}x",
            ]
    columns = [name for bench in benches for name in (f"{bench.card}, µs", "peer", "speed-up")]
    yield table(["group", "shape", "kernel"], columns, lines)


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}x"


def _us(time_us: float) -> str:
    return f"{time_us:,.{int(time_us < 1000)}f}"


@click.command(help=__doc__)
@click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
def main(files: tuple[Path, ...]) -> None:
    benches = read_benches(files)
    if len({tuple((row.group, row.title) for row in bench.rows) for bench in benches}) > 1:
        raise click.UsageError("the files are of different workloads")
    click.echo("\n\n".join(tables(benches)))


if __name__ == "__main__":
    main()
