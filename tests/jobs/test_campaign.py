"""What a run reads and writes around its searches. No kernel runs here."""

import os
import pickle
import time
from dataclasses import replace

import pytest

from tests.devices import A100, GTX_1080, H100, H200, RX_6800, T4
from tuner.core.config import Config
from tuner.core.errors import TunerError, UsageError
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.core.timing import TimingMethod
from tuner.core.workload import Row, read_workload
from tuner.families import built_in, built_ins
from tuner.jobs.tune import publisher, tuning
from tuner.jobs.tune.budget import Overrun
from tuner.jobs.tune.campaign import Campaign
from tuner.jobs.tune.progress import Progress
from tuner.jobs.tune.request import Request
from tuner.jobs.tune.sizing import fitted
from tuner.jobs.tune.task import phases_s
from tuner.measuring.messages import Facts
from tuner.operations.cost import flops
from tuner.search.effort import START_UP_S
from tuner.store import lookup
from tuner.store.lookup import read_lookup, update_lookup
from tuner.store.records import Ceilings, Contender, Final

PROBLEM = Problem(batch=3, heads=7, q_len=1000, head_dim=64)
OURS, OTHER = (built_in("mma").complete({"nstages": n}) for n in (1, 2))
CUDNN = Config(backend="cudnn")


def campaign(rows=None, device=H100, family=None, compiler="nvrtc 13.0", **flags):
    facts = Facts("cuda:0", device, {"compiler": compiler, "torch": "2.10"}, (), ())
    families = {"mma": family or built_in("mma")}
    return Campaign(Request(**flags), rows or [Row(PROBLEM)], families, facts, Progress())


def final(config=OURS, time_us=10.0, cudnn_us=12.0):
    def contender(kernel, config, time_us, role):
        shared = {"problem": PROBLEM.as_shape(), "status": "ok", "error": 1e-3, "tolerance": 1e-2}
        times = {"time_us": time_us, "interval": (0.99 * time_us, 1.01 * time_us)}
        return Contender(kernel=kernel, config=config, roles=(role,), **shared, **times)

    pair = (contender("mma", config, time_us, "best"), contender("torch", CUDNN, cudnn_us, "rival"))
    winner = int(cudnn_us < time_us)
    return Final(problem=PROBLEM.as_shape(), contenders=pair, winner=winner, own=0, baseline=1)


def finish(result, **options):
    held = campaign(**options)
    with held.open():
        held.add_final(result)
    return held


def test_a_confirmed_entry_leaves_the_file_as_it_is():
    path = finish(final()).lookup
    before = path.read_bytes()
    finish(final(time_us=10.4, cudnn_us=11.9))
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("result", "options"),
    [(final(OTHER), {}), (final(time_us=5), {}), (final(), {"compiler": "nvrtc 13.1"})],
    ids=["another config", "another time", "stale"],
)
def test_an_entry_that_no_longer_holds_is_replaced(result, options):
    finish(final())
    later = finish(result, **options)
    assert [entry.run for entry in read_lookup(later.lookup).entries] == [later.manifest.id]


def as_released(path):
    """Its entries were timed back to back, by another run."""
    lookup = read_lookup(path)
    released = {"timing": TimingMethod.BACK_TO_BACK, "run": "20200101-000000-abcdef"}
    update_lookup(path, H100, [replace(entry, **released) for entry in lookup.entries])


def test_an_entry_timed_back_to_back_is_not_confirmed_but_replaced():
    as_released(path := finish(final()).lookup)
    finish(final())
    assert [entry.timing for entry in read_lookup(path).entries] == [TimingMethod.BEHIND_KERNEL]


def test_a_shorter_time_by_the_other_method_does_not_outrank_a_run():
    ours = campaign()
    as_released(finish(final(OTHER, time_us=5), workload="lc0").lookup)
    assert stored(finish_rows(ours, [Row(PROBLEM)])) == [OURS]


def test_a_run_timed_back_to_back_is_not_resumed_by_the_other_method():
    held = campaign()
    held.manifest = replace(held.manifest, timing=TimingMethod.BACK_TO_BACK)
    with held.open(), pytest.raises(UsageError, match=r"timing method \(it was back to back"):
        campaign(resume=True)


