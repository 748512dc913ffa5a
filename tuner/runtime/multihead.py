"""The attention inside the fast path of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`.

That path is one operator, which projects, attends and projects again without ever calling
`scaled_dot_product_attention`. This is the same computation with the attention left to the caller.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from tuner.runtime import tensors

_PADDING, _FULL = 1, 2  # the operator's numbers for masks [batch, keys] and [batch, heads, q, keys]


@dataclass(frozen=True, eq=False)
class MultiheadCall:
    """The arguments of `aten::_native_multi_head_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    width: int
    heads: int
    in_weight: Tensor
    in_bias: Tensor
    out_weight: Tensor
    out_bias: Tensor
    mask: Tensor | None = None  # nonzero hides a key, whatever the dtype
    need_weights: bool = True
    average_weights: bool = True
    mask_type: int | None = None

    @property
    def is_attention(self) -> bool:
        """False if it wants the weights, which no kernel keeps, or is for PyTorch to judge."""
        query, mask = self.query, self.mask
        if self.need_weights or query.ndim != 3 or not query.numel():
            return False
        if query.size(-1) != self.width or self.heads < 1 or self.width % self.heads:
            return False
        if query.is_nested:
            return query is self.key is self.value and mask is None
        rows = (query, self.key, self.value)
        if not all(tensors.is_plain(tensor) and tensor.shape == query.shape for tensor in rows):
            return False
        batch, length, _ = query.shape
        shapes = {_PADDING: (batch, length), _FULL: (batch, self.heads, length, length)}
        return mask is None or mask.shape == shapes.get(self.mask_type or 0)

    def placeholders(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """Arguments shaped like those that `attend` would get, without the work of projecting."""
        query = self.query
        length = int(self._lengths.max()) if query.is_nested else query.size(1)
        rows = self._split_heads(self.in_weight.new_empty(query.size(0), length, self.width))
        return rows, rows, rows, self._bias(self._hidden(length))

    def output(self, attend: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]) -> Tensor:
        query, key, value = map(self._split_heads, self._projections())
        hidden = self._hidden(key.shape[2])
        output = attend(query, key, value, self._bias(hidden))
        if self.mask is not None and hidden is not None:
            # The operator's result for a row that sees no key is NaN, where attention's is 0.
            output = output.masked_fill(hidden.all(-1, keepdim=True), math.nan)
        output = output.transpose(1, 2).flatten(2).contiguous()
        if self.query.is_nested:
            output = torch._nested_from_padded(output, self.query._nested_tensor_size())
        return linear(output, self.out_weight, self.out_bias)

    @property
    def _lengths(self) -> Tensor:
        return self.query._nested_tensor_size()[:, 0]

    def _projections(self) -> list[Tensor]:
        rows = (self.query, self.key, self.value)
        if not self.query is self.key is self.value:
            return list(map(linear, rows, self.in_weight.chunk(3), self.in_bias.chunk(3)))
        joint = linear(self.query, self.in_weight, self.in_bias)
        return list((joint.to_padded_tensor(0) if joint.is_nested else joint).chunk(3, -1))

    def _split_heads(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def _hidden(self, length: int) -> Tensor | None:
        """True for a key that a query does not see.

        It is shaped as on the module's other path, so that one lookup entry serves both.
        """
        mask = self.mask
        if self.query.is_nested:
            beyond = torch.arange(length, device="cpu") >= self._lengths[:, None]
            mask = beyond.to(self.query.device, non_blocking=True)
        if mask is None:
            return None
        if mask.ndim == 2:
            return mask.bool()[:, None, None].expand(-1, self.heads, -1, -1)
        return mask[tuple(slice(None if step else 1) for step in mask.stride())].bool()

    def _bias(self, hidden: Tensor | None) -> Tensor | None:
        if hidden is None:
            return None
        return self.in_weight.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
