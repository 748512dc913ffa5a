"""What every family owes to ragged batches, ALiBi, wide heads and FP8, in either pass.

A family joins each test by listing the features that the test's variant has.
"""

import functools
import math
from concurrent.futures import wait
from dataclasses import dataclass, replace

import pytest
import torch

from tuner.backends import open_backend
from tuner.core.problem import Variant, ragged_sizes
from tuner.families import ALL_NAMES, built_in
from tuner.jit.build import Builder, build
from tuner.jit.cases import Case, awkward_cases, peaked
from tuner.jit.check import check
from tuner.jit.kernel import Kernel
from tuner.jit.ragged_cases import fill_unused_with_nan
from tuner.operations.inputs import random_inputs, torch_dtype

DENSE = Variant("bf16", 128, 128, "none", False)
PACKED = replace(DENSE, ragged=True)
PAGED = replace(PACKED, paged=True)
NARROW = {"dtype": "fp16", "head_dim": 64, "v_head_dim": 64}
VARIANTS = {
    "packed": PACKED,
    "paged": PAGED,
    "packed_with_all": replace(PACKED, **NARROW, softcap=True),
    "paged_with_all": replace(PAGED, **NARROW, softcap=True),
    "paged_e4m3": replace(PAGED, kv_dtype="e4m3"),
    "packed_e4m3_query": replace(PACKED, kv_dtype="e4m3", fp8_query=True),
    "dense_e5m2": replace(DENSE, **NARROW, kv_dtype="e5m2"),
    "dense_alibi": replace(DENSE, **NARROW, alibi=True),
    "latent": replace(PAGED, head_dim=576, v_head_dim=512, latent=True),
    "packed_512": replace(PACKED, head_dim=512, v_head_dim=512),
}
# These variants also have whichever of these features the family lists.
EXTRAS = {"packed_with_all": ("sinks", "alibi", "dropout"), "paged_with_all": ("sinks", "alibi")}
MIXED = ("1 0 37 1 150 4 2", "310 20 37 0 290 131 1")
LARGEST = 2**31 - 1


@dataclass(frozen=True)
class Subject:
    """One family's default configs for one variant. Each config must serve every size."""

    family_name: str
    variant_name: str

    def __str__(self):
        return f"{self.family_name}-{self.variant_name}"

    @property
    def family(self):
        return built_in(self.family_name)

    @property
    def on_gpu(self):
        return not self.family_name.startswith("cpu")

    @functools.cached_property
    def backend(self):
        return open_backend("cuda" if self.on_gpu else "cpu")

    @property
    def variant(self):
        extras = {name: name in self.family.features for name in EXTRAS.get(self.variant_name, ())}
        return replace(VARIANTS[self.variant_name], operation=self.family.operation.name, **extras)

    def is_claimed(self):
        variant = self.variant
        if variant.operation != "forward" and (variant.paged or variant.fp8):
            return False
        is_too_wide = variant.operation != "forward" and variant.head_dim > 256
        return not is_too_wide and self.typical(1).features <= self.family.features

    def typical(self, q_len):
        sizes = {"batch": 8, "q_len": q_len, "kv_len": 2048}
        if self.variant.ragged:
            sizes = ragged_sizes(f"{q_len}*8", "2048*8", 64 * self.variant.paged)
        return self.variant.problem(heads=16, kv_heads=2, **sizes)

    def sources(self):
        """By config: the default for prompts, and that for decoding."""
        family, variant, device = self.family, self.variant, self.backend.device
        served = [p for p in map(self.typical, (2048, 1)) if not family.refusal(p, device)]
        configs = [config for p in served for config in family.starts(p, variant, device)[:1]]
        return {config: family.source(variant, config, device) for config in configs}

    @functools.cached_property
    def kernels(self):
        self.require_served(self.typical(1))
        sources = self.sources()
        assert sources, "it does not refuse the problem, yet has no config for it"
        parts = (self.backend, self.family, self.variant)
        return [Probe(*parts, config, build(source)) for config, source in sources.items()]

    def require_served(self, problem):
        if refusal := self.family.refusal(problem, self.backend.device):
            pytest.skip(f"{self.family_name}: {refusal}")

    def problem(self, q_lens, kv_lens, page_size=16, heads=(4, 2), spare=0, **changes):
        """`spare` rows and pages belong to no sequence."""
        page_size *= self.variant.paged
        sizes = ragged_sizes(q_lens, kv_lens, page_size)
        sizes["tokens"] += spare
        sizes["kv_tokens"] += spare * (page_size or 1)
        problem = self.variant.problem(heads=heads[0], kv_heads=heads[1], **sizes | changes)
        self.require_served(problem)
        return problem

    def inputs(self, *lengths, seed=0, optional=False, **options):
        problem, device = self.problem(*lengths, **options), self.backend.torch_device
        return peaked(random_inputs(problem, device, seed, optional=optional))

    def check(self, inputs, planned_for=None):
        """Against float64, with NaN wherever no sequence lies."""
        fill_unused_with_nan(inputs)
        first, *_, last = inputs.further["query_offsets"].tolist()
        for rows in (inputs.query, inputs.further.get("output_gradient", inputs.query)):
            rows[:, :, :first] = rows[:, :, last:] = math.nan
        case = Case("these inputs", inputs)
        for kernel in self.kernels:
            assert_passes(kernel.planned_for(planned_for), [case])