def test_a_noisy_entry_is_marked_until_a_quiet_run_confirms_it():
    def stored_after(result):
        (entry,) = read_lookup(finish(result).lookup).entries
        return entry.noisy, entry.time_us

    assert stored_after(replace(final(time_us=11), noisy=True)) == (True, 11)
    assert stored_after(final()) == (False, 10)
    assert stored_after(replace(final(time_us=30, cudnn_us=90), noisy=True)) == (False, 10)


def test_when_pytorch_wins_both_it_and_our_best_enter_the_next_final():
    (entry,) = read_lookup(finish(final(cudnn_us=8)).lookup).entries
    assert (entry.kernel, entry.config, entry.own.config) == ("torch", CUDNN, OURS)
    task = pickle.loads(pickle.dumps(campaign().task(PROBLEM)))
    assert [candidate.config for candidate in task.incumbents] == [CUDNN, OURS]


def test_an_entry_that_cannot_defend_itself_is_named_before_the_run():
    path = finish(final()).lookup
    path.write_text(path.read_text().replace('"mma",\n    "config"', '"mine",\n    "config"'))
    with pytest.warns(RuntimeWarning, match="will be replaced: its kernel 'mine'"):
        campaign()


def test_pytorch_gets_no_entry_unopposed_unless_the_old_one_has_failed():
    unopposed = replace(final(cudnn_us=8), own=None)
    assert not finish(unopposed).lookup.exists()
    finish(final())
    assert [entry.kernel for entry in read_lookup(finish(unopposed).lookup).entries] == ["torch"]


@pytest.mark.parametrize(
    ("kernels", "length", "competes"),
    [(("simt",), 1500, True), (("simt",), 5000, False), ((), 1500, False)],
)
def test_the_nearest_entry_competes_where_its_family_is_not_searched(kernels, length, competes):
    finish(final())
    longer = replace(PROBLEM, q_len=length, kv_len=length)
    facts = Facts("cuda:0", H100, {}, (), ())
    held = Campaign(Request(kernels=kernels), [Row(longer)], built_ins(), facts, Progress())
    assert [candidate.config for candidate in held.task(longer).incumbents] == [OURS] * competes


def test_a_similar_problem_starts_from_our_winner():
    finish(final(cudnn_us=8))
    longer = replace(PROBLEM, q_len=1001, kv_len=1001)
    assert campaign([Row(longer)]).task(longer).hints[0].config == OURS


def test_a_related_gpu_s_shipped_winner_is_tried_first_but_holds_no_tie():
    entries = read_lookup(shipped("results") / "nvidia-h200.json").entries
    entry = next(entry for entry in entries if entry.kernel == "mma")
    rows, relative = (
        [Row(entry.problem)],
        replace(H200, name="NVIDIA H200 NVL", multiprocessors=130),
    )
    task = campaign(rows, relative).task(entry.problem)
    assert (task.hints[0].config, task.incumbents) == (entry.config, ())
    assert campaign(rows, A100).task(entry.problem).hints == ()


def test_a_winner_of_this_run_is_a_hint_and_a_relative_s_of_another_family_is_none():
    larger = replace(PROBLEM, batch=4)
    hints = finish(final(OTHER), rows=[Row(PROBLEM), Row(larger)]).task(larger).hints
    assert hints[0].config == OTHER
    assert {hint.kernel for hint in hints} == {"mma"}


def test_a_slow_start_up_shortens_only_a_budget_that_the_user_set():
    now, default = time.monotonic(), campaign()
    assert default.deadline(now - 100) >= now + default.budget_s() - START_UP_S
    assert campaign(budget_s=150).deadline(now - 100) == pytest.approx(now + 50)


@pytest.mark.parametrize("quick", [False, True])
def test_late_builds_never_overdraw_a_budget_that_the_user_set(quick):
    phases = phases_s(campaign(quick=quick, budget_s=30).task(PROBLEM), 10)
    assert min(phases) > 0 and sum(phases) == pytest.approx(10)


