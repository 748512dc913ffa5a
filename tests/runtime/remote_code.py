"""A layer from outside Transformers, whose code says nothing of other implementations."""

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


def eager_attention_forward(module, query, key, value, mask, **_):
    weights = (query @ key.mT / module.temperature + mask).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class HotAttention(torch.nn.Module):
    temperature = 50.0

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, hidden_states, attention_mask, **_):
        rows = hidden_states[:, None]
        name = self.config._attn_implementation
        function = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_attention_forward)
        output, weights = function(self, rows, rows, rows, attention_mask)
        return output.flatten(2), weights