class Probe(Kernel):
    """Its workspace lies between guard bands, and holds what the last owner might have left."""

    problem = workspace = None
    stale_byte = 0xFF

    def planned_for(self, problem):
        probe = Probe(self.backend, self.family, self.variant, self.config, self.binary)
        probe.problem = problem
        return probe

    def plan(self, problem):
        return super().plan(self.problem or problem)

    def bind(self, inputs):
        binding = super().bind(inputs)
        if size := self.plan(inputs.problem).workspace_bytes:
            self.workspace = Guarded(inputs.query.new_zeros(size, dtype=torch.uint8), 0x55)
            binding._new_workspace = lambda: self.workspace.inside.fill_(self.stale_byte)
        return binding


class Guarded:
    """A copy of a tensor that has no gaps, with a band of one value on each side."""

    def __init__(self, tensor, value):
        size, self._band = tensor.numel(), 65536
        self._whole = tensor.new_full((size + 2 * self._band,), value)
        self.inside = self._whole.as_strided(tensor.shape, tensor.stride(), self._band)
        self.inside.copy_(tensor)
        self._before = self._bands()

    def _bands(self):
        ends = (self._whole[: self._band], self._whole[-self._band :])
        return torch.cat([end.view(torch.uint8) for end in ends])

    def is_intact(self):
        return torch.equal(self._bands(), self._before)


def assert_passes(kernel, cases):
    fault = check(kernel, cases).fault
    assert fault is None, f"{fault}; {kernel.config}"
    assert kernel.workspace is None or kernel.workspace.is_intact(), kernel.config


SUBJECTS = [s for f in ALL_NAMES for v in VARIANTS if (s := Subject(f, v)).is_claimed()]


def each(*variant_names, only_gpus=False):
    params = [
        pytest.param(subject, id=str(subject), marks=[pytest.mark.gpu] * subject.on_gpu)
        for subject in SUBJECTS
        if subject.variant_name in variant_names and (subject.on_gpu or not only_gpus)
    ]
    return pytest.mark.parametrize("subject", params)


@pytest.fixture(scope="module", autouse=True)
def build_on_all_cores(request):
    ours = [item for item in request.session.items if item.module is request.module]
    subjects = {item.callspec.params["subject"] for item in ours}
    with Builder() as builder:
        wait([builder.submit(source) for s in subjects for source in s.sources().values()])


def with_further(inputs, **tensors):
    return inputs.changed(further={**inputs.further, **tensors})


@pytest.mark.slow
@each(*VARIANTS)
def test_the_defaults_pass_the_whole_check(subject):
    for kernel in subject.kernels:
        assert_passes(kernel, awkward_cases(subject.variant, subject.backend.torch_device))


@pytest.mark.parametrize("page_size", [1, 3, 16, 256])
@each("paged", "paged_e4m3", "latent")
def test_any_page_size(subject, page_size):
    subject.check(subject.inputs(*MIXED, page_size=page_size, spare=2, causal=True, optional=True))


def beside(key, value):
    return torch.cat([key, value], -1).chunk(2, -1)


