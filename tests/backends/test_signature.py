import pytest
import torch

from tuner.backends.launcher import signature_reader

signature = signature_reader(torch.Tensor.__dlpack_c_exchange_api__)


def test_tensors_that_one_launch_serves_have_one_signature():
    first, second = torch.randn(2, 4, 3, 8)
    assert signature(first, None) == signature(second, None)


def test_whatever_a_launch_depends_on_changes_it():
    square = torch.zeros(8, 8, dtype=torch.float16)
    others = [
        square,
        square.T,
        square[:7],
        square[None],
        square.bfloat16(),
        square.short(),
        square[:1].expand(8, 8),
        torch.zeros(65, dtype=torch.float16)[1:].view(8, 8),
        torch.nn.Parameter(square),
        None,
    ]
    assert len({signature(square, other) for other in others}) == len(others)


@pytest.mark.parametrize("other", [3, "tensor", torch.eye(2).to_sparse(), torch.zeros([1] * 64)])
def test_what_it_cannot_describe_is_an_error(other):
    with pytest.raises((RuntimeError, TypeError)):
        signature(other)
