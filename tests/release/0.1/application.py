"""An application on the public names. It prints what served its calls, and compares the numbers.

Its argument is the lookup file of tuned/, relabelled as this machine's.
"""

import functools
import json
import sys

import torch
import torch.nn.functional as F

import tuner

assert_close = functools.partial(torch.testing.assert_close, atol=1e-4, rtol=0)


def tensors(batch, heads, kv_heads, q_len, kv_len, head_dim):
    sizes = [(heads, q_len), (kv_heads, kv_len), (kv_heads, kv_len)]
    return [torch.randn(batch, *size, head_dim) for size in sizes]


def plain(query, key, value, bias, cap=None):
    key, value = (t.double().repeat_interleave(len(query[0]) // len(t[0]), 1) for t in (key, value))
    scores = query.double() @ key.mT / query.shape[-1] ** 0.5
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + bias
    return (scores.softmax(-1) @ value).float(), scores.logsumexp(-1).float()


def serve(title, expected, *arguments, **options):
    found = tuner.attention(*arguments, **options)
    assert_close(found, expected if options.get("return_lse") else expected[0])
    chosen = tuner.explain(*arguments, **options)
    served[title] = {"kernel": chosen.kernel, "source": chosen.source, "config": chosen.config}


def hiding(visible):
    return torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)


served = {}
torch.manual_seed(0)
tuner.use(sys.argv[1], "kernel/rows.toml")

q, k, v = tensors(2, 4, 4, 64, 64, 32)
bias = torch.randn(2, 4, 64, 64)
whole = plain(q, k, v, bias)
serve("a tuned shape", whole, q, k, v, bias)
serve("a shape near it", [whole[0][:1]], q[:1], k[:1], v[:1], bias[:1], 0.0, False)

halves = [
    tuner.attention(q, k[:, :, keys], v[:, :, keys], bias[..., keys], return_lse=True)
    for keys in (slice(0, 32), slice(32, 64))
]
assert_close(tuner.merge_states(*zip(*halves, strict=True)), whole)

with torch.no_grad(), tuner.patch():
    assert_close(F.scaled_dot_product_attention(q, k, v, bias), whole[0])

with torch.no_grad(), tuner.record("recorded.csv"):
    for _ in range(3):
        F.scaled_dot_product_attention(q, k, v, bias)
    for length in range(40, 48):
        cache = (k[:, :2, :length], v[:, :2, :length])
        F.scaled_dot_product_attention(
            q[:, :, :1], *cache, bias[:, :1, :1, :length], enable_gqa=True
        )
tuner.preload("recorded.csv")

q, k, v = tensors(1, 2, 2, 48, 48, 16)
causal = plain(q, k, v, hiding(torch.ones(48, 48, dtype=torch.bool).tril()))
serve("where PyTorch won", causal, q, k, v, is_causal=True)
serve("the kernel that it beat", causal, q, k, v, is_causal=True, kernel="own")

q, k, v = tensors(2, 4, 2, 5, 37, 24)
padding = torch.arange(37) < torch.tensor([37, 34]).view(2, 1, 1, 1)
band = torch.ones(5, 37, dtype=torch.bool).tril(33).triu(32 - 20)
options = {"align": "bottom_right", "window": (20, 1), "softcap": 2.0, "enable_gqa": True}
expected = plain(q, k, v, hiding(padding & band), cap=2.0)
serve("every option", expected, q, k, v, padding, **options, return_lse=True, kernel="by_rows")

print(json.dumps(served))
