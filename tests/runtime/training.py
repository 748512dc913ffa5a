"""What the tests of gradients share: inputs, a loss, and float64's answer."""

import torch

import tuner
from tests.runtime.answers import normal, plain_attention, qkv

SHAPE = "batch=2,heads=4,q_len=19,head_dim=64,dtype=fp32"
BACKWARD = f"{SHAPE},operation=backward"
# GPUs have backward kernels for 16 bits first of all.
DTYPES, CLOSE = {"cpu": torch.float32, "cuda": torch.float16}, {"cpu": 2e-5, "cuda": 1e-2}


def learning(*sizes, device="cpu", **more):
    return [t.requires_grad_() for t in qkv(*sizes, device=device, dtype=DTYPES[device], **more)]


def bias(*sizes, device="cpu"):
    return normal(*sizes, device=device, dtype=DTYPES[device], seed=5).requires_grad_()


def ours(*tensors, **options):
    return tuner.attention(*tensors, kernel="own", **options)


def exact(*tensors, return_lse=False, **options):
    output, lse = plain_attention(*tensors, **options)
    return (output, lse) if return_lse else output


def weighted(result):
    parts = result if isinstance(result, tuple) else (result,)
    return sum((p * normal(*p.shape, device=p.device, seed=9)).sum() for p in parts)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        within = CLOSE[other.device.type] * max(1, other.abs().max().item())
        torch.testing.assert_close(one, other, rtol=0, atol=within)


def assert_trains(function, *tensors, loss=weighted, by_ours=True, **options):
    """The gradients are float64's, and come from our kernels or else from PyTorch's."""
    leaves = [tensor for tensor in tensors if tensor.requires_grad]

    def step():
        return torch.autograd.grad(loss(function(*tensors, **options)), leaves)

    step()  # the first call's check runs PyTorch's operators
    with torch.autograd.profiler.profile(use_kineto=True) as profile:
        found = step()
    theirs = {e.name for e in profile.function_events if "aten::_scaled_dot" in e.name}
    theirs |= {e.name for e in profile.function_events if e.name.startswith("aten::_softmax")}
    assert by_ours != any("backward" in name for name in theirs), theirs
    assert_same(found, torch.autograd.grad(loss(exact(*tensors, **options)), leaves))
    return theirs


def compiled(function, **options):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager", **options})
