"""`sdpa_kernel` limits what PyTorch serves, for as long as its block lasts."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tests.runtime.answers import assert_right, entry, qkv, write_lookup
from tests.runtime.watching import by_pytorch

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64,dtype=fp16"
MATH = {"aten::_scaled_dot_product_attention_math"}


@pytest.fixture
def tensors(device):
    return qkv(dtype=torch.float16, device=device)


@pytest.fixture
def ours(results, tensors, device):
    default = tuner.explain(*tensors, kernel="own")
    return entry(SHAPE, default.kernel, **default.config)


def tune(results, winner, device):
    write_lookup(results / "tuned.json", winner, device=device)
    tuner.use()


def operators(function, tensors, **options):
    output, names = by_pytorch(lambda: function(*tensors, **options))
    assert_right(output, *tensors)
    return names


def test_a_math_block_gets_math_unless_ours_is_asked_for(results, ours, tensors, device):
    tune(results, ours, device)
    for function in (tuner.attention, tuner.patch()(sdpa)):
        assert not operators(function, tensors)
        with sdpa_kernel(SDPBackend.MATH):
            assert operators(function, tensors) == MATH
            assert tuner.explain(*tensors).config == {"backend": "math"}
            assert not operators(tuner.attention, tensors, kernel="own")
        assert not operators(function, tensors)


@pytest.mark.parametrize("allowed", [[SDPBackend.FLASH_ATTENTION], []])
def test_other_blocks_leave_our_kernels_alone(results, ours, tensors, device, allowed):
    tune(results, ours, device)
    with sdpa_kernel(allowed):
        assert not operators(tuner.attention, tensors)


def test_a_back_end_that_won_serves_only_while_it_is_allowed(results, ours, tensors, device):
    tune(results, entry(SHAPE, "torch", own=ours, backend="flash"), device)
    for _ in range(2):
        assert any("flash" in name for name in operators(tuner.attention, tensors))
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            assert not operators(tuner.attention, tensors)


def test_compiled_code_follows_the_blocks_in_it_and_around_it(results, ours, tensors, device):
    def with_block(*tensors):
        with sdpa_kernel(SDPBackend.MATH):
            return tuner.attention(*tensors)

    def settings():
        return torch._C._get_sdp_priority_order(), torch.backends.cuda.flash_sdp_enabled()

    tune(results, ours, device)
    torch.compiler.reset()
    inside, around = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (with_block, tuner.attention)
    )
    sdpa(*tensors)  # on some GPUs, PyTorch's first call sets its order of priority
    before = settings()
    inside(*tensors)
    assert operators(inside, tensors) == MATH
    assert settings() == before
    with sdpa_kernel(SDPBackend.MATH):
        around(*tensors)
        assert operators(around, tensors) == MATH
    assert not operators(around, tensors)
