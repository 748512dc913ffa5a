import pytest
import torch

from tuner.backends.launcher import signature_reader

signature = signature_reader((torch.Tensor, torch.nn.Parameter), (torch.is_grad_enabled,))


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
        (64,),
        (64.0,),
    ]
    assert len({signature(square, other) for other in others}) == len(others)


def test_a_setting_changes_it():
    with torch.no_grad():
        without_gradients = signature(None)
    assert signature(None) != without_gradients


def test_values_that_are_not_at_the_address_have_none():
    short, freed = torch.zeros(8)[4:], torch.zeros(8)[4:]
    assert signature(short) is not None
    short.untyped_storage().resize_(31)
    freed.untyped_storage().resize_(0)
    for other in (3, "tensor", short, freed, torch._neg_view(torch.ones(4))):
        assert signature(other) is None


@pytest.mark.parametrize("other", [torch.eye(2).to_sparse(), torch.zeros([1] * 64)])
def test_what_it_cannot_describe_is_an_error(other):
    with pytest.raises((RuntimeError, TypeError)):
        signature(other)