@pytest.mark.parametrize("content", ['{"format": 1, "dev', '{"format": 99}'])
def test_a_damaged_or_newer_lookup_file_stops_the_run_before_it_starts(content, results):
    results.mkdir()
    (path := campaign().lookup).write_text(content)
    with pytest.raises(UsageError, match=path.name):
        campaign()
    assert (path.read_text(), list(results.iterdir())) == (content, [path])


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TunerError, match=r"cannot write .*file/out"):
        campaign(out=tmp_path / "file" / "out").open()


def test_resume_writes_the_entry_that_a_kill_kept_from_its_final():
    first = finish(final())
    first.lookup.unlink()
    resumed = campaign(resume=True)
    with resumed.open():
        assert (resumed.folder, resumed.waiting) == (first.folder, [])
    assert read_lookup(first.lookup).entries[0].config == OURS


def lengths(count):
    return [Row(replace(PROBLEM, q_len=n, kv_len=n)) for n in range(1, count + 1)]


def finish_rows(held, rows, config=OURS):
    with held.open():
        for row in rows:
            held.task(row.problem)
            held.add_final(replace(final(config), problem=row.problem.as_shape()))
    return held


def stored(held):
    return [entry.config for entry in read_lookup(held.lookup).entries]


@pytest.mark.parametrize("cut", [1, 2, 3])
@pytest.mark.parametrize("is_older_there", [False, True])
def test_resume_stores_every_finished_winner(cut, is_older_there):
    rows = lengths(3)
    older = finish_rows(campaign(rows, workload="lc0"), rows, OTHER).lookup
    before = older.read_bytes()
    finish_rows(campaign(rows), rows[:cut])
    older.write_bytes(before) if is_older_there else older.unlink()
    assert stored(finish_rows(campaign(rows, resume=True), rows[cut:])) == [OURS] * 3


@pytest.mark.parametrize("cut", [0, 1, 2])
@pytest.mark.parametrize("has_its_folder", [True, False])
def test_resume_keeps_and_reports_a_newer_entry(cut, has_its_folder):
    rows = lengths(2)
    finish_rows(campaign(rows), rows[:cut])
    later = finish_rows(campaign(rows, workload="lc0"), rows, OTHER)
    if not has_its_folder:
        text = later.lookup.read_text()
        later.lookup.write_text(text.replace(later.manifest.id, "29990101-000000-abcdef"))
    before = later.lookup.read_bytes()
    resumed = finish_rows(campaign(rows, resume=True), rows[cut:])
    assert later.lookup.read_bytes() == before
    assert [tuning._winner(resumed, row.problem).config for row in rows] == [dict(OTHER)] * 2


@pytest.mark.parametrize(("time_us", "kept"), [(5.0, OTHER), (11.0, OURS)])
def test_of_two_runs_at_once_the_faster_entry_stays(time_us, kept):
    slow = campaign()
    finish(final(OTHER, time_us), workload="lc0")
    assert stored(finish_rows(slow, [Row(PROBLEM)])) == [kept]
    assert tuning._winner(slow, PROBLEM).config == dict(kept)


def test_resume_keeps_a_faster_entry_that_was_merged_in_since():
    first = finish(final())
    (entry,) = read_lookup(first.lookup).entries
    merged = replace(entry, config=OTHER, time_us=5.0, run="20200101-000000-abcdef")
    update_lookup(first.lookup, H100, [merged])
    assert stored(finish_rows(campaign(resume=True), [])) == [OTHER]


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("manifest.json", lambda path: path.write_text("{")),
        ("manifest.json", lambda path: path.write_text('{"format": 2}')),
        ("manifest.json", lambda path: path.unlink()),
        ("finals.jsonl", lambda path: path.write_text("{\n")),
        ("finals.jsonl", lambda path: path.write_text(path.read_text().replace("mma", "other"))),
    ],
)
def test_resume_names_a_damaged_run_and_does_not_take_an_older_one(name, spoil):
    finish(final())
    spoil((folder := finish(final()).folder) / name)
    with pytest.raises(UsageError, match=folder.name):
        campaign(resume=True)


def test_a_damaged_run_of_another_command_is_named_and_is_no_obstacle():
    ours, other = finish(final()), finish(final(), workload="lc0")
    os.truncate(other.folder / "manifest.json", 400)
    with pytest.warns(RuntimeWarning, match=other.folder.name):
        assert campaign(resume=True).folder == ours.folder


