import random
import shutil
from dataclasses import replace

import pytest

from tests.devices import H100, H200
from tests.jobs.lookups import CHESS, tune, tune_json, write
from tests.report import runs
from tuner.core.config import Config
from tuner.core.timing import TimingMethod
from tuner.core.workload import parse_shape
from tuner.families import built_in
from tuner.jobs.tune.entries import entry_of
from tuner.search.effort import FULL, QUICK, briefly
from tuner.search.final import enter, measure_in_rounds
from tuner.store.lookup import Baseline
from tuner.store.records import Final, Manifest, SpaceRecord, Trial
from tuner.store.run import RunWriter

ROW, SIMT = parse_shape(CHESS), built_in("simt")
CONFIG = SIMT.complete({})


class Clock:
    """Stands for a card on which each kernel takes a known time."""

    def __init__(self, times_us):
        self.times_us, self.noise = times_us, random.Random(0)

    def sampler(self, candidate):
        return lambda seconds: self.times_us[candidate.kernel] * self.noise.gauss(1, 0.002)


def contribute(
    folder,
    ours_us=20.0,
    torch_us=30.0,
    winner=0,
    source_hash=None,
    role="best",
    searched="simt",
    change=lambda final: final,
    **trial,
):
    """Writes a run whose final has our kernel and PyTorch's, and returns its entry."""
    checked = {"problem": CHESS, "status": "ok", "error": 1e-3, "tolerance": 4e-3, "compared": 99}
    checked["time_us"] = 1.0  # the search's, which counts for nothing
    entered = [
        enter(Trial(**checked | {"kernel": "simt", "config": CONFIG} | trial), role),
        enter(Trial(**checked, kernel="torch", config=Config(backend="cudnn")), "rival"),
    ]
    measured = measure_in_rounds(Clock({"simt": ours_us, "torch": torch_us}), entered, QUICK)
    final = Final(
        problem=CHESS,
        contenders=measured.contenders,
        winner=winner,
        own=0,
        baseline=1,
        noise=measured.noise,
    )
    final = change(final)
    manifest = Manifest(
        **dict.fromkeys(("id", "started", "command", "request", "effort"), "r1"),
        seed=0,
        versions={"compiler": "nvrtc 1.0", "torch": "1.0"},
        device=H100,
        spaces=(SpaceRecord(searched, f"{searched}.toml", "", source_hash or SIMT.source_hash),),
        workload=(ROW,),
    )
    with RunWriter(folder / "runs" / "r1", manifest) as writer:
        writer.add_final(final)
    return entry_of(final, ROW.problem, manifest, {"simt": SIMT})


def faults(folder, entry, device=H100):
    write(folder / "a.json", device, entry)
    report = tune_json("show", "--check", folder, status=1)
    return " | ".join(fault["message"] for fault in report["files"][0]["faults"])


@pytest.mark.parametrize("final", [{}, {"torch_us": 15.0, "winner": 1}, {"torch_us": 19.99}])
def test_an_honest_file_passes_and_so_does_its_merged_copy(tmp_path, final):
    path = write(tmp_path / "a.json", H100, contribute(tmp_path, **final))
    assert "passed (entries: 1, faults: 0, warnings: 0)" in tune("show", "--check", path).stdout
    tune("merge", path, "--out", tmp_path / "results")
    assert tune_json("show", "--check", tmp_path / "results")["files"][0]["entries"] == 1


def test_an_entry_cannot_claim_another_method_or_a_quieter_machine_than_its_run(tmp_path):
    entry = contribute(tmp_path, change=lambda final: replace(final, noisy=True))
    assert "Warning" in tune("show", "--check", write(tmp_path / "a.json", H100, entry)).stdout
    assert "`noisy` is not" in faults(tmp_path, replace(entry, noisy=False))
    assert "its run was not" in faults(tmp_path, replace(entry, timing=TimingMethod.BEHIND_KERNEL))


def test_an_entry_cannot_claim_other_masks_than_its_final(tmp_path):
    entry = replace(contribute(tmp_path), structured_masks=True)
    assert "`structured_masks` is not" in faults(tmp_path, entry)


def test_at_the_power_limit_the_sustained_samples_bear_out_the_entry(tmp_path):
    def lost(final):
        return runs.at_sustained_power(final, 33.0, 31.0)

    entry = contribute(tmp_path, change=lost)
    assert (entry.kernel, entry.time_us, entry.own.time_us) == ("torch", 31.0, 33.0)
    assert "passed" in tune("show", "--check", write(tmp_path / "a.json", H100, entry)).stdout
    forged = contribute(tmp_path, change=lambda final: replace(lost(final), winner=3))
    assert "another contender of its final is faster" in faults(tmp_path, forged)