def beside_with_heads_inside(key, value):
    return [half.transpose(1, 2) for half in beside(key.transpose(1, 2), value.transpose(1, 2))]


def in_halves_of_a_page(key, value):
    return torch.stack([key.transpose(1, 2), value.transpose(1, 2)], 1).transpose(2, 3).unbind(1)


def with_unlike_strides(key, value):
    return key.contiguous(), value


@pytest.mark.parametrize(
    "layout", [beside, beside_with_heads_inside, in_halves_of_a_page, with_unlike_strides]
)
@each("packed", "paged", "paged_e4m3")
def test_a_cache_in_a_server_s_layout(subject, layout):
    inputs = subject.inputs(*MIXED, causal=True)
    key, value = layout(inputs.key, inputs.value)
    inputs = replace(inputs, key=key, value=value)
    assert subject.kernels[0].conform(inputs) is inputs
    subject.check(inputs)


@each("paged")
def test_sequences_share_pages_through_a_strided_table_whose_unused_entries_are_garbage(subject):
    inputs = subject.inputs("1 3 20 1", "64 200 90 33", spare=2)
    table = inputs.further["page_table"]
    table[:, :2] = table[0, :2].clone()
    garbage = torch.tensor([-1, -LARGEST, 10**6, inputs.problem.pages]).to(table)
    table = table.where(table != LARGEST, garbage[:, None])
    subject.check(with_further(inputs, page_table=table.T.contiguous().T))


BATCHES = {
    "one sequence": ("130", "130", {"causal": True}),
    "empty at both ends": ("0 0 5 0 70 0", "0 9 5 0 3 0", {"causal": True}),
    "over a thousand sequences": ("1*700 0*380 2*20", "3*700 1*380 5*20", {"heads": (1, 1)}),
    "a long cache among short ones": ("1 1 3 1", "9000 2 1300 17", {"causal": True}),
    "a window far along": ("1 70", "3000 1500", {"causal": True, "window_left": 129}),
    "a window of one key": ("1 70 9", "40 100 4", {"window_left": 0, "window_right": 0}),
    "groups of seven": ("1 19 40", "200 19 77", {"heads": (14, 2), "causal": True}),
    "a group larger than a tile": ("1 3", "150 70", {"heads": (136, 1), "causal": True}),
}


@pytest.mark.parametrize("batch", BATCHES)
@each("packed", "paged")
def test_an_awkward_batch(subject, batch):
    *lengths, options = BATCHES[batch]
    subject.check(subject.inputs(*lengths, **options))


@each("packed", "packed_with_all", "paged")
def test_rows_before_the_first_offset_and_far_past_the_last_are_cleared(subject):
    inputs = subject.inputs("3 40", "70 40", spare=300, causal=True)
    names = [name for name in ("query_offsets", "key_offsets") if name in inputs.further]
    subject.check(with_further(inputs, **{name: inputs.further[name] + 7 for name in names}))


@each("packed", "paged")
def test_a_batch_without_a_single_row(subject):
    inputs = subject.inputs(*MIXED)
    inputs.further["query_offsets"].zero_()
    for kernel in subject.kernels:
        for operand, result in launched(kernel, inputs, math.nan).items():
            assert (result.inside == (-math.inf if operand.name == "lse" else 0)).all()


@pytest.mark.parametrize("told", [(1, 1), (1, 10**6), (10**6, 1), (10**6, 10**6)], ids=str)
@each("packed", "paged")
def test_no_result_depends_on_the_longest_lengths_that_the_caller_gives(subject, told):
    inputs = subject.inputs("1 270 2", "1100 300 65", causal=True)
    problem = replace(inputs.problem, q_len=told[0], kv_len=told[1], q_lens="", kv_lens="")
    subject.check(replace(inputs, problem=problem))


@pytest.mark.parametrize("planned", [("1*300", "900*300"), ("200*9", "2000*9")], ids=str)
@each("packed", "paged")
def test_a_plan_serves_a_smaller_batch(subject, planned):
    larger = subject.problem(*planned, causal=True)
    for lengths in (MIXED, ("1 1", "800 30")):
        subject.check(subject.inputs(*lengths, causal=True), planned_for=larger)


