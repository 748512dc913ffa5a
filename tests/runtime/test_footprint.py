"""What a call leaves in the allocator and in a profile."""

import pytest
import torch

import tuner
from tests.runtime.answers import qkv
from tuner.backends import open_backend
from tuner.measuring.probes import extra_bytes


def training_step(device, length, **options):
    dtype = torch.float32 if device == "cpu" else torch.float16
    sizes = {"q_len": length, "kv_len": length, "device": device, "dtype": dtype}
    tensors = [tensor.requires_grad_() for tensor in qkv(**sizes)]

    def step():
        loss = tuner.attention(*tensors, kernel="own", **options).sum()
        return torch.autograd.grad(loss, tensors)

    # The first call's check has a reference, which holds scores. Its gradients are kept, or else
    # autograd's thread could free them late, during a measurement, and lower that.
    step.first_gradients = step()
    return step


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "dropout_p": 0.1}])
def test_training_takes_memory_in_proportion_to_the_length(device, options):
    backend = open_backend(device)
    short, long = (extra_bytes(backend, training_step(device, n, **options)) for n in (512, 2048))
    assert 0 < long <= 5 * short


@pytest.mark.gpu
def test_a_profile_names_the_kernels_of_both_passes():
    step = training_step("cuda", 512)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    ours = [event.name for event in profile.events() if event.name.startswith("tuner_")]
    assert any("forward" in name for name in ours) and any("backward" in name for name in ours)
