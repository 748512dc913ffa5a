"""Python functions as kernels: the examples, and functions with real faults."""

import pickle
import shutil
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tuner
from tests.families.test_user import EXAMPLES, SMALL, altered
from tuner.backends import open_backend
from tuner.core.config import Config
from tuner.core.errors import UsageError
from tuner.core.workload import read_workload
from tuner.families.user import read_kernel
from tuner.jit.cases import real_cases
from tuner.jit.check import check_fully, passed_before
from tuner.jit.function import FunctionKernel
from tuner.jobs.fleet.family_files import FamilyFiles
from tuner.jobs.lookups.standing import Judge
from tuner.operations.inputs import random_inputs
from tuner.runtime import catalog
from tuner.store.lookup import read_lookup
from tuner.store.run import read_run
from tuner.store.tiers import LookupFile

pytestmark = [pytest.mark.alone, pytest.mark.slow]

FOLDER = EXAMPLES / "python_kernels"
BLOCKED = FOLDER / "blocked.toml"
PLAIN = """
import torch
def plain(q, k, v, scale):
    return (q @ k.mT * scale).softmax(-1) @ v
"""
EVERY_OPTION = """
def attention(q, k, v, attn_mask, is_causal, *, scale, enable_gqa, align, window, softcap,
              return_lse):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) if enable_gqa else t for t in (k, v))
    scores = q.double() @ k.double().mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if attn_mask is not None:
        assert attn_mask.ndim == 4
        scores = scores + attn_mask
    shift = k.shape[2] - q.shape[2] if align == "bottom_right" else 0
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - shift
    left, right = (10**9 if reach is None else reach for reach in window or (None, None))
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if is_causal else right)), -torch.inf)
    output = (scores.softmax(-1).nan_to_num() @ v.double()).to(q.dtype)
    return (output, scores.logsumexp(-1).float()) if return_lse else output
"""


@pytest.fixture(autouse=True)
def forget_kernels():
    yield
    catalog._kernels.clear()
    catalog.forget_routes()


def written(folder, code, head="", tail=""):
    (folder / "mine.py").write_text(PLAIN + textwrap.dedent(code))
    (folder / "mine.toml").write_text(f'{head}\n[kernel]\npython = "mine.py:attention"\n{tail}')
    return folder / "mine.toml"


def kernel_of(space, **config):
    return FunctionKernel(open_backend("cpu"), read_kernel(space), SMALL.variant(), Config(config))


def fault_of(space):
    return check_fully(kernel_of(space), SMALL, real_cases(random_inputs(SMALL, "cpu"))).fault


def exact(q, k, v, **options):
    return F.scaled_dot_product_attention(q.double(), k.double(), v.double(), **options)


def test_the_cpu_example_is_tuned_served_and_judged(tmp_path):
    shape = replace(SMALL, causal=True).as_shape()
    result = tuner.tune(
        quick=True, space=BLOCKED, kernel="blocked", shape=shape, device="cpu", trials=2
    )
    trials = read_run(result.run).trials
    assert [(t.kernel, t.status) for t in trials] == [("blocked", "ok")] * 2
    assert all(t.compared > 0 and t.error <= t.tolerance for t in trials)
    assert "block_m" in (result.run / "report.md").read_text()
    ours = read_lookup(result.lookup).entries[0].choices[-1]
    assert (ours.kernel, ours.source_hash) == ("blocked", read_kernel(BLOCKED).source_hash)

    tuner.use(BLOCKED)
    q, k, v = torch.randn(3, 1, 2, 64, 8)
    served = tuner.explain(q, k, v, is_causal=True, kernel="own")
    assert (served.kernel, served.config, served.source) == ("blocked", ours.config, "exact")
    output = tuner.attention(q, k, v, is_causal=True, kernel="own")
    assert (output - exact(q, k, v, is_causal=True)).abs().max() < 3e-6

    file = LookupFile(result.lookup, read_lookup(result.lookup))
    edited = altered(BLOCKED, tmp_path, "in plain PyTorch", "in PyTorch")
    for space, state in ((BLOCKED, "current"), (edited, "stale")):
        (standings,) = Judge({"blocked": read_kernel(space)}).standings(file).values()
        assert standings[-1].state == state


