"""What the run was made on and with, and how to make it again."""

import shlex
from collections.abc import Iterator

from tuner.core.device import Device
from tuner.families import ALL_NAMES
from tuner.report import wording
from tuner.report.document import Block, Code, CodeBlock, Paragraph, table
from tuner.store.records import Manifest


def blocks(manifest: Manifest) -> Iterator[Block]:
    facts = [("device", _device(manifest.device))] if manifest.device else []
    facts += [("calls timed", manifest.timing.phrase)] if manifest.workload else []
    facts += [("machine", manifest.machine)] if manifest.machine else []
    facts += [(name, Code(version)) for name, version in manifest.versions.items()]
    for space in manifest.spaces:
        source = f", source {space.source_hash}" if space.source_hash else ""
        facts.append(("search space", Code(space.file + source)))
    facts += [("seed", str(manifest.seed)), ("run", Code(manifest.id))]
    yield table(({"what": name, "value": value} for name, value in facts), ("what", "value"))
    yield Paragraph("The run was made by:")
    yield CodeBlock(manifest.command)
    yield Paragraph("To check and time its winners again, from the folder that holds this report:")
    theirs = [
        space.file
        for space in manifest.spaces
        if space.kernel not in ALL_NAMES or not manifest.workload
    ]
    spaces = [word for file in theirs for word in ("--space", f"PATH/TO/{file}")]
    yield CodeBlock(shlex.join(["python", "-m", "tuner", "reproduce", ".", *spaces]))


def _device(device: Device) -> str:
    if device.vendor == "cpu":
        return f"{device.name} ({device.arch}, {wording.counted(device.multiprocessors, 'thread')})"
    facts = (
        device.arch,
        wording.counted(device.multiprocessors, "multiprocessor"),
        f"{device.memory_bytes / 2**30:.0f} GiB on a {device.memory_bus_bits}-bit bus",
    )
    return f"{device.name} ({', '.join(facts)})"