def test_a_row_that_covers_a_card_passes_on_its_long_samples_but_needs_short_ones_too(tmp_path):
    def covering(final, short=None):
        final = runs.at_sustained_power(final, 21.0, 31.0)
        *before, ours, theirs = final.contenders
        jitter = runs.JITTER[: briefly(FULL, covers_device=True).sustained_rounds]
        again = [runs.contender(c.trial, "sustained", jitter=jitter) for c in (ours, theirs)]
        before = [replace(c, samples=c.samples[:short]) for c in before]
        return replace(final, contenders=(*before, *again))

    entry = contribute(tmp_path, change=covering)
    assert "passed" in tune("show", "--check", write(tmp_path / "a.json", H100, entry)).stdout
    entry = contribute(tmp_path, change=lambda final: covering(final, short=2))
    assert "too few short samples" in faults(tmp_path, entry)


def test_the_default_is_the_users_folder(results):
    path = write(results / "a.json", H100, contribute(results))
    assert f"{path}: passed" in tune("show", "--check").stdout


def test_only_an_incumbent_may_be_of_a_family_that_was_not_searched(tmp_path):
    entry = contribute(tmp_path, role="incumbent", searched="mma")
    assert "passed" in tune("show", "--check", write(tmp_path / "a.json", H100, entry)).stdout
    assert "source_hash is not that of its run" in faults(
        tmp_path, contribute(tmp_path, searched="mma")
    )


def test_a_stale_entry_is_only_a_warning(tmp_path):
    entry = replace(contribute(tmp_path, source_hash="older"), source_hash="older")
    result = tune("show", "--check", write(tmp_path / "a.json", H100, entry))
    assert "Warning: b64 h24 q64 k64 d32 fp16 bias: stale" in result.stdout


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"time_us": 19.9}, "it claims 19.9 us, and its final's samples give"),
        ({"interval_us": (19.999, 20.001)}, "its interval is not"),
        ({"config": Config(CONFIG, tiles=64)}, "its final chose simt"),
        ({"error": 0.0}, "error and tolerance are not those of its final"),
        ({"source_hash": "other"}, "source_hash is not that of its run"),
        ({"baseline": Baseline("cudnn", 60.0)}, "baseline: it claims 60 us"),
        ({"baseline": Baseline("flash", 30.0)}, "flash is not the baseline"),
        ({"problem": replace(ROW.problem, batch=32)}, "has no final for this problem"),
        ({"run": "r2"}, "its evidence cannot be read"),
        ({"run": "../runs/r1"}, "is not the name of a run folder"),
        ({"kernel": "mine"}, "not a built-in family"),
    ],
)
def test_an_edited_entry_fails(tmp_path, edit, message):
    assert message in faults(tmp_path, replace(contribute(tmp_path), **edit))


def test_our_best_is_judged_too_where_pytorch_won(tmp_path):
    entry = contribute(tmp_path, torch_us=15.0, winner=1)
    edited = replace(entry, own=replace(entry.own, time_us=16.0))
    assert faults(tmp_path, edited).startswith("own: it claims 16 us")


@pytest.mark.parametrize(
    ("final", "message"),
    [
        ({"ours_us": 5.0}, "below the device's floor of 5.63 us"),
        ({"torch_us": 15.0}, "another contender of its final is faster"),
        ({"error": 5e-3}, "error 0.005 is above the tolerance 0.004"),
        ({"error": 0.5, "tolerance": 1.0}, "tolerance 1 is above"),
        ({"compared": 0}, "did not pass the check"),
        ({"config": Config(CONFIG, occupancy=16, nthreads=512, tile_q=64)}, "simt cannot run"),
    ],
)
def test_a_faithful_copy_of_an_unsound_final_fails(tmp_path, final, message):
    assert message in faults(tmp_path, contribute(tmp_path, **final))


def test_the_evidence_must_be_whole_and_from_this_card(tmp_path):
    entry = contribute(tmp_path)
    assert "made on another device" in faults(tmp_path, entry, H200)
    assert "made on another device" in faults(tmp_path, entry, replace(H100, shared_bytes=2**20))
    (tmp_path / "runs" / "r1" / "finals.jsonl").write_text("{}\n")
    assert "finals.jsonl line 1" in faults(tmp_path, entry)
    shutil.rmtree(tmp_path / "runs")
    assert "not a run folder" in faults(tmp_path, entry)


def test_a_damaged_file_fails_and_hides_no_other(tmp_path):
    write(tmp_path / "b.json", H100, contribute(tmp_path))
    (tmp_path / "a.json").write_text('{"format": 1}')
    text = tune("show", "--check", tmp_path, status=1).stdout
    assert "a.json is damaged" in text and "b.json: passed" in text
