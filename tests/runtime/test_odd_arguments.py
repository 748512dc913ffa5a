"""Tensors whose values are not at their address, and numbers of any type and size."""

import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tuner
from tests.runtime.answers import assert_right, normal, plain_attention, qkv
from tuner.core.errors import UsageError
from tuner.runtime import catalog

KERNELS = [None, "own", "torch"]


def dense(device):
    return [*(t.contiguous() for t in qkv(device=device)), normal(19, 19, device=device)]


def cold_and_warm(function, usual, odd):
    """Yields before each try: with no route, then with the route of a call that looks the same."""
    catalog.forget_routes()
    yield lambda: function(*odd)
    function(*usual)
    yield lambda: function(*odd)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("position", range(4))
def test_a_freed_or_shrunk_storage_is_refused_on_every_route(device, position, kept):
    usual, odd = dense(device), dense(device)
    odd[position].untyped_storage().resize_(int(odd[position].nbytes * kept))

    def own(*tensors):
        return tuner.attention(*tensors, kernel="own")

    narrow = torch.autocast(device, torch.float16)(tuner.attention)

    def placed(*tensors):
        with torch.device(device):
            return own(*tensors)

    for function in (own, placed, tuner.attention, tuner.explain, tuner.patch()(sdpa), narrow):
        for call in cold_and_warm(function, usual, odd):
            with pytest.raises(ValueError, match="freed or shrunk") as caught:
                call()
            assert isinstance(caught.value, RuntimeError)
    with pytest.raises(ValueError, match="freed or shrunk"):
        tuner.merge_states([odd[position]], [usual[position][..., 0]])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize("kind", ["negated", "zero"])
def test_a_lazy_tensor_counts_with_its_values(device, kind, position, kernel):
    usual = dense(device)
    odd, meant, tensor = list(usual), list(usual), usual[position]
    if kind == "negated":
        odd[position], meant[position] = torch._neg_view(tensor), -tensor
    else:
        odd[position] = torch._efficientzerotensor(tensor.shape, device=tensor.device)
        meant[position] = torch.zeros_like(tensor)
    for call in cold_and_warm(lambda *t: tuner.attention(*t, kernel=kernel), usual, odd):
        assert_right(call(), *meant)


def test_tensors_without_values_give_a_shape_and_sparse_ones_an_error(device):
    usual = dense(device)
    tuner.attention(*usual, kernel="own")
    for convert in (FakeTensorMode().from_tensor, lambda tensor: tensor.to("meta")):
        assert tuner.attention(*map(convert, usual), kernel="own").shape == usual[0].shape
    with pytest.raises(ValueError, match="PyTorch cannot compute"):
        tuner.attention(*(tensor.to_sparse() for tensor in usual), kernel="own")


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("name", ["scale", "softcap"])
@pytest.mark.parametrize("number", [5e-324, 1e-39, 2.0**-32, 2.0**32, 1e39, 10**300])
def test_an_extreme_number_does_not_overflow(device, number, name, kernel):
    query, key, value = qkv(device=device)
    query[:, :, 0] = 0
    output = tuner.attention(query, key, value, kernel=kernel, **{name: number})
    expected, _ = plain_attention(query, key, value, **{name: float(number)})
    torch.testing.assert_close(output.double(), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("reach", [2**31, 2**63, 10**400, np.uint64(2**64 - 1), np.uint8(3)])
def test_a_window_may_be_any_whole_number(device, reach, kernel):
    tensors = qkv(device=device)
    output = tuner.attention(*tensors, window=[reach, reach], kernel=kernel)
    assert_right(output, *tensors, window=(min(int(reach), 19),) * 2)


@pytest.mark.parametrize("number", [np.float16, np.float64, Fraction, torch.tensor])
def test_a_number_may_have_any_type(device, number):
    tensors = qkv(device=device)
    output = tuner.attention(*tensors, scale=number(0.25), softcap=number(4.0))
    assert_right(output, *tensors, scale=0.25, softcap=4.0)


def test_a_number_that_changes_in_place_is_read_again(device):
    tensors, scale = qkv(device=device), torch.tensor(0.25, device=device)
    for value in (0.25, 0.5):
        output = tuner.attention(*tensors, scale=scale.fill_(value), kernel="own")
        assert_right(output, *tensors, scale=value)


def test_a_warm_route_admits_no_option_that_only_equals_a_legal_one():
    tuner.attention(*qkv(), window=(4, 4))
    with pytest.raises(UsageError, match="whole number"):
        tuner.attention(*qkv(), window=(4.0, 4))


@pytest.mark.parametrize(("name", "start"), [("scale", 0.25), ("softcap", 3), ("softcap", 1e39)])
def test_a_learnt_number_gets_its_gradient(device, name, start):
    tensors = qkv(device=device)
    number = torch.tensor(start, dtype=torch.float64, device=device, requires_grad=True)
    outputs = (
        tuner.attention(*tensors, kernel="own", **{name: number}),
        plain_attention(*tensors, **{name: number})[0],
    )
    ours, expected = (torch.autograd.grad(o.square().sum(), number)[0].item() for o in outputs)
    assert math.isclose(ours, expected, rel_tol=1e-4, abs_tol=1e-9)


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 3e4), (torch.bfloat16, 0.1767)])
def test_a_learnt_scale_is_not_applied_in_16_bits(device, dtype, scale):
    tensors = [*(4 * t for t in qkv(device=device, dtype=dtype)), normal(19, 19).to(device, dtype)]
    learnt = torch.tensor(scale, device=device, requires_grad=True)
    assert_right(tuner.attention(*tensors, scale=learnt).detach(), *tensors, scale=scale)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (None, "must be a str or a Path, not NoneType"),
        (3, "must be a str or a Path, not int"),
        ("x" * 5000, "File name too long"),
        ("a\0.csv", "cannot hold a null character"),
    ],
    ids=["none", "number", "long", "null"],
)
@pytest.mark.parametrize(
    "function", [tuner.preload, tuner.use, lambda path: tuner.record(path).__enter__()]
)
def test_an_impossible_path_is_refused(function, path, message):
    with pytest.raises(UsageError, match=message):
        function(path)
