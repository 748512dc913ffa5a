"""The answer and the result of a whole program, which has a metric in place of a time."""

import math
from collections.abc import Iterator

from tuner.core.errors import UsageError
from tuner.core.toml import parse_toml
from tuner.report import wording
from tuner.report.document import (
    Block,
    Cell,
    Code,
    CodeBlock,
    Fold,
    Highlight,
    Paragraph,
    Sentence,
    table,
)
from tuner.report.result import sample_statistics
from tuner.report.subjects import Tuned
from tuner.store.records import Contender, Manifest


def has_check(manifest: Manifest) -> bool:
    try:
        commands = [parse_toml(space.text).get("command") for space in manifest.spaces]
    except UsageError:
        return False
    return any(isinstance(command, dict) and command.get("check") for command in commands)


def answer(program: Tuned, manifest: Manifest) -> Sentence:
    winner, start, baseline = program.winner, program.baseline, program.unfused
    if winner is None:
        return "Nothing was tuned: no config has won."
    name = manifest.metric_name or ("" if manifest.unit else "a metric")
    score = f"{name} of " * bool(name) + _amount(winner, manifest)
    if start and start is not winner and (change := _change(winner, start)):
        score += f", {change} against the start config"
    better = "higher is better" if program.goal == "max" else "lower is better"
    remarks = "; ".join(filter(None, (wording.reach(winner), better)))
    if start is None:
        verdict = "The start config gave no result to compare it with."
    elif winner is start:
        verdict = "That is the start config: nothing beat it by more than the noise floor."
    else:
        gain = program.speed_up(winner, start)
        factor = f", so the winner is {wording.ratio(gain)} as good" if gain else ""
        verdict = f"The start config scores {_amount(start, manifest)}{factor}."
    if baseline and baseline.status == "ok":
        change = _change(winner, baseline)
        against = f", and the winner {change} against that" if change else ""
        verdict += f" The baseline command scores {_amount(baseline, manifest)}{against}."
    return Code(winner.config), f" wins with {score} ({remarks}). {verdict}"


def highlights(program: Tuned, manifest: Manifest) -> list[Highlight]:
    winner, found = program.winner, []
    if gain := program.speed_up(winner, program.baseline):
        found.append(Highlight(wording.ratio(gain), "against the start config"))
    if gain := program.speed_up(winner, program.unfused):
        found.append(Highlight(wording.ratio(gain), "against the baseline command"))
    if winner:
        label = f"the winner's {manifest.metric_name or 'metric'}"
        found.append(Highlight(_amount(winner, manifest), label))
    if program.final.noise is not None:
        found.append(Highlight(wording.size(program.final.noise), "noise floor"))
    return found


def blocks(program: Tuned) -> Iterator[Block]:
    entered = [c for c in program.final.contenders if "twin" not in c.roles]
    if not entered:
        yield Paragraph("No config reached the final.")
        return
    sign = 1 if program.goal == "min" else -1
    entered.sort(key=lambda c: sign * c.value if c.status == "ok" else math.inf)
    entered.sort(key=lambda c: c is not program.winner)
    yield table((_row(program, contender) for contender in entered), ("config", "role"))
    noise = program.final.noise
    floor = "" if noise is None else f" The noise floor is {wording.size(noise)}."
    yield Paragraph(f"The final ran these in shuffled rounds; intervals are 95%.{floor}")
    yield from _commands(program)
    samples = [{"config": _name(c)} | sample_statistics(c) for c in entered if len(c.samples) > 1]
    title = "Mean, median, min, max, sdev and cv of the samples"
    yield Fold(title, (table(samples, ("config",)),), is_open=True)


def _commands(program: Tuned) -> Iterator[Block]:
    if (commands := program.final.commands) is None:
        return
    for text, line in (
        ("The winner is built, in its space's folder, by:", commands.build),
        ("The winner is run by:", commands.run),
        ("The baseline is built by:", commands.baseline_build),
        ("The baseline command, whose results are not checked, is:", commands.baseline),
    ):
        yield from (Paragraph(text), CodeBlock(line)) if line else ()


def _amount(contender: Contender, manifest: Manifest) -> str:
    return f"{wording.amount(contender)} {manifest.unit}".strip()


def _change(ours: Contender, theirs: Contender) -> str:
    if not theirs.value:
        return ""
    return wording.size((ours.value - theirs.value) / abs(theirs.value), "+")


def _name(contender: Contender) -> str:
    return "the baseline command" if "unfused" in contender.roles else Code(contender.config)


def _row(program: Tuned, contender: Contender) -> dict[str, Cell | str | None]:
    roles = {"winner": contender is program.winner, "start": "default" in contender.roles}
    roles |= {"baseline": "unfused" in contender.roles, "stored": "incumbent" in contender.roles}
    metric = program.metric_heading
    metric += " " * (metric in ("config", "role", "against the start"))  # each needs its own column
    row: dict[str, Cell | str | None] = {
        "config": _name(contender),
        "role": ", ".join(role for role, holds in roles.items() if holds),
    }
    if contender.status != "ok":
        return row | {metric: Cell(wording.failure(contender), tone="bad")}
    row[metric] = Cell(wording.amount(contender), wording.reach(contender), "strong")
    start = program.baseline
    if start and start is not contender and (gain := program.speed_up(contender, start)):
        if program.beats(contender, start) or program.beats(start, contender):
            row["against the start"] = Cell(wording.ratio(gain), tone="good" if gain > 1 else "bad")
        else:
            row["against the start"] = Cell(wording.ratio(gain), "(noise)", "quiet")
    return row
