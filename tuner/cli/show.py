"""`tune show`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tuner.cli.options import spaces_option
from tuner.cli.output import (
    console,
    json_option,
    metric_text,
    print_json,
    print_table,
    warn_in_one_line,
)
from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.core.text import printable

if TYPE_CHECKING:
    from tuner.jobs.lookups.audit import Audit
    from tuner.jobs.lookups.show import (
        Change,
        Difference,
        ListedEntry,
        ListedProgram,
        Listing,
        ProgramChange,
    )
    from tuner.store.entries import Choice, Entry, ProgramEntry

_WIDE_COLUMNS = 200  # in a narrower terminal, configs would fold into a column of single words
_TEXT = ("problem", "program", "kernel", "state", "config", "verdict", "what changed")


@click.command("show")
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path), metavar="[PATH]...")
@click.option("--diff", is_flag=True, help="List what got faster and slower from OLD to NEW.")
@click.option("--check", is_flag=True, help="Judge each entry by its run. Exit 1 on a fault.")
@spaces_option
@json_option
def command(
    paths: tuple[Path, ...], diff: bool, check: bool, spaces: tuple[Path, ...], as_json: bool
) -> None:
    """List, compare or check lookup files.

    A PATH is a lookup file or a folder of them; the default is those that the runtime reads.
    --diff takes two files, OLD and NEW. Neither it nor --check needs a GPU.
    """
    from tuner.jobs.lookups.show import difference, listing
    from tuner.jobs.lookups.spaces import read_spaces

    if diff and check:
        raise UsageError("--diff and --check exclude each other; give one")
    if check:
        from tuner.jobs.lookups.audit import audit

        judged = audit(paths, read_spaces(spaces))
        (print_json if as_json else _print_audit)(judged)
        click.get_current_context().exit(0 if judged.ok else 1)
    elif diff:
        if len(paths) != 2:
            raise UsageError("--diff takes two lookup files: OLD NEW")
        if spaces:
            raise UsageError("--diff judges no entry, so it takes no --space")
        (print_json if as_json else _print_difference)(difference(*paths))
    else:
        found = listing(paths, read_spaces(spaces), warn_in_one_line)
        if as_json:
            print_json(found)
        else:
            _print_listing(found, are_named=bool(paths))


def _print_listing(found: "Listing", are_named: bool) -> None:
    for file in found.files:
        standings = [e.standing for e in file.entries] + [p.standing for p in file.programs]
        states = Counter(standing.state for standing in standings)
        counts = ", ".join(f"{count} {state}" for state, count in states.items()) or "no entries"
        _say(f"{file.path}: {file.device.name} ({file.device.arch}); {counts}")
        _print_entries([_entry_cells(entry) for entry in file.entries])
        columns = ("program", "metric", "against start", "state", "config")
        print_table(columns, map(_program_cells, file.programs), _TEXT)
        for standing in dict.fromkeys(one for one in standings if one.reason):
            _say(f"{standing.state}: {standing.reason}")
        methods = Counter(entry.timing for entry in file.entries)
        if methods and file.device.vendor != "cpu":
            _say("timed " + ", ".join(f"{how.phrase}: {n}" for how, n in methods.items()))
        for unread in file.unread:
            _say(f"unread: this release keeps an entry that it cannot serve: {unread.reason}")
        if any(entry.standing.state == "stale" for entry in file.entries):
            _say(f"Stale entries still serve; `python -m tuner reproduce {file.path}` times them.")
        _say("")
    for served in found.devices:
        files = [*map(str, served.own), *(f"{path} (a related GPU)" for path in served.related)]
        advice = f"has no file; `python -m tuner --quick --device {served.name}` makes one"
        verb = "can be served" if are_named else "is served"  # the runtime may read other files
        answer = f"{verb} by {', then '.join(files)}" if files else advice
        _say(f"{served.name} ({served.device.name}) {answer}")


def _print_entries(rows: list[list[str]]) -> None:
    columns = ("problem", "kernel", "time", "PyTorch", "speed-up", "state", "config")
    if console().width >= _WIDE_COLUMNS:
        print_table(columns, rows, _TEXT)
        return
    print_table(columns[:-1], [row[:-1] for row in rows], _TEXT)
    for problem, *_, config in rows:
        if config:
            _say(f"{problem}: {config}")


def _entry_cells(entry: "ListedEntry") -> list[str]:
    baseline, own = entry.baseline, entry.own
    config = "" if entry.candidate.library else str(entry.config)
    if own:
        config = f"our best, {_time(own)}: {own.kernel} {own.config}"
    return [
        *(str(entry.problem), _kernel(entry), _time(entry)),
        f"{baseline.time_us:,.2f} us {baseline.backend}" if baseline else "-",
        f"{baseline.time_us / entry.time_us:.2f}x" if baseline else "-",
        *(entry.standing.state + ", noisy" * entry.noisy, config),
    ]


def _program_cells(entry: "ListedProgram") -> list[str]:
    start = entry.start_metric
    change = f"{(entry.metric - start) / abs(start):+.1%}" if start else "-"
    state = entry.standing.state + ", noisy" * entry.noisy
    return [entry.program, _metric(entry), change, state, str(entry.config)]


def _print_difference(found: "Difference") -> None:
    from tuner.jobs.lookups.show import VERDICTS

    old, new = found.old_device, found.new_device
    if old.identity != new.identity:
        warn_in_one_line(f"the files are for different devices, {old.name} and {new.name}")
    rows = [_change_cells(change) for change in found.changes if change.verdict != "same"]
    print_table(("problem", "verdict", "old", "new", "speed-up", "what changed"), rows, _TEXT)
    rows = [_program_change_cells(one) for one in found.programs if one.verdict != "same"]
    print_table(("program", "verdict", "old", "new", "what changed"), rows, _TEXT)
    counts = Counter(change.verdict for change in found.changes)
    counts.update(change.verdict for change in found.programs)
    told = [verdict for verdict in VERDICTS if counts[verdict] or verdict != "not comparable"]
    _say(", ".join(f"{counts[verdict]} {verdict}" for verdict in told) + " within the noise")


def _change_cells(change: "Change") -> list[str]:
    times = [_time(entry) if entry else "-" for entry in (change.old, change.new)]
    speed_up = f"{change.speed_up:.2f}x" if change.speed_up else "-"
    cause = _cause(change.old, change.new) if change.old and change.new else ""
    return [str(change.problem), change.verdict, *times, speed_up, cause]


def _program_change_cells(change: "ProgramChange") -> list[str]:
    old, new, causes = change.old, change.new, []
    if old and new:
        causes = _changed_values(old.config, new.config)
        causes += ["commands"] * (old.space_hash != new.space_hash)
    metrics = [_metric(entry) if entry else "-" for entry in (old, new)]
    return [change.program, change.verdict, *metrics, ", ".join(causes)]


def _changed_values(old: Config, new: Config) -> list[str]:
    return [
        f"{name} {old.get(name, 'default')} -> {new.get(name, 'default')}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]


def _cause(old: "Entry", new: "Entry") -> str:
    if old.timing is not new.timing:
        return f"timed {old.timing.phrase} -> {new.timing.phrase}"
    if old.structured_masks != new.structured_masks:
        masks = {False: "a random mask", True: "masks with structure"}
        return f"timed on {masks[old.structured_masks]} -> {masks[new.structured_masks]}"
    if _kernel(old) != _kernel(new):
        return f"{_kernel(old)} -> {_kernel(new)}"
    causes = _changed_values(old.config, new.config)
    if not (old.binary_digest and old.binary_digest == new.binary_digest):
        causes += ["source"] * (old.source_hash != new.source_hash)
    if old.config == new.config and old.plan_digest and new.plan_digest:
        causes += ["launch plan"] * (old.plan_digest != new.plan_digest)
    causes += ["compiler"] * (old.compiler != new.compiler)
    return ", ".join(causes) or "only the measurement"


def _print_audit(found: "Audit") -> None:
    for file in found.files:
        verdict = "FAILED" if file.faults else "passed"
        counts = f"entries: {file.entries}, faults: {len(file.faults)}"
        _say(f"{file.path}: {verdict} ({counts}, warnings: {len(file.warnings)})")
        for label, findings in (("Fault", file.faults), ("Warning", file.warnings)):
            for finding in findings:
                _say(f"  {label}: " + ": ".join(filter(None, (finding.problem, finding.message))))
    if not found.files:
        _say("There is no lookup file to check.")


def _kernel(choice: "Choice") -> str:
    return choice.candidate.short_name


def _time(choice: "Choice") -> str:
    low, high = choice.interval_us
    return f"{choice.time_us:,.2f} us +-{(high - low) / 2 / choice.time_us:.1%}"


def _metric(entry: "ProgramEntry") -> str:
    return f"{entry.metric_name} {metric_text(entry.metric, separator=',')} {entry.unit}".strip()


def _say(line: str) -> None:
    click.echo(printable(line))
