"""One call of `varlen_attention`: its arguments validated, and the problem that they make."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from tuner.core.errors import UsageError
from tuner.core.problem import MAX_SIZE, Problem, next_power_of_two
from tuner.operations.forward import DESCALES
from tuner.runtime import fp8, modes
from tuner.runtime.options import Options
from tuner.runtime.problems import backward_of, kernel_refusal, problem_fields
from tuner.runtime.ragged.sizes import largest_in_bucket
from tuner.runtime.validation import require_table, require_tensors


class Tensors(NamedTuple):
    """As the caller has them, under the names of the kernels' operands."""

    query: Tensor  # [tokens, heads, dim]
    key: Tensor  # [tokens, kv_heads, dim] or [pages, page_size, kv_heads, dim]
    value: Tensor
    query_offsets: Tensor
    key_offsets: Any = None
    key_counts: Any = None
    page_table: Any = None
    sinks: Any = None
    slopes: Any = None
    query_descale: Any = None
    key_descale: Any = None
    value_descale: Any = None
    dropout_seed: Any = None


class Results(NamedTuple):
    """What the backward pass takes besides the forward pass's `Tensors`."""

    output: Tensor
    lse: Tensor
    output_gradient: Tensor
    lse_gradient: Tensor | None


INDICES = {
    "query_offsets": "cu_seq_q",
    "key_offsets": "cu_seq_k",
    "key_counts": "seqused_k",
    "page_table": "block_table",
}
_PUBLIC_NAMES = INDICES | fp8.PUBLIC_NAMES


