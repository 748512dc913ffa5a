"""Which kernel serves a call. The entries are written by hand; the kernels are real."""

import shlex
import subprocess
import sys

import pytest
import torch

import tuner
from tests.runtime.answers import assert_right, choice, entry, normal, qkv, write_lookup
from tests.runtime.watching import by_pytorch
from tuner.backends import open_backend
from tuner.core.errors import UsageError
from tuner.families import built_in
from tuner.families.family import Family
from tuner.runtime import catalog

pytestmark = pytest.mark.alone

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64,dtype=fp32"
NEARBY = SHAPE.replace("19", "30")


def served(*tensors, **options):
    """The explanation, once the call has been seen to give the right answer."""
    tensors = tensors or qkv()
    explanation = tuner.explain(*tensors, **options)
    result = tuner.attention(*tensors, **options)
    meaning = {name: v for name, v in options.items() if name not in ("kernel", "return_lse")}
    assert_right(result, *tensors, **meaning)
    return explanation


def operators(function):
    return by_pytorch(function)[1]


@pytest.fixture(params=[0, 1], ids=["usual threads", "other threads"])
def threads(request):
    usual = torch.get_num_threads()
    torch.set_num_threads(usual + request.param)
    yield
    torch.set_num_threads(usual)


def test_untuned_is_pytorch_and_names_the_command_that_tunes_it(threads):
    explanation = served(is_causal=True)
    assert (explanation.kernel, explanation.source) == ("torch", "untuned")
    command = explanation.reason.split("`")[1].replace("python", shlex.quote(sys.executable), 1)
    subprocess.run(f"{command} --trials 1", shell=True, check=True)
    assert served(is_causal=True).source == "exact"


@pytest.mark.parametrize("kernel", [None, "own", "torch"])
def test_no_command_is_advised_for_a_call_that_no_family_serves(kernel):
    explanation = served(*qkv(head_dim=584), kernel=kernel)
    assert explanation.source == "unsupported"
    assert "above 576" in explanation.reason


def test_a_reason_gives_a_terminal_no_command(results):
    write_lookup(results / "\x1b[2J.json", entry(SHAPE))
    assert served().reason.endswith(r"\x1b[2J.json")


@pytest.mark.parametrize(
    "options", [{"kernel": "own"}, {"kernel": "cpu"}, {"window": (3, 3)}, {"return_lse": True}]
)
def test_the_default_serves_when_asked_for_or_when_pytorch_cannot(options):
    explanation = served(**options)
    assert (explanation.kernel, explanation.source) == ("cpu", "default")


def test_a_family_for_another_device_is_unsupported():
    explanation = served(kernel="hopper")
    assert (explanation.kernel, explanation.source) == ("torch", "unsupported")
    assert "hopper" in explanation.reason


def test_exact_then_nearest_then_untuned(results):
    write_lookup(results / "cpu.json", entry(SHAPE, nthreads=1), entry(NEARBY, nthreads=2))
    found = [served(*qkv(q_len=q_len)) for q_len in (19, 21, 28, 121)]
    assert [(e.source, e.config.get("nthreads")) for e in found] == [
        ("exact", 1),
        ("nearest", 1),
        ("nearest", 2),
        ("untuned", None),
    ]
    assert found[0].config == dict(built_in("cpu").complete({"nthreads": 1}))
    assert not operators(lambda: tuner.attention(*qkv()))
    assert served(kernel="torch").kernel == "torch"


@pytest.mark.gpu
def test_a_relatives_entry_serves_a_gpu(results):
    tensors = qkv(device="cuda")
    default = tuner.explain(*tensors, kernel="own")
    tuned = entry(SHAPE, default.kernel, **default.config)
    write_lookup(results / "other.json", tuned, device="cuda", multiprocessors=7)
    explanation = served(*tensors)
    assert (explanation.kernel, explanation.source) == (default.kernel, "related")


@pytest.mark.gpu
def test_a_default_whose_tiles_would_be_a_third_empty_gives_way():
    if open_backend().device.matrix_units != "wgmma":
        pytest.skip("needs an sm_90 GPU")
    tensors = qkv(32, 16, 256, head_dim=72, dtype=torch.float16, device="cuda")
    explanation = served(*tensors, kernel="hopper")
    assert "default. A starting config whose tiles fit" in explanation.reason
    assert explanation.config["nthreads"] == 384  # tiles of 128 rows; the default's have 192


def test_where_pytorch_won_its_back_end_serves_and_ours_is_kept(results):
    write_lookup(results / "cpu.json", entry(SHAPE, "torch", choice(nthreads=1), backend="flash"))
    explanation = served()
    assert (explanation.kernel, explanation.source) == ("torch", "exact")
    assert explanation.config == {"backend": "flash"}
    called = operators(lambda: tuner.attention(*qkv()))
    assert called == {"aten::_scaled_dot_product_flash_attention_for_cpu"}
    for options in ({"kernel": "own"}, {"kernel": "cpu"}, {"return_lse": True}):
        ours = served(**options)
        assert (ours.kernel, ours.source, ours.config["nthreads"]) == ("cpu", "exact", 1)


