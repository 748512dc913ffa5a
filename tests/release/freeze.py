"""Adds to a release's folder what the checked-out source writes and offers.

python -m tests.release.freeze tests/release/VERSION
"""

import json
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.release import interface, product, uses

TUNINGS = (
    f"--quick --device cpu --kernel cpu --trials 3 --shape {uses.SHAPE},weight=3,group=chess"
    " --shape batch=1,heads=4,kv_heads=2,q_len=1,kv_len=96,head_dim=32,dtype=fp32,mask=bias,"
    "mask_shape=b11k,causal=true,align=bottom_right",
    # The user's kernel is slow, so that PyTorch wins and the entry has an `own`.
    "--quick --device cpu --space kernel/rows.toml --kernel by_rows --trials 3"
    " --shape batch=1,heads=2,q_len=48,head_dim=16,dtype=fp32,causal=true",
    uses.PROGRAM,
)
# Won by hopper, by mma with and without splitting the keys, and by PyTorch ahead of each of those.
H100_PROBLEMS = (
    '"batch": 1, "heads": 32, "q_len": 2048, "head_dim": 128, "kv_heads": 8, "dtype": "bf16"',
    '"batch": 1, "heads": 32, "q_len": 1, "head_dim": 128, "kv_heads": 8, "kv_len": 8192,',
    '"batch": 64, "heads": 24, "q_len": 64, "head_dim": 32, "dtype": "fp16", "mask": "bias"',
    '"batch": 16, "heads": 8, "q_len": 1024, "head_dim": 256, "dtype": "bf16", "causal": true',
    '"head_dim": 64, "kv_heads": 8, "kv_len": 16384, "dtype": "fp16"',
)
BUILT_IN_WORKLOADS = ("default", "lc0", "llm", "encoder", "fp32", "benchmark")


def freeze(release, scratch):
    if (release / "expected").exists():
        sys.exit(f"{release} is frozen already, and is never made again")
    with product.working_in(release):
        _tune()
        _tune_and_kill()
        _cut_h100()
    for derived in ("*.lock", "report.*", "trials.csv"):
        for path in list(release.rglob(derived)):
            path.unlink()
    use = uses.Uses(release, scratch)
    shutil.copy(use.application().folder / "recorded.csv", release / "workloads")
    for name, value in _expected(use).items():
        path = release / "expected" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(value if isinstance(value, str) else f"{_json(value)}\n", encoding="utf-8")


def _tune():
    for words in TUNINGS:
        product.output_of(sys.executable, "-m", "tuner", *words.split(), "--out", "tuned")


def _tune_and_kill():
    """In the second of two problems, when the first has its entry."""

    def is_ready():
        texts = (path.read_text() for path in Path().glob("interrupted/runs/*/trials.jsonl"))
        return any("q_len=64" in text and text.endswith("\n") for text in texts)

    words = [sys.executable, "-m", "tuner", "--quick", "--trials=2", "--out=interrupted"]
    words += [f"--{name}={value}" for name, value in uses.INTERRUPTED.items()]
    uses.signalled(words, is_ready, signal.SIGKILL)


def _cut_h100():
    text = (product.ROOT / "results/nvidia-h100-80gb-hbm3.json").read_text()
    entries = re.findall(r"(?ms)^  \{$.*?^  \}", text)
    kept = [entry for entry in entries if any(problem in entry for problem in H100_PROBLEMS)]
    assert len(kept) == len(H100_PROBLEMS)
    head, tail = text.partition(entries[0])[0], text.rpartition(entries[-1])[2]
    Path("h100.json").write_text(head + ",\n".join(kept) + tail)


def _expected(use):
    printing = [*uses.AS_THEY_CAME, *uses.AS_THIS_MACHINES]
    # Whether a kernel is as fast as was claimed depends on the machine.
    statuses = {n: use.command(n).status for n in (*printing, *uses.REFUSED) if n != "reproduce"}
    files = sorted((use.release / "workloads").iterdir())
    runs = ("cpu", "by_rows", "engine", "interrupted")
    returning = ("explain", "tune", "tune a program")
    return {
        "programs.json": list(product.programs()),
        "functions.json": interface.functions(),
        "commands.json": interface.commands(),
        "statuses.json": statuses,
        "ctrl-c.json": use.status_after_ctrl_c(),
        "json-fields.json": {n: interface.fields(use.command(n).document) for n in printing},
        "attributes.json": {name: interface.fields(use.returned(name)) for name in returning},
        "workloads.json": {path.name: product.workload_rows(path) for path in files},
        "built-in-workloads.json": {n: product.workload_rows(n) for n in BUILT_IN_WORKLOADS},
        "default-cpu-workload.json": product.workload_rows("default", on_cpu=True),
        "application.json": use.application().document,
        "arguments.json": use.argument_struct(),
        "select.txt": use.header_program(),
        "launch.txt": use.source_program(),
        **{f"report-{name}.md": use.report(name) for name in runs},
    }


def _json(value, indent=""):
    """With a line for each row, flag or field."""
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or "problem" in value or len(line) < 100:
        return line
    inner = f"{indent} "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _json(v, inner) for v in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(name)}: {_json(v, inner)}" for name, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        freeze(Path(sys.argv[1]).resolve(), Path(folder))
