import itertools
from pathlib import Path

import pytest

from tests.devices import H100
from tests.runtime.answers import entry
from tuner.core.paths import shipped
from tuner.core.problem import Problem
from tuner.core.workload import read_workload
from tuner.store.evidence import EvidenceIndex
from tuner.store.lookup import Lookup
from tuner.store.tiers import LookupFile, Tiers


@pytest.fixture(scope="module")
def source():
    """The tier that would serve a problem on a card that was tuned on coverage.csv."""
    rows = read_workload(shipped("results") / "coverage.csv")
    entries = tuple(entry(row.problem.as_shape()) for row in rows)
    tiers = Tiers([LookupFile(Path("h100.json"), Lookup(H100, entries))], H100)
    return lambda problem: next((match.source for match in tiers.matches(problem)), "untuned")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("head_dim", [32, 64, 80, 96, 128, 256])
def test_common_prompts_and_decoding_steps_are_within_reach(source, dtype, head_dim):
    for length, kv_heads in itertools.product((256, 700, 2048, 5000, 32768), (8, 32)):
        prompt = {"q_len": length, "kv_heads": kv_heads, "dtype": dtype, "head_dim": head_dim}
        step = prompt | {"q_len": 1, "kv_len": length, "causal": True, "align": "bottom_right"}
        for fields in (prompt, prompt | {"causal": True}, step):
            for batch in (1, 4):
                assert source(Problem(batch, 32, **fields)) in ("exact", "nearest"), fields


def test_the_fp32_grid_is_exact(source):
    grid = itertools.product((1, 2, 4, 8), (128, 256, 512, 1024, 2048), (False, True))
    for batch, length, causal in grid:
        assert source(Problem(batch, 8, length, 64, dtype="fp32", causal=causal)) == "exact"


def test_the_workload_models_has_enough_to_say_of_models_that_it_lacks():
    tuned = {row.problem: entry(row.problem.as_shape()) for row in read_workload("models")}
    tiers = Tiers([LookupFile(Path("h100.json"), Lookup(H100, tuple(tuned.values())))], H100)
    index = EvidenceIndex(tiers.files, H100)

    def is_covered(problem):
        evidence = index.about(problem)
        return any(tiers.matches(problem)) or (evidence is not None and evidence.suffices)

    others = read_workload(Path(__file__).with_name("other_models.csv"))
    assert not any(row.problem in tuned for row in others)
    missed = [row.group for row in others if not is_covered(row.problem)]
    assert len(missed) <= len(others) // 10, missed