def test_the_entries_that_are_parsed_grow_with_the_rows_and_none_is_left_out(monkeypatch):
    parsed, parse = [], lookup.parse_document
    monkeypatch.setattr(
        lookup, "parse_document", lambda p: parsed.append(len(p["entries"])) or parse(p)
    )
    monkeypatch.setattr(publisher, "_MOST_TIME", 1e-9)  # so that the clock decides nothing
    monkeypatch.setattr(publisher, "_LEAST_PART", 1 / 4)
    held = campaign(rows := lengths(120))
    parsed.clear()  # of the shipped files
    with pytest.raises(KeyboardInterrupt), held.open():
        for row in rows:
            held.add_final(replace(final(), problem=row.problem.as_shape()))
        raise KeyboardInterrupt
    assert sum(parsed) < 7 * len(rows)
    assert len(stored(held)) == len(rows)


def test_a_lookup_file_is_not_grown_past_what_can_be_read(monkeypatch):
    rows = lengths(2)
    before = (path := finish_rows(campaign(rows), rows[:1]).lookup).read_bytes()
    monkeypatch.setattr(lookup, "FILE_BYTES", replace(lookup.FILE_BYTES, most=len(before)))
    with pytest.raises(TunerError, match="over the limit"):
        finish_rows(campaign(rows), rows[1:])
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("rows", "late_s", "told"), [(1000, 0, True), (20, 0, False), (20, 5, True), (2, 5, False)]
)
def test_an_overrun_is_told_once_before_it_happens(rows, late_s, told):
    texts = []
    overrun = Overrun(20, time.monotonic() + 20, texts.append)
    for _ in range(5):
        overrun.review(rows)
        overrun.problem_ended(late_s, allotted_s=1)
    assert ["20 s will be overrun" in text for text in texts] == [True] * told


def test_resume_with_nothing_to_resume_starts_a_run():
    other = finish(final(), workload="lc0")
    assert campaign(resume=True).folder != other.folder


def edited(**attributes):
    family = type(built_in("mma"))()
    vars(family).update(attributes)
    return family


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"device": A100}, "the device"),
        ({"rows": [Row(replace(PROBLEM, batch=4))]}, "the workload"),
        ({"family": edited(source_hash="0")}, "the source of mma"),
        ({"family": edited(space=replace(built_in("mma").space, text=""))}, "space mma.toml"),
        ({"compiler": "nvrtc 13.1"}, "the compiler"),
        ({"quick": True}, r"the effort \(it was --full\)"),
        ({"seed": 1}, "the seed"),
    ],
)
def test_resume_says_what_has_changed(change, message):
    finish(final())
    with pytest.raises(UsageError, match=message):
        campaign(resume=True, **change)


def test_trials_go_by_weight_times_time_unless_the_flag_sets_them():
    rows = [
        Row(PROBLEM),
        Row(replace(PROBLEM, heads=14), weight=50),
        Row(replace(PROBLEM, batch=60)),
    ]
    plain, frequent, large = (campaign(rows).trials(row.problem) for row in rows)
    assert plain < large < frequent
    assert {campaign(rows, trials=9).trials(row.problem) for row in rows} == {9}
    assert (campaign(rows, budget_s=30).budget_s(), campaign(trials=9).budget_s()) == pytest.approx(
        (30, float("inf"))
    )


@pytest.mark.parametrize(
    ("device", "dtypes"),
    [(H100, {"fp16", "bf16"}), (T4, {"fp16"}), (RX_6800, {"fp16"}), (GTX_1080, {"fp32"})],
)
def test_the_default_workload_takes_dtypes_that_the_card_has(device, dtypes):
    rows = fitted(read_workload("default"), device, lambda _: Ceilings(3e12, 7e14))
    assert {row.problem.dtype for row in rows} == dtypes
    assert [flops(row.problem) for row in rows] == [
        flops(r.problem) for r in read_workload("default")
    ]


def test_the_default_workload_shrinks_on_a_slow_card():
    rows = fitted(read_workload("default"), T4, lambda _: Ceilings(3e10, 2e11))
    assert len(rows) == 5
    assert 2e9 < max(flops(row.problem) for row in rows) < 5e9
