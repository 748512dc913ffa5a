"""Lookup files made to order, and the commands that take them."""

import json

from click.testing import CliRunner

from tuner.cli.main import main
from tuner.core.config import Config
from tuner.core.workload import parse_shape
from tuner.families import NAMES, built_in
from tuner.store.lookup import Choice, Entry, Lookup, lookup_text

CHESS = "batch=64,heads=24,q_len=64,head_dim=32,dtype=fp16,mask=bias"
HOSTILE = '[red]x[/] "\\ */ ??/ \x1b[2J\n#error %s {0} \u00e9'


def choice(kernel="simt", time_us=100.0, config=(), **fields):
    current = {
        "kernel": kernel,
        "config": Config(dict(config)),
        "time_us": time_us,
        "interval_us": (0.995 * time_us, 1.005 * time_us),
        "error": 0.001,
        "tolerance": 0.002,
        "source_hash": built_in(kernel).source_hash if kernel in NAMES else "",
        "compiler": "nvrtc 13.0",
    }
    return Choice(**current | fields)


def entry(shape=CHESS, kernel="simt", time_us=100.0, *, own=None, run="a-run", **fields):
    problem = parse_shape(shape).problem if isinstance(shape, str) else shape
    how = {name: fields.pop(name) for name in ("timing", "noisy") if name in fields}
    chosen = vars(choice(kernel, time_us, **fields))
    return Entry(**chosen, **how, problem=problem, run=run, own=own)


def write(path, device, *entries):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(lookup_text(Lookup(device, entries)))
    return path


def tune(*words, status=0):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def tune_json(*words, status=0):
    return json.loads(tune(*words, "--json", status=status).stdout)
