"""Attention in plain PyTorch, a block of rows at a time, so that the scores stay in the cache."""

import math

import torch


def attention(query, key, value, *, config, is_causal, scale):
    output = query.new_empty(*query.shape[:3], value.shape[3])
    for first in range(0, query.shape[2], config["block_m"]):
        rows = slice(first, first + config["block_m"])
        keys = slice(rows.stop if is_causal else None)  # the diagonal hides the rest
        scores = query[:, :, rows] @ key[:, :, keys].mT * scale
        if is_causal:
            hidden = torch.ones(scores.shape[2:], dtype=torch.bool).triu(first + 1)
            scores.masked_fill_(hidden, -math.inf)
        output[:, :, rows] = scores.softmax(-1) @ value[:, :, keys]
    return output
