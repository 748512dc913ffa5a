import itertools
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from tests.devices import GPUS, GTX_1650_TI, H100, H200, RX_7900_XTX, T4
from tests.jobs import exports
from tests.jobs.exports import BRIDGE, random_sizes
from tests.jobs.lookups import CHESS, HOSTILE, choice, entry, tune, tune_json, write
from tuner.backends import open_backend
from tuner.core.device import Device
from tuner.families import NAMES, built_in
from tuner.families.family import Refusal
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, Tiers

CPU = Device("cpu", "Some CPU", "avx2", "none", 8)
RENAMED = replace(H100, name=HOSTILE)
KINDS = (
    {"head_dim": 32, "mask": "bias"},
    {"head_dim": 64},
    {"head_dim": 64, "dtype": "fp32"},
    {"head_dim": 64, "v_head_dim": 32, "mask": "bool"},
    {"head_dim": 64, "window_left": 16, "window_right": 0},
    {"head_dim": 64, "window_left": 16},
    {"head_dim": 64, "softcap": 0.1},
)


def random_entry(chooser, problem, device):
    ours = "cpu" if device.vendor == "cpu" else "simt"
    time_us = chooser.randrange(1, 10**6)  # tells the entries apart
    return chooser.choice(
        [
            *[entry(problem, ours, time_us, config={"nbatch_fa": chooser.choice([32, 64])})] * 4,
            entry(problem, ours, time_us, config={"nbatch_fa": 7}),
            entry(problem, "hopper", time_us),
            entry(problem, HOSTILE, time_us, config={HOSTILE: HOSTILE, "on": True}),
            entry(problem, "torch", time_us, config={"backend": "flash"}),
            entry(problem, "torch", time_us, config={"backend": "cudnn"}, own=choice(ours, 5.0)),
        ]
    )


def python_choice(tiers, problem, own):
    for match in tiers.matches(problem):
        device = match.file.lookup.device
        for found in filter(None, (match.entry, match.entry.own)):
            config = found.config
            if found.kernel in NAMES:
                family = built_in(found.kernel)
                config = family.resolve(config, match.entry.problem, device, problem.variant())
                if isinstance(config, Refusal):
                    continue
            if not (own and found.kernel == "torch"):
                words = [
                    (name, v if isinstance(v, str) else str(int(v))) for name, v in config.items()
                ]
                head = [match.source, device.name, found.kernel, f"{found.time_us:f}"]
                return [*head, *(word for pair in words for word in pair)]
    return ["untuned"]