@dataclass(frozen=True, eq=False)
class RaggedCall:
    tensors: Tensors
    max_q: int
    max_k: int
    options: Options
    results: Results | None = None  # with these it is the backward pass
    compiled = False  # selection asks every call, and it matters only to one with a mask

    @classmethod
    def parse(
        cls, tensors: Tensors, max_q: Any, max_k: Any, options: Options, out: Any = None
    ) -> Self:
        """Raises UsageError if the call is malformed."""
        call = cls(tensors, _longest("max_q", max_q), _longest("max_k", max_k), options.validated())
        call._validate_types(out)
        call._validate_rows()
        call._validate_indices()
        call._validate_tables()
        if out is not None:
            call._validate_out(out)
        if call.needs_gradient and call.paged:
            raise UsageError(
                "paged keys have no gradients; call under torch.no_grad(), or pack the keys"
            )
        fp8.refuse_gradients(tensors.key, call.needs_gradient)
        return call

    @property
    def further(self) -> Mapping[str, Tensor]:
        """All that it has beside query, key and value."""
        pairs = zip(Tensors._fields[3:], self.tensors[3:], strict=True)
        return {name: tensor for name, tensor in pairs if tensor is not None}

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in (*self.tensors, *(self.results or ())) if tensor is not None]

    @property
    def needs_gradient(self) -> bool:
        return modes.needs_gradient(self.present + self.options.tensors)

    @property
    def paged(self) -> bool:
        return self.tensors.page_table is not None

    @property
    def batch(self) -> int:
        return self.tensors.query_offsets.shape[0] - 1

    @property
    def scale(self) -> float | Tensor:
        scale = self.options.scale
        return max(self.tensors.query.shape[-1], 1) ** -0.5 if scale is None else scale

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.tensors.query.shape[:2], self.tensors.value.shape[-1]

    def refusal(self) -> str | None:
        """Why these arguments are no `Problem`, and so beyond every kernel."""
        query, key = self.tensors[:2]
        if reason := kernel_refusal(self.present, self.options, self.scale):
            return reason
        slots = next_power_of_two(key.shape[0]) * (key.shape[1] if self.paged else 1)
        if max(query.shape[0], slots, self.batch) > MAX_SIZE:
            return f"a size is above {MAX_SIZE}"
        return None if self.batch else "the batch has no sequence"

    @functools.cached_property
    def problem(self) -> Problem:
        query, key, value = self.tensors[:3]
        tokens, heads, head_dim = query.shape
        page_size = key.shape[1] if self.paged else 0
        problem = Problem(
            batch=self.batch,
            heads=heads,
            q_len=min(max(self.max_q, 1), tokens),
            head_dim=head_dim,
            kv_heads=key.shape[-2],
            kv_len=min(max(self.max_k, 1), MAX_SIZE if self.paged else key.shape[0]),
            v_head_dim=value.shape[-1],
            layout="bhld" if self.paged and key.stride(1) < key.stride(2) else "blhd",
            tokens=tokens,
            kv_tokens=key.shape[0] * (page_size or 1),
            page_size=page_size,
            **problem_fields(query, key, value, self.options, self.further),
        )
        return backward_of(problem) if self.results else problem

    @functools.cached_property
    def bucket(self) -> Problem:
        """The largest problem of those that share its config and its plan."""
        return largest_in_bucket(self.problem)

    def in_words(self) -> str:
        """For a call that is no `Problem`."""
        return f"{self._shapes}, {str(self.tensors.query.dtype).removeprefix('torch.')}"

    @property
    def _shapes(self) -> str:
        query, key, value = (list(tensor.shape) for tensor in self.tensors[:3])
        return f"query {query}, key {key} and value {value}"

    def _validate_types(self, out: Any) -> None:
        pairs = zip(Tensors._fields, self.tensors, strict=True)
        named = {
            _PUBLIC_NAMES.get(name, name): tensor
            for place, (name, tensor) in enumerate(pairs)
            if tensor is not None or place < 4
        }
        named |= {} if out is None else {"out": out}
        require_tensors(named)
        for name, tensor in named.items():
            if tensor.is_nested or tensor.layout != torch.strided:
                raise UsageError(f"{name} is nested or sparse; pass its values and its offsets")
        fp8.require_dtypes(*self.tensors[:3], self.further)

    def _validate_rows(self) -> None:
        query, key, value = self.tensors[:3]
        if query.ndim != 3:
            raise UsageError(
                f"query must be [tokens, heads, dim], not {list(query.shape)}; "
                "tuner.attention takes padded batches"
            )
        if self.paged and not key.ndim == value.ndim == 4:
            raise UsageError(
                "with block_table, key and value must be [pages, page_size, kv_heads, dim], "
                f"but there are {self._shapes}"
            )
        if not self.paged and not key.ndim == value.ndim == 3:
            raise UsageError(
                f"key and value must be [tokens, kv_heads, dim], but there are {self._shapes}; "
                "for a paged cache pass block_table and seqused_k"
            )
        if key.shape[:-1] != value.shape[:-1]:
            raise UsageError(f"key and value may differ only in dim, but there are {self._shapes}")
        if query.shape[-1] != key.shape[-1]:
            raise UsageError(f"query and key must have one head_dim, but there are {self._shapes}")
        if key.shape[-2] == 0 or query.shape[1] % key.shape[-2] != 0:
            hint = "; transpose a cache whose heads come before its slots" if self.paged else ""
            raise UsageError(
                f"{key.shape[-2]} KV heads do not divide {query.shape[1]} query heads{hint}"
            )

    def _validate_indices(self) -> None:
        tensors = self.tensors
        if self.paged and tensors.key_offsets is not None:
            raise UsageError("with block_table, cu_seq_k must be None; seqused_k has the lengths")
        if self.paged and tensors.key_counts is None:
            raise UsageError("block_table needs seqused_k, the number of keys of each sequence")
        if not self.paged and tensors.key_offsets is None:
            raise UsageError("packed keys need cu_seq_k; for a paged cache pass block_table")
        if tensors.query_offsets.ndim != 1 or tensors.query_offsets.shape[0] == 0:
            given = list(tensors.query_offsets.shape)
            raise UsageError(f"cu_seq_q must be [batch + 1], from 0 to the total, not {given}")
        forms = {
            "query_offsets": ("[batch + 1]", 1, self.batch + 1),
            "key_offsets": ("[batch + 1]", 1, self.batch + 1),
            "key_counts": ("[batch]", 1, self.batch),
            "page_table": ("[batch, max_pages]", 2, self.batch),
        }
        for name, (form, rank, rows) in forms.items():
            if (tensor := getattr(tensors, name)) is None:
                continue
            if tensor.dtype != torch.int32:
                raise UsageError(f"{INDICES[name]} must be int32, not {tensor.dtype}; use .int()")
            if tensor.ndim != rank or tensor.shape[0] != rows:
                raise UsageError(
                    f"{INDICES[name]} must be {form}, not {list(tensor.shape)}; "
                    f"cu_seq_q has the offsets of {self.batch} sequences"
                )

    def _validate_tables(self) -> None:
        heads, kv_heads = self.tensors.query.shape[1], self.tensors.key.shape[-2]
        for name, tensor in self.further.items():
            if name == "sinks":
                require_table(name, tensor, {"heads": heads}, broadcasts=False)
            elif name == "slopes":
                require_table(name, tensor, {"batch": self.batch, "heads": heads})
            elif name in DESCALES:
                sizes = {"batch": self.batch, "kv_heads": kv_heads}
                require_table(_PUBLIC_NAMES[name], tensor, sizes)

    def _validate_out(self, out: Tensor) -> None:
        dtype = fp8.output_dtype(self.tensors.query)
        if out.shape != self.output_shape or out.dtype != dtype:
            raise UsageError(
                f"out must be {list(self.output_shape)} in {dtype}, "
                f"not {list(out.shape)} in {out.dtype}"
            )
        if self.needs_gradient or modes.needs_gradient([out]):
            raise UsageError("out= has no gradients; leave it out, or call under torch.no_grad()")


def readable_length(length: Any, bound: int) -> Any:
    """Programs often pass `lengths.max()` as it is. If the host cannot read that, it is `bound`."""
    if not isinstance(length, Tensor):
        return length
    return int(length) if modes.is_readable(length) else bound


def _longest(name: str, value: Any) -> int:
    """`max_q` or `max_k` as an int. One that the host would have to wait for is MAX_SIZE."""
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_floating_point():
        value = readable_length(value, MAX_SIZE)
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__") or isinstance(value, Tensor):
            raise UsageError(f"{name} must be a whole number, not {type(value).__name__}")
        value = operator.index(value)
    if not torch.compiler.is_compiling() and value < 0:
        raise UsageError(f"{name} is {value}; it must be at least the longest sequence's length")
    return value
