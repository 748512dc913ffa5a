"""Under `torch.compile` a call is one opaque operator, which picks its kernel when it runs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import tuner.runtime.operators  # noqa: F401 - it defines `torch.ops.attention_tuner`
from tuner.runtime import back_ends, catalog, fp8, modes
from tuner.runtime.call import Call, Result
from tuner.runtime.fallback import by_pytorch
from tuner.runtime.options import Options, without_causal_bias
from tuner.runtime.selection import require_kernel_name
from tuner.runtime.serving import serve
from tuner.runtime.tensors import PLAIN_TYPES
from tuner.store.cache import cache_key


def traced(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: Options,
    pytorch_only: bool = False,
    /,
    **further: Tensor,
) -> Result:
    """What a tracer runs in place of `attention`.

    With `pytorch_only`, PyTorch serves a call with dropout whatever the lookup files say.
    """
    mask, options = without_causal_bias(mask, options)
    query, key, value, mask = modes.autocast(query, key, value, mask)
    call = Call.parse(query, key, value, mask, options, **further)
    options = call.options
    if options.dropout_p or call.nested or call.needs_gradient or modes.mapping():
        require_kernel_name(options.kernel)
        if _may_train_through_kernels(call):
            # Reading the files' key guards on it, so no two graphs in use chose by different files.
            choice_key = _settings() + catalog.files_key
            arguments = (pytorch_only, query, key, value, mask, *pack_extended(options, further))
            output, lse = torch.ops.attention_tuner.trained_attention(choice_key, *arguments)
            return (output, lse) if options.return_lse else output
        with torch.autocast(query.device.type, enabled=False):
            return by_pytorch(call)
    # A scale or a cap that is known only at run time travels with the further tensors.
    numbers = {"scale": options.scale, "softcap": options.softcap}
    others = {**further, **{name: n for name, n in numbers.items() if isinstance(n, Tensor)}}
    scale, softcap = (None if name in others else n for name, n in numbers.items())
    arguments = (query, key, value, mask, *pack(options._replace(scale=scale, softcap=softcap)))
    block = _compiled_block()
    if others or block is not None:
        extensions = (block, " ".join(others), list(others.values()))
        output, lse = torch.ops.attention_tuner.extended_attention(*arguments, *extensions)
    else:
        output, lse = torch.ops.attention_tuner.attention(*arguments)
    return (output, lse) if options.return_lse else output


def run(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    options, further, block = unpack(*arguments)
    with modes.without_autocast():
        if block is None:
            result = serve(query, key, value, mask, options, False, further, compiled=True)
        else:
            with back_ends.limited_to(block.split()):
                result = serve(query, key, value, mask, options, False, further, compiled=True)
    return as_described(result, query)


def describe(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *arguments: Any
) -> tuple[Tensor, Tensor]:
    options, _, _ = unpack(*arguments)
    outer = Call(query, key, value, mask, options).outer_shape
    q_len, width, dtype = query.shape[-2], value.shape[-1], fp8.output_dtype(query)
    if _heads_inside(query, len(outer) + 2):
        output = query.new_empty(outer[0], q_len, outer[1], width, dtype=dtype).transpose(1, 2)
    else:
        output = query.new_empty(*outer, q_len, width, dtype=dtype)
    if not options.return_lse:
        return output, query.new_empty(0, dtype=torch.float32)
    dtype = torch.promote_types(dtype, torch.float32)
    return output, query.new_empty(*outer, q_len, dtype=dtype)


def retrace(
    operator: Callable[..., tuple[Tensor, Tensor]],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *arguments: Any,
) -> tuple[Tensor, Tensor]:
    """ONNX has no such operator and it has no gradient, so for those it becomes PyTorch's own."""
    options, further, _ = unpack(*arguments)
    call = Call(query, key, value, mask, options, further)
    if modes.exporting_onnx() or call.needs_gradient:
        with modes.without_autocast():
            return as_described(by_pytorch(call), query)
    with torch._C._AutoDispatchBelowAutograd():
        return operator(query, key, value, mask, *arguments)


def pack(options: Options) -> tuple[Any, ...]:
    """As the operators take them, after the tensors."""
    return (
        *(options.is_causal, options.scale, options.enable_gqa, options.align),
        *(*(options.window or (None, None)), options.softcap, options.return_lse, options.kernel),
    )


def pack_extended(options: Options, further: Mapping[str, Tensor]) -> tuple[Any, ...]:
    return *pack(options), None, " ".join(further), list(further.values()), options.dropout_p


def unpack(
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    align: str,
    left: int | None,
    right: int | None,
    softcap: float | None,
    return_lse: bool,
    kernel: str | None,
    block: str | None = None,
    names: str = "",
    others: Sequence[Tensor] = (),
    dropout_p: float = 0.0,
) -> tuple[Options, dict[str, Tensor], str | None]:
    """The options, the further tensors and the block, from the arguments of either operator."""
    further = dict(zip(names.split(), others, strict=True)) if others else {}
    options = Options(
        *(dropout_p, is_causal, further.pop("scale", scale), enable_gqa, align, (left, right)),
        *(further.pop("softcap", softcap), return_lse, kernel),
    )
    return options, further, block


def as_described(result: Result, query: Tensor) -> tuple[Tensor, Tensor]:
    """The compiler has planned on the strides that `describe` promised, whoever served."""
    if isinstance(result, Tensor):
        result = result, query.new_empty(0, dtype=torch.float32)
    output, lse = result
    return laid_out(output, query), lse.contiguous()


def laid_out(rows: Tensor, query: Tensor) -> Tensor:
    if not _heads_inside(query, rows.ndim):
        return rows.contiguous()
    return rows.transpose(1, 2).contiguous().transpose(1, 2)


def _heads_inside(query: Tensor, output_rank: int) -> bool:
    return query.ndim == output_rank == 4 and query.stride(1) < query.stride(2)


def _may_train_through_kernels(call: Call) -> bool:
    """An exported program has PyTorch's attention, and so its gradients wherever it is loaded."""
    if call.options.tensors or call.nested or modes.mapping():
        return False
    compiling = torch.compiler.is_dynamo_compiling() and not _is_exporting()
    return compiling and all(type(tensor) in PLAIN_TYPES for tensor in call.tensors)


def _is_exporting() -> bool:
    """Where PyTorch 2.11's dynamo traces PyTorch's own function, the answer is always True."""
    return torch.compiler.is_exporting()


def _settings() -> str:
    """What decides between us and PyTorch, apart from the call and the lookup files."""
    catalog.read_once()
    return cache_key(back_ends.enabled(), torch.get_num_threads())


def _compiled_block() -> str | None:
    """The back ends of the `sdpa_kernel` block that the compiled code itself has opened, if any.

    Such a block is gone from the finished graph, so the operator has to carry it. One that is open
    around the compiled code must not be kept: the operator sees it for as long as it lasts.
    """
    if torch.compiler.is_dynamo_compiling():
        return _open_block()
    return None


def _open_block() -> str | None:
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.ctx_manager import SDPAKernelVariable

    # Dynamo notes how to leave each block that it enters, and clears the note when it has left.
    hooks = InstructionTranslator.current_tx().output.cleanup_hooks
    blocks = [getattr(hook, "__self__", None) for hook in hooks]
    is_open = any(isinstance(block, SDPAKernelVariable) and block.cleanup_fn for block in blocks)
    return " ".join(back_ends.enabled()) if is_open else None


# Dynamo runs these and does not trace them. So would `assume_constant_result`, which imports it.
_open_block._dynamo_marked_constant = True  # type: ignore[attr-defined]
_settings._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
