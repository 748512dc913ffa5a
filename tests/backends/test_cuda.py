"""The CUDA back end on machines unlike the one at hand."""

import ctypes
import subprocess
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import tuner
from tests.backends.test_hip import ARGUMENTS, POINTERS, SECOND
from tests.devices import AGX_ORIN, GB10, H100, RADEON_8060S
from tests.runtime.answers import assert_right, qkv
from tuner.backends.gpu import GpuBackend
from tuner.backends.launcher import Driver
from tuner.backends.plan import Plan

NONE, OTHER_DEVICES, PRIMARY, GREEN = 0, 1, 11, 12  # the stand-in's contexts, seen from device 1


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    library = tmp_path_factory.mktemp("cuda") / "stand_in.so"
    source = Path(__file__).with_name("cuda_stand_in.cpp")
    subprocess.run(["c++", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


@pytest.mark.parametrize(
    ("before", "during", "after"),
    [
        (NONE, PRIMARY, PRIMARY),
        (PRIMARY, PRIMARY, PRIMARY),
        (GREEN, GREEN, GREEN),
        (OTHER_DEVICES, PRIMARY, OTHER_DEVICES),
    ],
)
def test_a_launch_stays_in_a_context_of_its_own_device(stand_in, before, during, after):
    backend = GpuBackend(Driver(stand_in._name, hip=False, index=1), H100, 1)
    launcher = backend.prepare(backend.load(b""), Plan((SECOND,)), ARGUMENTS)
    stand_in.cuCtxSetCurrent(current := ctypes.c_ssize_t(before))
    launcher(*POINTERS, 0)
    stand_in.cuCtxGetCurrent(ctypes.byref(current))
    assert (stand_in.last_launch_context(), current.value) == (during, after)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["own", "simt"])
def test_a_kernel_under_a_green_context_waits_for_its_inputs(kernel):
    if torch.version.hip:
        pytest.skip("green contexts are CUDA's")
    tensors = qkv(2, 4, 300, head_dim=128, dtype=torch.float16, device="cuda")
    tuner.attention(*tensors, kernel=kernel)
    late = [torch.zeros_like(tensor) for tensor in tensors]
    late[0].copy_(late[1])  # loading a kernel waits for the GPU, so it must not happen below
    torch.cuda.synchronize()
    green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        torch.cuda._sleep(200_000_000)
        for target, source in zip(late, tensors, strict=True):
            target.copy_(source)
        output = tuner.attention(*late, kernel=kernel)
    finally:
        green.pop_context()
    torch.cuda.synchronize()
    assert_right(output, *tensors)
    assert_right(tuner.attention(*tensors, kernel=kernel), *tensors)


@pytest.mark.parametrize(
    ("device", "integrated", "by_the_host"),
    [(GB10, True, True), (AGX_ORIN, True, True), (H100, False, False), (RADEON_8060S, True, False)],
)
def test_the_page_cache_is_free_memory_to_a_gpu_that_shares_it(
    monkeypatch, device, integrated, by_the_host
):
    """The driver says that 1 MB is free, as it does after a model's files have been read."""
    answers = {
        "mem_get_info": (10**6, psutil.virtual_memory().total),
        "get_device_properties": SimpleNamespace(is_integrated=integrated),
        "get_per_process_memory_fraction": 1.0,
        "memory_reserved": 0,
        "memory_allocated": 0,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda _, answer=answer: answer)
    expected = psutil.virtual_memory().available if by_the_host else 10**6
    assert GpuBackend(None, device, 0).free_bytes() == pytest.approx(expected, rel=0.1)