def test_each_kind_of_failure_costs_one_trial_and_compiles_stay_out_of_the_worker(tmp_path):
    code = f"""
    import os, pathlib, sys, time
    def attention(q, k, v, *, config, scale):
        flaw = config["flaw"]
        if not (note := pathlib.Path({str(tmp_path)!r}, flaw)).exists():  # as a JIT's cache
            note.write_text(str("tuner.measuring.worker" in sys.modules))
        if flaw == "raises":
            raise KeyError("no such tile")
        if flaw == "dies":
            os.abort()
        if flaw == "hangs":
            time.sleep(600)
        return q.clone() if flaw == "wrong" else plain(q, k, v, scale)
    """
    head = "[parameters]\nflaw = ['none', 'raises', 'wrong', 'dies', 'hangs']"
    space = written(tmp_path, code, head, "timeout = 3")
    result = tuner.tune(
        quick=True, space=space, kernel="mine", shape=SMALL.as_shape(), device="cpu", trials=5
    )
    run = read_run(result.run)
    trials = {trial.config["flaw"]: trial for trial in run.trials}
    assert {flaw: trial.status for flaw, trial in trials.items()} == {
        "none": "ok",
        "raises": "compile_error",
        "wrong": "wrong",
        "dies": "crashed",
        "hangs": "timeout",
    }
    assert "no such tile" in trials["raises"].reason and "mine.py" in trials["raises"].output
    assert {(tmp_path / flaw).read_text() for flaw in trials} == {"False"}
    assert run.finals[0].at(run.finals[0].own).config == {"flaw": "none"}


def test_a_function_without_parameters_is_one_more_contender(tmp_path):
    space = written(tmp_path, "def attention(q, k, v, scale): return plain(q, k, v, scale)")
    result = tuner.tune(quick=True, space=space, shape=SMALL.as_shape(), device="cpu", trials=2)
    (final,) = read_run(result.run).finals
    assert {c.kernel for c in final.contenders if c.samples} == {"mine", "cpu", "torch"}
    assert "mine" in (result.run / "report.md").read_text()


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("return plain(q, k, v, scale)", None),
        ("return plain(q, k[:, :, :300], v[:, :, :300], scale)", "above the tolerance"),
        ("return plain(q, k, v, 8**-0.5)", "above the tolerance"),
        ("plain(q, k, v, 1.0); return q.new_empty(q.shape)", "unwritten|tolerance"),
        ("return plain(q, k, v, scale).double()", "must be torch.float32"),
        ("return plain(q, k, v, scale).transpose(1, 2)", "must be torch.float32"),
        ("plain(q, k, v, scale)", "NoneType, not a tensor"),
        ("return plain(q.mul_(scale), k, v, 1.0)", "changed its inputs"),
        ("return plain(q, k, v, scale) + 1e-6 * torch.rand(())", "different outputs"),
        ("return kept.setdefault(q.shape, q.clone()).copy_(plain(q, k, v, scale))", "same memory"),
        ("return plain(q, k.as_strided(k.shape, k.clone().stride()), v, scale)", "contiguous = "),
    ],
)
def test_the_check_catches(tmp_path, body, fault):
    found = fault_of(written(tmp_path, f"kept = {{}}\ndef attention(q, k, v, scale): {body}"))
    assert any(part in found for part in fault.split("|")) if fault else found is None


def test_a_config_that_writes_nothing_does_not_pass_on_an_earlier_ones_memory(tmp_path):
    code = """
    import itertools
    buffers, turns = {}, itertools.cycle("ab")  # as an allocator that reuses memory
    def attention(q, k, v, *, config, scale):
        output = buffers.setdefault((q.shape, k.shape, scale, next(turns)), q.clone())
        return output.copy_(plain(q, k, v, scale)) if config["writes"] else output
    """
    space = written(tmp_path, code, "[parameters]\nwrites = [true, false]")
    assert check_fully(honest := kernel_of(space, writes=True), SMALL).fault is None
    assert "unwritten" in check_fully(kernel_of(space, writes=False), SMALL).fault
    assert not passed_before(honest)


