"""The index against a plain scan of every entry."""

import math
import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.devices import H100, H200
from tests.jobs.lookups import entry
from tuner.core.problem import Problem
from tuner.store import nearest
from tuner.store.lookup import Lookup
from tuner.store.tiers import LookupFile, Tiers, device_distance, extents, kind, serving_files

SIZES = {
    "spread out": lambda rng: round(2 ** rng.uniform(0, 7)),
    "clustered": lambda rng: rng.randint(100, 108),
    "full of ties": lambda rng: 2 ** rng.randint(0, 4),
}


def problem(rng, size):
    mask = rng.choice(["none", "bool"])
    return Problem(
        batch=size(rng),
        heads=(heads := rng.choice([1, 2, 4])),
        kv_heads=rng.choice([1, heads]),
        q_len=size(rng),
        kv_len=size(rng),
        head_dim=64,
        causal=rng.random() < 0.5,
        align=rng.choice(["top_left", "bottom_right"]),
        mask=mask,
        mask_shape=rng.choice(["bhqk", "b11k", "1hqk"]),
    )


def file(device, problems, place=0):
    model = entry()
    entries = tuple(replace(model, problem=p) for p in dict.fromkeys(problems))
    return LookupFile(Path(f"{place}.json"), Lookup(device, entries), place)


def are_apart(ours, theirs):
    if all(p.banded and p.q_len != p.kv_len for p in (ours, theirs)) and ours.align != theirs.align:
        return True
    names = ("batch", "heads", "q_len", "kv_len")
    dimensions = zip(ours.mask_shape, theirs.mask_shape, names, strict=True)
    return any(a != b and min(getattr(ours, n), getattr(theirs, n)) > 1 for a, b, n in dimensions)


def scan(files, device, called):
    ranked = []
    for held in serving_files(files, device):
        remoteness = device_distance(device, held.lookup.device)
        for tuned in (e.problem for e in held.lookup.entries if kind(e.problem) == kind(called)):
            pairs = zip(extents(called), extents(tuned), strict=True)
            ratios = [max(a, b) / min(a, b) for a, b in pairs]
            if max(ratios) <= 4 and not are_apart(called, tuned):
                inexact = math.prod(ratios) > 1 or tuned.batch != called.batch
                source = "related" if remoteness else "nearest" if inexact else "exact"
                ranked.append(
                    ((remoteness, math.prod(ratios), inexact), (source, tuned, held.path))
                )
    return [match for _, match in sorted(ranked, key=lambda pair: pair[0])]


@pytest.mark.parametrize("size", SIZES.values(), ids=SIZES)
def test_it_gives_the_same_entries_in_the_same_order(size, monkeypatch):
    monkeypatch.setattr(nearest, "_LEAF_POINTS", 8)
    rng = random.Random(0)
    files = [
        file(device, [problem(rng, size) for _ in range(500)], place)
        for place, device in enumerate([H200, H100, H100])
    ]
    tiers, total = Tiers(files, H100), 0
    for called in (problem(rng, size) for _ in range(60)):
        found = [(m.source, m.entry.problem, m.file.path) for m in tiers.matches(called)]
        assert found == scan(files, H100, called)
        total += len(found)
    assert total > 500


@pytest.mark.parametrize("spread", [1.1, 1000])
def test_a_look_up_scans_a_few_leaves_however_many_items_there_are(spread, monkeypatch):
    monkeypatch.setattr(nearest, "_LEAF_POINTS", 16)
    rng, scanned, scan_leaf = random.Random(0), [], nearest._Tree.scan
    monkeypatch.setattr(nearest._Tree, "scan", lambda *a: scanned.append(1) or scan_leaf(*a))

    def sizes():
        return tuple(spread ** rng.random() for _ in range(3))

    index = nearest.SizeIndex()
    index.extend(("one group", sizes(), item) for item in range(15_000))
    for _ in range(50):
        next(index.around(sizes(), lambda _: 1))
    assert 50 <= len(scanned) < 50 * 4


def test_entries_of_an_unwanted_kernel_are_not_offered():
    tiers = Tiers([file(H100, [called := entry().problem])], H100)
    counts = [len(list(tiers.matches(called, name.__eq__))) for name in ("simt", "mma")]
    assert counts == [1, 0]
