"""FlexAttention as one more contender."""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

# It is compiled for each shape, and the check alone has eleven.
torch._dynamo.config.recompile_limit = 64
_compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)


@functools.cache
def _causal(q_len, kv_len, device):
    """Made once, as a model would, and so not part of the time."""
    return create_block_mask(lambda b, h, row, key: key <= row, None, None, q_len, kv_len, device)


def attention(query, key, value, *, is_causal, scale, enable_gqa):
    mask = _causal(query.shape[2], key.shape[2], query.device) if is_causal else None
    return _compiled(query, key, value, block_mask=mask, scale=scale, enable_gqa=enable_gqa)