def test_the_header_picks_what_python_picks_on_thousands_of_shapes(tmp_path):
    chooser = random.Random(0)
    # The files share their problems, so that every rule for ties is needed.
    problems = list({random_sizes(chooser, chooser.choice(KINDS), 8): 0 for _ in range(150)})
    problems += [
        replace(p, batch=p.batch // 2, heads=2 * p.heads, kv_heads=2 * p.kv_heads)
        for p in problems
        if p.batch % 2 == 0
    ][:30]
    places = {"a": [H200, H100, RENAMED, T4], "b": [H100, RENAMED, RX_7900_XTX, CPU]}
    files = []
    for place, (folder, devices) in enumerate(places.items()):
        for number, device in enumerate(devices):
            entries = [random_entry(chooser, p, device) for p in chooser.sample(problems, 90)]
            path = write(tmp_path / folder / f"{number}.json", device, *entries)
            files.append(LookupFile(path, read_lookup(path), place))
    tune("export", tmp_path / "a", tmp_path / "b", "--out", tmp_path)
    assert (tmp_path / "attention_tuner.h").read_text().isascii()
    bridge = exports.host_library(tmp_path / "select.so", "-trigraphs", f"-I{tmp_path}", BRIDGE)

    relatives = [replace(H100, multiprocessors=114), replace(RX_7900_XTX, memory_bus_bits=320)]
    strangers = [GTX_1650_TI, GPUS[0], replace(CPU, multiprocessors=4)]
    sources = Counter()
    for device in (H100, RENAMED, H200, T4, CPU, *relatives, *strangers):
        tiers = Tiers(files, device)
        for _ in range(500):
            known = chooser.choice(problems)
            grown = {chooser.choice(["batch", "q_len", "kv_len"]): chooser.randint(1, 64)}
            problem = chooser.choice(
                [known, replace(known, **grown), random_sizes(chooser, chooser.choice(KINDS), 8)]
            )
            own = chooser.random() < 0.3
            answer = bridge.select(device, problem, own)
            assert answer == python_choice(tiers, problem, own), (device, problem, own)
            sources[answer[0]] += 1
    assert min(sources[name] for name in ("exact", "nearest", "related", "untuned")) > 300


def test_a_workload_keeps_just_the_entries_that_serve_it(tmp_path):
    chooser, files = random.Random(1), []
    problems = list({random_sizes(chooser, chooser.choice(KINDS[:2]), 6): 0 for _ in range(80)})
    for number, device in enumerate((H100, H200)):
        entries = [random_entry(chooser, p, device) for p in chooser.sample(problems, 60)]
        path = write(tmp_path / "a" / f"{number}.json", device, *entries)
        files.append(LookupFile(path, read_lookup(path)))
    wanted = [replace(p, batch=p.batch + chooser.randint(0, 2)) for p in problems[:8]]
    words = [word for problem in wanted for word in ("--shape", problem.as_shape())]
    done = tune_json("export", tmp_path / "a", *words, "--out", tmp_path)
    bridge = exports.host_library(tmp_path / "select.so", f"-I{tmp_path}", BRIDGE)
    for device, problem, own in itertools.product((H100, H200), wanted, (False, True)):
        expected = python_choice(Tiers(files, device), problem, own)
        assert bridge.select(device, problem, own) == expected
    assert 8 <= done["entries"] <= 20


def test_a_users_kernel_is_in_the_tables_as_stored_and_gets_no_source(tmp_path):
    mine = entry(CHESS.replace("64,", "8,", 1), "mine", config={"rows": 12345})
    lookup = write(tmp_path / "a.json", H100, entry(), mine)
    done = tune_json("export", lookup, "--format", "source", "--out", tmp_path / "out")
    assert (done["kernels"], done["omitted"][0]["reason"]) == (1, "mine cannot be exported")
    assert '{"rows", 12345.0, ""}' in (tmp_path / "out" / "attention_tuner.h").read_text()


def test_an_illegal_entry_is_left_out_and_named(tmp_path):
    illegal = entry(CHESS.replace("64,", "8,", 1), config={"nthreads": "1\n#error"})
    lookup = write(tmp_path / "a.json", H100, entry(source_hash="older"), illegal)
    result = tune("export", lookup, "--out", tmp_path / "a.h")
    assert "leaving out the simt entry for b8 " in result.stderr
    assert "stale entries: 1" in result.stderr
    assert "#error" not in (tmp_path / "a.h").read_text()
    assert "no entry can run" in tune("export", write(lookup, H100, illegal), status=2).stderr


def test_a_file_that_no_export_wrote_is_never_replaced(tmp_path):
    lookup = write(tmp_path / "a.json", H100, entry())
    before = lookup.read_bytes()
    assert "not written by an export" in tune("export", lookup, "--out", lookup, status=2).stderr
    assert lookup.read_bytes() == before


def test_the_default_is_what_serves_this_machine(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = write(results / "other.json", CPU, entry(kernel="cpu"))
    ours = write(results / "ours.json", open_backend("cpu").device, entry(kernel="cpu"))
    for _ in range(2):
        done = tune_json("export")
        assert str(ours) in done["lookups"] and str(other) not in done["lookups"]
    assert "{64, 24, 64, 32, " in (tmp_path / "attention_tuner.h").read_text()


@pytest.mark.parametrize("kind", ["header", "source"])
def test_a_missing_file_is_a_usage_error(kind, tmp_path):
    result = tune("export", tmp_path / "none.json", "--format", kind, status=2)
    assert "none.json does not exist" in result.stderr


def test_named_files_are_shipped_without_pytorch(tmp_path):
    lookup = str(write(tmp_path / "a.json", H100, entry()))
    commands = [
        ["export", lookup, "--format", "source"],
        ["merge", lookup, "--out", "b.json"],
        ["show", "--diff", lookup, "b.json"],
        ["show", "--check", lookup],
    ]
    script = f"""
import sys
from tuner.cli.main import main
statuses = [main(words, standalone_mode=False) or 0 for words in {commands}]
print(statuses, "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.endswith("[0, 0, 0, 1] False\n")


@pytest.mark.parametrize("form", ["header", "source"])
@pytest.mark.parametrize("field", ["sinks=true", "dropout=0.1", "operation=backward"])
def test_an_entry_with_a_feature_that_the_cpp_lacks_is_left_out(tmp_path, form, field):
    beyond = entry(f"{CHESS},{field}", time_us=123.0)
    path = write(tmp_path / "a.json", H100, entry(), beyond)
    done = tune_json("export", path, "--format", form, "--out", tmp_path / "out")
    (omitted,) = done["omitted"]
    assert (done["entries"], omitted["problem"]) == (1, beyond.problem.as_shape())
    assert f"and not {field.partition('=')[0]}" in omitted["reason"]
    assert "123.0" not in (tmp_path / "out" / "attention_tuner.h").read_text()