@each("packed", "paged")
def test_a_plan_depends_only_on_the_shapes(subject):
    shapes = {"q_len": 400, "kv_len": 4096, "tokens": 403, "kv_tokens": 16384}
    even = subject.problem("100*4", "4096*4", **shapes)
    uneven = subject.problem("1*3 400", "7*3 400", **shapes)
    for kernel in subject.kernels:
        assert kernel.plan(even) == kernel.plan(uneven)


def launched(kernel, inputs, filling):
    """Every result between its guard bands. What the kernel does not write holds `filling`."""
    binding, results = kernel.bind(inputs), {}
    for operand, view in binding.written.items():
        like = {"dtype": torch_dtype(kernel.written[operand]), "device": inputs.query.device}
        empty = torch.empty_strided(view.sizes, view.strides, **like)
        results[operand] = Guarded(empty.fill_(filling), 77.0)
    binding.launch(*inputs.tensors, *(result.inside for result in results.values()))
    return results


DAMAGE = {
    "a little too high": lambda values: values + 9,
    "a little too low": lambda values: values - 9,
    "far too high": lambda values: values * 1000,
    "backwards": lambda values: values.flip(-1),
    "both extremes in turn": lambda values: (
        (torch.arange(values.shape[-1]) % 2 * 2 - 1).to(values).expand_as(values) * LARGEST
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
@each("packed", "paged")
def test_indices_out_of_range_touch_nothing_outside_the_tensors(subject, damage):
    """A read outside finds NaN, which would reach a result."""
    inputs = subject.inputs(*MIXED, optional=True)
    if "lse" in inputs.further:  # A row may now meet any keys, whose weights must stay finite.
        inputs.further["lse"].fill_(30)
    named = {
        name: Guarded(tensor, math.nan).inside
        for name, tensor in inputs.named.items()
        if tensor is not None and tensor.is_floating_point()
    }
    indices = ("query_offsets", "key_offsets", "key_counts", "page_table")
    for name in filter(inputs.further.__contains__, indices):
        damaged = inputs.named | named | {name: DAMAGE[damage](inputs.further[name]).contiguous()}
        for kernel in subject.kernels:
            # Where sequences overlap, a row may be left out, or joined from unwritten parts.
            probe = kernel.planned_for(None)
            probe.stale_byte = 0
            results = launched(probe, inputs.with_tensors(*damaged.values()), 0)
            for operand, result in results.items():
                assert result.is_intact(), (name, operand.name, kernel.config)
                assert not result.inside.isnan().any(), (name, operand.name, kernel.config)
            assert probe.workspace is None or probe.workspace.is_intact(), (name, kernel.config)


@each("packed", "paged", only_gpus=True)
def test_long_sequences_that_all_claim_one_row_stay_inside_the_workspace(subject):
    inputs = subject.inputs("1 0*15", "2048*16")
    inputs.further["query_offsets"][::2] = 0
    for kernel in subject.kernels:
        probe = kernel.planned_for(None)
        for operand, result in launched(probe, inputs, 0).items():
            assert result.is_intact(), (operand.name, kernel.config)
        assert probe.workspace is None or probe.workspace.is_intact(), kernel.config


@each("packed", "paged", "paged_e4m3", "latent", only_gpus=True)
def test_a_captured_graph_follows_the_lengths_and_the_table(subject):
    shapes = {"kv_len": 3008, "tokens": 300, "kv_tokens": 6400, "causal": True, "optional": True}
    batches = [("1*5", "100*5"), ("1 0 280 4 1", "3000 7 500 1029 0"), ("1*5", "1200*5")]
    for kernel in subject.kernels:
        captured = subject.inputs(*batches[0], **shapes)
        binding, graph = kernel.bind(captured), torch.cuda.CUDAGraph()
        results = binding.all_results(*captured.tensors)
        with torch.cuda.graph(graph):
            binding.launch(*captured.tensors, *results)
        for seed, lengths in enumerate(batches):
            inputs = subject.inputs(*lengths, seed=seed, **shapes)
            for target, source in zip(captured.tensors, inputs.tensors, strict=True):
                if target is not None:
                    target.copy_(source)
            graph.replay()
            reference = Case("a replay", inputs).reference.values()
            for expected, result in zip(reference, results, strict=True):
                assert expected.error(result) <= expected.tolerance, (lengths, kernel.config)
