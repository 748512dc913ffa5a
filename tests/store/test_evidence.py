"""Which entries speak for a problem that none is within reach of, and what they say."""

from dataclasses import replace
from pathlib import Path

import pytest

from tests.devices import H100, H200
from tests.runtime.answers import entry
from tests.store.test_tiers import shape
from tuner.core.paths import shipped
from tuner.core.workload import parse_shape
from tuner.store.entries import Baseline, Lookup
from tuner.store.evidence import EvidenceIndex
from tuner.store.lookup import read_lookup
from tuner.store.tiers import LookupFile, serving_files


def won(changes="", lead=1.5):
    return replace(entry(shape(changes), "mma"), baseline=Baseline("efficient", 10 * lead))


def lost(changes=""):
    return entry(shape(changes), "torch", backend="cudnn")


def file(*entries, device=H100, place=0):
    return LookupFile(Path(f"{place}.json"), Lookup(device, entries), place)


def about(changes, *files):
    index = EvidenceIndex(serving_files(files, H100), H100)
    return index.about(parse_shape(shape(changes)).problem)


@pytest.mark.parametrize(
    ("tuned", "called", "lends"),
    [
        ("", "dtype=bf16", True),
        ("window_left=64", "window_left=4000,window_right=0", True),
        ("softcap=30", "softcap=50", True),
        ("dropout=0.1", "dropout=0.2", True),
        ("mask=bias", "mask=bias,mask_shape=1hqk", True),
        ("q_len=1,kv_len=900", "q_len=4,kv_len=900,causal=true,align=bottom_right", True),
        ("", "head_dim=72", False),
        ("", "head_dim=128", False),
        ("", "v_head_dim=32", False),
    ],
)
def test_one_entry_of_a_like_size_speaks_for_its_class(tuned, called, lends):
    evidence = about(called, file(won(tuned)))
    assert (evidence.favours_ours, bool(evidence.lenders)) == (True, lends)


@pytest.mark.parametrize(
    ("tuned", "called"),
    [
        ("", "dtype=fp32"),
        ("", "head_dim=136"),
        ("", "head_dim=60"),
        ("", "causal=true"),
        ("", "mask=bool"),
        ("mask=bool", "mask=bias"),
        ("mask=bool,mask_shape=b11k", "mask=bool,mask_shape=b1qk"),
        ("causal=true,kv_len=600", "causal=true,kv_len=600,align=bottom_right"),
        ("", "window_left=64"),
        ("", "softcap=30"),
        ("", "dropout=0.1"),
        ("", "sinks=true"),
        ("", "operation=backward"),
        ("", "q_len=1,kv_len=512"),
    ],
)
def test_an_entry_says_nothing_of_another_class(tuned, called):
    assert about(called, file(won(tuned))) is None


@pytest.mark.parametrize(
    ("entries", "ours"),
    [
        ([won()], False),
        ([won(), won("q_len=1024")], True),
        ([won(), won("q_len=1024"), lost("q_len=256")], False),
        ([won(lead=1.02), won("q_len=1024", lead=1.04)], False),
        ([lost("q_len=128"), *(won(f"q_len={length}") for length in (300, 400, 500, 600))], True),
    ],
)
def test_beyond_a_factor_of_four_the_nearest_must_agree(entries, ours):
    evidence = about("q_len=16384", file(*entries))
    assert (evidence.favours_ours, evidence.lenders) == (ours, [])


def test_a_tile_of_queries_is_judged_by_fewer_and_more_but_not_the_reverse():
    around = file(won("q_len=4,kv_len=512"), won())
    assert about("q_len=26,kv_len=9000", around).favours_ours
    assert about("q_len=16384", file(won("q_len=26"), won("q_len=64"))) is None


def test_other_head_sizes_speak_only_where_the_calls_own_say_too_little():
    wider = lost("head_dim=128")
    assert about("dtype=bf16", file(won(), wider)).favours_ours
    assert not about("dtype=bf16", file(lost(), won("head_dim=128"))).favours_ours
    assert not about("q_len=16384", file(won(), wider)).favours_ours
    assert about("q_len=16384", file(won(), won("q_len=1024"), wider)).favours_ours


def test_a_problem_has_one_voice_and_this_card_comes_before_a_relative():
    evidence = about("q_len=16384", file(won()), file(lost(), place=1))
    assert [match.entry.kernel for match in evidence.witnesses] == ["mma"]
    relative = file(won(), device=H200)
    assert about("dtype=bf16", relative).favours_ours
    assert not about("dtype=bf16", relative, file(lost(), place=1)).favours_ours
    relative = file(won(), won("q_len=1024"), device=H200)
    assert about("q_len=16384", relative, file(won(), place=1)).favours_ours


def test_pytorchs_best_is_that_of_the_nearest_entry():
    entries = file(won(), lost("q_len=1024"))
    found = [about(f"q_len={n},dtype=bf16", entries).pytorchs_best.entry for n in (500, 1000)]
    assert [(e.kernel, e.config["backend"]) for e in found] == [
        ("torch", "efficient"),
        ("torch", "cudnn"),
    ]


@pytest.mark.parametrize("path", sorted(shipped("results").glob("*.json")), ids=lambda p: p.stem)
def test_the_other_shipped_entries_foretell_each_ones_winner(path):
    lookup, leads = read_lookup(path), []
    for hidden in lookup.entries:
        others = file(*(e for e in lookup.entries if e is not hidden), device=lookup.device)
        evidence = EvidenceIndex([others], lookup.device).about(hidden.problem)
        if evidence and evidence.favours_ours and hidden.baseline:
            leads.append(hidden.baseline.time_us / (hidden.own or hidden).time_us)
    assert len(leads) > len(lookup.entries) / 2
    assert sum(lead >= 0.97 for lead in leads) >= 0.97 * len(leads)
