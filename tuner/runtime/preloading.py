"""Loads ahead of time every kernel that a workload can reach."""

import itertools
import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.device import Device
from tuner.core.problem import RAGGED_SIZES, SIZES, Problem, Variant
from tuner.core.space import Space, facts
from tuner.core.workload import read_workload
from tuner.families.family import Family
from tuner.runtime import catalog, loading
from tuner.runtime.errors import require_path
from tuner.runtime.loading import Recipe
from tuner.runtime.ragged.sizes import largest_in_bucket
from tuner.store.evidence import may_lend

# Facts that differ between dense calls of one kind.
_VARYING = {*SIZES, "causal", "align", "mask_shape", "layout"}
# The tokens and the longest query of 64 sequences, for each `Phase` of store/ragged.py.
_PHASES = ((64, 1), (256, 4), (2048, 2048), (8192, 128))


def preload(workload: str | os.PathLike[str]) -> None:
    """Loads and checks each kernel that may serve the workload's kinds of problem, at any size.

    It does so for the current GPU, or for the CPU where there is none. Afterwards such calls
    compile nothing, and so can be captured in a CUDA graph.
    """
    on_gpu = torch.cuda.is_available()
    backend = open_backend(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
    catalog.refresh()
    recipes: list[Recipe] = []
    problems = [
        row.problem for row in read_workload(require_path("workload", workload), not on_gpu)
    ]
    problems += [replace(problem, operation="forward") for problem in problems]
    problems += [like for p in problems if p.ragged for like in _in_each_phase(p)]
    for problem in dict.fromkeys(problems):
        for variant in dict.fromkeys((problem.variant(), problem.variant(fp32_bias=True))):
            recipes += _tuned(problem, variant, backend.device)
            for name in catalog.family_names(problem.operation):
                recipes += _defaults(catalog.family(name), problem, variant, backend.device)
    loading.load(backend, recipes)


def _in_each_phase(problem: Problem) -> Iterator[Problem]:
    """Its bucket, and a batch for each thing that a server does, since each has its own entries."""
    yield (largest := largest_in_bucket(problem))
    for tokens, q_len in _PHASES:
        kv_tokens = problem.page_size or tokens
        yield replace(largest, batch=64, tokens=tokens, q_len=q_len, kv_tokens=kv_tokens)


def _tuned(problem: Problem, variant: Variant, device: Device) -> Iterator[Recipe]:
    names = catalog.family_names(problem.operation)
    entries = (entry for file in catalog.tiers(device).files for entry in file.lookup.entries)
    for entry in entries:
        ours = entry.own if entry.candidate.library else entry
        if ours and ours.kernel in names and may_lend(entry.problem, problem):
            family = catalog.family(ours.kernel)
            lent = replace(entry.problem, dtype=problem.dtype)
            config = family.resolve(ours.config, lent, device, variant)
            if isinstance(config, Config):
                yield Recipe(family, variant, config, lent)


def _defaults(family: Family, problem: Problem, variant: Variant, device: Device) -> list[Recipe]:
    """Each starting point that is the default at some size."""
    lengths = ((1, 1), (1, 32768), (64, 64), (32768, 32768))
    bare = replace(problem, q_lens="", kv_lens="")
    probes = [problem, *(replace(bare, q_len=q_len, kv_len=kv_len) for q_len, kv_len in lengths)]
    probes = [probe for probe in probes if not family.refusal(probe, device)]
    # Where no starting point fits, the default is searched for.
    configs = [config for probe in probes for config in family.starts(probe, variant, device)[:1]]
    for values, is_certain in _possible_starts(family.space, problem, device):
        settled = [family.settled([values], probe, variant, device) for probe in probes]
        configs += itertools.chain(*settled)
        if is_certain and all(settled):  # so those after it are never the default
            break
    pairs = itertools.product(dict.fromkeys(configs), probes)
    return [
        Recipe(family, variant, c, p) for c, p in pairs if not family.size_refusal(p, c, device)
    ]


def _possible_starts(
    space: Space, problem: Problem, device: Device
) -> Iterator[tuple[Config, bool]]:
    """Those that may apply at some size, each with whether it applies at every size."""
    known = facts(problem, device)
    varying = _VARYING.union(RAGGED_SIZES if problem.ragged else ())
    for start in space.starts:
        conditions = start.when.conditions() if start.when else []
        fixed = [holds for holds in conditions if varying.isdisjoint(holds.names)]
        if all(holds(known) for holds in fixed):
            yield start.values, fixed == conditions
