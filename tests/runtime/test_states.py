import math

import pytest
import torch

import tuner
from tests.runtime.answers import assert_right, normal, qkv
from tuner.core.errors import UsageError


def test_merged_parts_equal_the_whole(device):
    query, key, value = qkv(q_len=9, kv_len=90, device=device)
    bias = 30 * normal(9, 90, device=device)
    bias[0] = bias[1, :60] = -math.inf
    parts = zip(key.split(30, 2), value.split(30, 2), bias.split(30, 1), strict=True)
    results = [tuner.attention(query, *part, return_lse=True) for part in parts]
    assert_right(tuner.merge_states(*zip(*results, strict=True)), query, key, value, bias)


def test_stacked_tensors_keep_their_dtype_and_give_finite_gradients():
    outputs = normal(2, 3, 8, dtype=torch.bfloat16).requires_grad_()
    lses = torch.tensor([[0.0, -math.inf, -math.inf], [0.0, 5.0, -math.inf]], requires_grad=True)
    output, lse = tuner.merge_states(outputs, lses)
    expected = torch.stack([outputs[:, 0].mean(0), outputs[1, 1], 0 * outputs[0, 2]])
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(lse, torch.tensor([math.log(2), 5.0, -math.inf]))
    assert all(g.isfinite().all() for g in torch.autograd.grad(output.sum(), (outputs, lses)))


@pytest.mark.parametrize(
    ("outputs", "lses"),
    [
        ([], []),
        ([normal(3, 8)] * 2, [normal(3)]),
        ([normal(3, 8)], [normal(8)]),
        (None, None),
        ([normal(3, 8)], [0.0]),
        ([normal(3, 8).to_sparse()], [normal(3)]),
        ([normal(3, 8)], [normal(3, device="meta")]),
    ],
)
def test_parts_that_do_not_match_are_refused(outputs, lses):
    with pytest.raises(UsageError, match="merge_states needs"):
        tuner.merge_states(outputs, lses)
