from types import SimpleNamespace

import pytest
import torch

from tests.devices import RADEON_8060S, RX_6700_XT
from tuner.backends import open_backend
from tuner.host.machine import has_fused_attention
from tuner.host.readiness import device_warnings


@pytest.mark.parametrize(("card", "has_a_switch"), [(RADEON_8060S, True), (RX_6700_XT, False)])
def test_a_card_without_fused_attention_is_warned_of(card, has_a_switch):
    """PyTorch's GPU kernels refuse tensors on the CPU, as they refuse those on such a card."""
    backend = SimpleNamespace(device=card, torch_device="cpu", free_bytes=lambda: card.memory_bytes)
    (fault,) = device_warnings(backend)
    assert f"({card.arch}), so kernels can be compared only with unfused attention" in fault.problem
    assert ("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1" in fault.mend) == has_a_switch
    assert fault.stops is None


def test_a_cpu_is_not_asked_for_the_fused_attention_of_a_gpu():
    assert "unfused" not in str(device_warnings(open_backend("cpu")))


@pytest.mark.gpu
def test_an_nvidia_card_has_fused_attention():
    if torch.version.hip:
        pytest.skip("a Radeon may have none")
    assert has_fused_attention("cuda:0")