@pytest.mark.parametrize(
    ("bad", "why"),
    [
        (entry(SHAPE, tile_q="64; evil()"), "not a legal value"),
        (entry(SHAPE, nthreads=1.0), "not a legal value"),
        (entry(SHAPE, warp_speed=9), "no parameter"),
        (entry(SHAPE, dot_bf16=True), "bf16"),
        (entry(SHAPE, "hopper"), "hopper"),
        (entry(SHAPE, "somebody_elses"), "tuner.use"),
    ],
)
def test_an_entry_that_cannot_run_is_passed_over_with_one_warning(results, bad, why):
    write_lookup(results / "cpu.json", bad, entry(NEARBY, nthreads=1))
    with pytest.warns(RuntimeWarning, match=f"passing over .*cpu.json: .*{why}") as caught:
        assert served().source == "nearest"
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("body", "why"), [("{}", "failed its check .* unwritten"), ("{ nonsense }", "cannot be built")]
)
def test_a_broken_kernel_never_serves(results, tmp_path, monkeypatch, body, why):
    sound = built_in("cpu")

    class Broken(Family):
        name, path, parameters = "broken", tmp_path / "broken.cpp", sound.parameters
        _refusal, config_refusal, plan = sound.refusal, sound.config_refusal, sound.plan

    Broken.path.write_text(f'extern "C" void attention_cpu(const void*, int) {body}')
    families = {"broken": Broken(), "cpu": sound}
    monkeypatch.setattr(catalog, "family_names", lambda *_: tuple(families))
    monkeypatch.setattr(catalog, "family", families.get)
    write_lookup(results / "cpu.json", entry(SHAPE, "broken"), entry(NEARBY))
    with pytest.warns(RuntimeWarning, match=why):
        explanation = served()
    assert (explanation.kernel, explanation.source) == ("cpu", "nearest")


def test_a_warning_gives_a_terminal_no_command(results):
    results.mkdir(exist_ok=True)
    (results / "\x1b[2Jbad.json").write_text("[]")
    with pytest.warns(RuntimeWarning, match="2Jbad.json") as caught:
        served()
    assert str(caught[0].message).isprintable()


@pytest.mark.parametrize("text", ['{"format": 1, "dev', '{"format": 2}', "", "[]"])
def test_a_damaged_or_newer_file_warns_once_and_stays(results, text):
    write_lookup(results / "good.json", entry(SHAPE))
    (results / "bad.json").write_text(text)
    with pytest.warns(RuntimeWarning, match="bad.json") as caught:
        assert served().source == "exact"
        write_lookup(results / "good.json", entry(NEARBY))
        assert served().source == "nearest"
    assert len(caught) == 1
    assert (results / "bad.json").read_text() == text


def test_use_comes_first_and_reaches_warm_calls(results, tmp_path):
    write_lookup(results / "cpu.json", entry(SHAPE, "torch", backend="flash"))
    assert served().kernel == "torch"
    tuner.use(str(write_lookup(tmp_path / "mine.json", entry(SHAPE))))
    assert not operators(lambda: tuner.attention(*qkv()))
    with pytest.raises(UsageError, match=r"cannot read .*missing.json"):
        tuner.use(tmp_path / "missing.json")
    assert "mine.json" in served().reason


def test_a_file_for_other_threads_does_not_serve(results):
    write_lookup(results / "cpu.json", entry(SHAPE), multiprocessors=torch.get_num_threads() + 1)
    assert served().source == "untuned"


def test_serving_imports_nothing_heavy_and_draws_no_random_numbers(results):
    write_lookup(results / "cpu.json", entry(SHAPE))
    served()
    program = """if True:
        import sys, tuner
        assert "torch" not in sys.modules
        import torch
        query = torch.ones(2, 4, 19, 64)
        state = torch.get_rng_state()
        tuner.attention(query, query, query)
        assert tuner.explain(query, query, query).source == "exact"
        assert torch.equal(state, torch.get_rng_state())
        heavy = {"optuna", "pandas", "matplotlib", "torch._dynamo", "transformers", "sympy"}
        assert not heavy & set(sys.modules), heavy & set(sys.modules)
    """
    subprocess.run([sys.executable, "-W", "error::RuntimeWarning", "-c", program], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "efficient"])
def test_a_gpu_back_end_that_won_gives_zero_where_a_row_sees_no_key(results, backend):
    shape = "batch=2,heads=4,q_len=64,head_dim=64,mask=bool"
    write_lookup(results / "gpu.json", entry(shape, "torch", backend=backend), device="cuda")
    mask = normal(2, 4, 64, 64, device="cuda") > 0
    mask[:, :, 5] = False
    assert served(*qkv(q_len=64, dtype=torch.float16, device="cuda"), mask).kernel == "torch"


def test_a_new_length_does_not_read_the_cpus_facts_again():
    assert open_backend("cpu").device is open_backend("cpu").device