@pytest.mark.parametrize(
    ("option", "changes"),
    [
        ("attn_mask", {"mask": "bool"}),
        ("is_causal", {"causal": True}),
        ("enable_gqa", {"kv_heads": 1}),
        ("window", {"window_left": 3}),
        ("softcap", {"softcap": 5.0}),
        ("scale", {"head_dim": 12}),
    ],
)
def test_a_problem_is_offered_only_if_its_options_are_named(tmp_path, option, changes):
    problem, device = replace(SMALL, **changes), open_backend("cpu").device
    silent = read_kernel(written(tmp_path, "def attention(q, k, v, **options): ..."))
    assert silent.refusal(SMALL, device) is None
    assert silent.refusal(problem, device) == f"its function does not take {option}"
    willing = read_kernel(written(tmp_path, f"def attention(q, k, v, {option}=None): ..."))
    assert willing.refusal(problem, device) is None
    assert willing.refusal(replace(problem, operation="backward"), device)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "align": "bottom_right", "return_lse": True},
        {"window": (5, None), "softcap": 3.0, "scale": -0.4},
        {"attn_mask": torch.linspace(-2, 2, 50)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_named_option_reaches_the_function(tmp_path, options):
    tuner.use(written(tmp_path, EVERY_OPTION))
    q, (k, v) = torch.randn(2, 4, 30, 12), torch.randn(2, 2, 2, 50, 12)
    assert tuner.explain(q, k, v, enable_gqa=True, kernel="mine", **options).kernel == "mine"
    torch.testing.assert_close(
        tuner.attention(q, k, v, enable_gqa=True, kernel="mine", **options),
        tuner.attention(q, k, v, enable_gqa=True, kernel="torch", **options),
    )


def test_a_call_is_refused_for_a_scale_or_a_log_sum_exp_that_is_not_named(tmp_path):
    tuner.use(written(tmp_path, "def attention(q, k, v): return plain(q, k, v, 8**-0.5)"))
    q, k, v = torch.randn(3, 1, 2, 64, 8)
    assert tuner.explain(q, k, v, kernel="mine", scale=1 / 8**0.5).kernel == "mine"
    assert "no log-sum-exp" in tuner.explain(q, k, v, kernel="mine", return_lse=True).reason
    assert "not take scale" in tuner.explain(q, k, v, kernel="mine", scale=1.0).reason
    output = tuner.attention(q, k, v, kernel="mine", scale=1.0)
    assert (output - exact(q, k, v, scale=1.0)).abs().max() < 1e-5


@pytest.mark.parametrize("kernel", ["mine", "own"])
def test_gradients_stay_right_beside_a_function(tmp_path, kernel):
    tuner.use(written(tmp_path, "def attention(q, k, v, scale): return plain(q, k, v, scale)"))
    inputs = torch.randn(3, 1, 2, 64, 8, requires_grad=True)
    outputs = tuner.attention(*inputs, kernel=kernel), exact(*inputs)
    ours, theirs = (torch.autograd.grad(output.square().sum(), inputs) for output in outputs)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("body", ["return q.clone()", "import no_such_library"])
def test_the_runtime_passes_over_a_function_that_fails(tmp_path, body):
    tuner.use(written(tmp_path, f"def attention(q, k, v): {body}"))
    q, k, v = torch.randn(3, 1, 2, 64, 8)
    with pytest.warns(RuntimeWarning, match="tolerance|no_such_library"):
        output = tuner.attention(q, k, v, kernel="mine")
    assert (output - exact(q, k, v)).abs().max() < 1e-5


def test_a_function_that_calls_pytorch_is_not_led_back_to_itself_by_a_patch(tmp_path):
    code = """
    def attention(q, k, v, scale):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)
    """
    tuner.use(written(tmp_path, code))
    q, k, v = torch.randn(3, 1, 2, 64, 8)
    with tuner.record(tmp_path / "calls.csv"), tuner.patch():
        output = tuner.attention(q, k, v, kernel="mine")
    assert (output - exact(q, k, v)).abs().max() < 1e-5
    (row,) = read_workload(tmp_path / "calls.csv")
    assert row.weight == 1


def test_the_files_beside_it_are_part_of_its_source_and_travel(tmp_path):
    code = "import helper\ndef attention(q, k, v): return helper.build('kernel.cu')"
    (folder := tmp_path / "kernel").mkdir()
    space, hashes = written(folder, code), set()
    for name, text in (("helper.py", ""), ("kernel.cu", '#include "a.h"'), ("a.h", "// a")):
        (folder / name).write_text(text)
        hashes.add(read_kernel(space).source_hash)
    (folder / "unrelated.py").touch()
    assert len(hashes) == 3 and read_kernel(space).source_hash in hashes
    parcel = pickle.dumps(FamilyFiles({"mine": read_kernel(space)}))
    shutil.rmtree(folder)
    arrived = {path.name for path in pickle.loads(parcel).unpack()["mine"].files()}
    assert arrived == {"mine.py", "helper.py", "kernel.cu", "a.h"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("blocked.py:attention", "blocked.py", "a file and a function"),
        ("blocked.py:attention", "absent.py:attention", "'absent.py' is not a file"),
        ("blocked.py:attention", "blocked.py:atention", "did you mean 'attention'"),
        ('python = "blocked', 'entry = "a"\npython = "blocked', "unknown key in .kernel. 'entry'"),
        ('python = "blocked.py:attention"', "", "lacks source.*or python = "),
        ('python = "blocked', 'timeout = 0\npython = "blocked', "seconds above 0"),
        ("config, is_causal, scale):", "config, causal, scale):", "did you mean 'is_causal'"),
        ("config, is_causal, scale):", "is_causal, scale):", "must take config"),
        ("value, *, config, is_causal, scale):", "config):", "query, key and value"),
        ("config, is_causal, scale):", "config, is_causal, scale)", "not valid Python.*line"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, old, new, message):
    with pytest.raises(UsageError, match=f"^blocked.toml: .*{message}"):
        tuner.use(altered(BLOCKED, tmp_path, old, new))


@pytest.mark.parametrize("space", sorted(FOLDER.glob("*.toml")), ids=lambda path: path.stem)
def test_reading_an_example_runs_none_of_it(space):
    before = set(sys.modules)
    assert read_kernel(space).name == space.stem
    assert not any(name.startswith("attention_tuner_kernel") for name in set(sys.modules) - before)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["triton_flash", "warp_rows", "flex"])
def test_a_gpu_example_is_tuned_and_served(name):
    space, causal = FOLDER / f"{name}.toml", name != "warp_rows"
    shape = f"batch=2,heads=4,q_len=256,head_dim=64,causal={causal}"
    result = tuner.tune(quick=True, space=space, kernel=name, shape=shape, trials=2)
    assert {(t.kernel, t.status, t.reason) for t in read_run(result.run).trials} == {
        (name, "ok", "")
    }
    tuner.use(space)
    q, k, v = torch.randn(3, 2, 4, 256, 64, device="cuda", dtype=torch.float16)
    assert tuner.explain(q, k, v, is_causal=causal, kernel=name).kernel == name
    output = tuner.attention(q, k, v, is_causal=causal, kernel=name)
    assert (output - exact(q, k, v, is_causal=causal)).abs().max() < 4e-3


@pytest.mark.gpu
def test_work_that_a_graph_misses_is_not_timed_as_nothing(tmp_path):
    code = """
    def attention(q, k, v, scale):
        output = torch.empty_like(q)
        if not torch.cuda.is_current_stream_capturing():  # as work on another stream would be
            output.copy_(plain(q.double(), k.double(), v.double(), scale))
        return output
    """
    shape = "batch=1,heads=2,q_len=64,head_dim=64"
    result = tuner.tune(quick=True, space=written(tmp_path, code), shape=shape, trials=2)
    (trial,) = (trial for trial in read_run(result.run).trials if trial.kernel == "mine")
    assert trial.status == "wrong" and "current stream" in trial.reason
