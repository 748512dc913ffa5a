"""A kernel bound to a whole bucket of calls. Each launch takes its sizes from its tensors."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from tuner.backends.arguments import Arguments, Fill, View
from tuner.core.problem import round_up
from tuner.jit.kernel import Kernel, allocator, new_view
from tuner.operations.inputs import has_kernel_rows, torch_dtype
from tuner.operations.operands import Layout, Operand
from tuner.runtime.ragged.call import RaggedCall, Results, Tensors

# Takes the values of a `Tensors`, then `out` or the values of a `Results`, then max_q and max_k.
Route = Callable[..., Any]
_Change = Callable[[Tensor], Tensor]


def forward_route(kernel: Kernel, call: RaggedCall, out: Tensor | None) -> Route:
    problem, named = call.problem, call.tensors._asdict()
    changes, width = _changes(kernel, call, named), kernel.variant.v_head_dim
    if out is not None and (width != problem.v_head_dim or not _is_writable(out, call)):
        return into_out(forward_route(kernel, call, None))
    launch, workspace = _prepare(kernel, call, named)
    stream, heads, return_lse = kernel.backend.stream, problem.heads, call.options.return_lse
    new, dtype = allocator(call.tensors.query.device), torch_dtype(kernel.variant.element)
    strides = (heads * width, width, 1)

    def route(tensors: tuple[Any, ...], output: Any, _max_q: int, _max_k: int) -> Any:
        tokens = tensors[0].shape[0]
        if output is None:
            output = new((tokens, heads, width), strides, dtype)
        else:
            _increment_version((output,))  # autograd may hold its earlier values
        lse = new((heads, tokens), (tokens, 1), torch.float32) if return_lse else None
        launch(stream(), *tensors, output, lse, workspace and workspace())
        return (output, lse) if return_lse else output

    if not changes:
        return route
    copies_cache = call.paged and bool(changes.keys() & {1, 2})

    def conforming(tensors: tuple[Any, ...], *others: Any) -> Any:
        result = route(_changed(_in_use(tensors) if copies_cache else tensors, changes), *others)
        if width == problem.v_head_dim:
            return result
        output = (result[0] if return_lse else result)[..., : problem.v_head_dim].contiguous()
        return (output, result[1]) if return_lse else output

    return conforming


def backward_route(kernel: Kernel, call: RaggedCall) -> Route:
    """It gives the gradients of query, key and value."""
    assert call.results
    named = call.tensors._asdict() | call.results._asdict()
    changes, (launch, workspace) = _changes(kernel, call, named), _prepare(kernel, call, named)
    new, stream = allocator(call.tensors.query.device), kernel.backend.stream
    widths, scale = [rows.shape[-1] for rows in call.tensors[:3]], call.scale

    def dense_like(rows: Tensor) -> Tensor:
        _, heads, width = shape = tuple(rows.shape)
        return new(shape, (heads * width, width, 1), rows.dtype)

    def route(tensors: tuple[Any, ...], results: Results, _max_q: int, _max_k: int) -> list[Tensor]:
        read = _changed((*tensors, *results), changes)
        found = [dense_like(rows) for rows in read[:3]]
        launch(stream(), *read, *found, workspace and workspace())
        if not changes:
            return found
        # Under a scale of 0 or less the kernel saw the query times the scale's sign.
        found[0] = found[0] if scale > 0 else found[0] * (-1 if scale else 0)
        return [rows[..., :width].contiguous() for rows, width in zip(found, widths, strict=True)]

    return route


def into_out(route: Route) -> Route:
    """Wraps a forward route that cannot write to `out` itself."""

    def copying(tensors: tuple[Any, ...], out: Tensor, max_q: int, max_k: int) -> Any:
        result = route(tensors, None, max_q, max_k)
        if isinstance(result, Tensor):
            return out.copy_(result)
        return out.copy_(result[0]), result[1]

    return copying


def _is_writable(out: Tensor, call: RaggedCall) -> bool:
    """False too where it is an input, which other blocks would still be reading."""
    is_input = any(out.data_ptr() == rows.data_ptr() for rows in call.tensors[:3])
    steps = zip(out.shape[:2], out.stride(), strict=False)
    repeats = any(size > 1 and stride < out.shape[2] for size, stride in steps)
    return has_kernel_rows(out) and not (is_input or repeats)


def _prepare(
    kernel: Kernel, call: RaggedCall, read: Mapping[str, Any]
) -> tuple[Callable[..., None], Callable[[], Tensor] | None]:
    """The launcher, which takes `read`, the results and a workspace, and what allocates that."""
    problem = call.bucket
    ranks = tuple([(name, None if t is None else t.ndim) for name, t in read.items()])
    fields = _fields(kernel, ranks, problem.page_size)
    views: dict[str, View | None] = dict.fromkeys(fields.pointers)
    for operand, element_bytes in fields.rows:
        views[operand.name] = new_view(operand, problem, element_bytes, heads_inside=True)
    scale, plan = abs(float(call.scale)) or 1.0, kernel.plan(problem)
    struct = kernel.family.operation.arguments
    arguments = Arguments(struct, problem, scale, views, fields.fills, fields.varying)
    new, size = allocator(call.tensors.query.device), plan.workspace_bytes
    workspace = partial(new, (size,), (1,), torch.uint8) if size else None
    return kernel.backend.prepare(kernel.module, plan, arguments), workspace


@dataclass(frozen=True)
class _Fields:
    """What all the buckets of one kind of call have in common in the argument struct."""

    pointers: tuple[str, ...]  # in the order that the launcher takes them
    rows: tuple[tuple[Operand, int], ...]  # with the bytes of an element
    fills: tuple[Fill, ...]
    varying: Mapping[str, tuple[int, str]]  # as `Arguments` has it


@lru_cache(maxsize=256)
def _fields(kernel: Kernel, read: tuple[tuple[str, int | None], ...], page_size: int) -> _Fields:
    """`read` has the name and the rank of each tensor that is read, or None if it is absent."""
    operands = {o.name: o for o in (*kernel.family.operation.read, *kernel.written)}
    ranks = dict(read) | dict.fromkeys(operand.name for operand in kernel.written)
    rows, fills, varying = [], list(_size_fills(page_size)), {}
    for name, rank in ranks.items():
        operand = operands[name]
        element = operand.element(kernel.variant)
        if element and operand.layout is Layout.ROWS:
            rows.append((operand, element.bytes))
            varying[name], axes = _row_axes(operand, page_size)
            fills += [Fill(f"{name}_strides", name, axis, item) for item, axis in axes.items()]
        elif rank is not None and operand.layout is Layout.STRIDED:
            first = 2 - rank  # a table broadcasts along the axes that it lacks
            fills += [Fill(f"{name}_strides", name, axis, first + axis) for axis in range(rank)]
    return _Fields((*ranks, "workspace"), tuple(rows), tuple(fills), varying)


def _size_fills(page_size: int) -> Iterator[Fill]:
    yield Fill("tokens", "query", 0)
    yield Fill("batch", "query_offsets", 0, addend=-1)
    yield Fill("kv_tokens", "key", 0, factor=page_size or 1)
    if page_size:
        yield Fill("pages", "key", 0)
        yield from (Fill("page_table_sizes", "page_table", axis, axis) for axis in (0, 1))


def _row_axes(operand: Operand, page_size: int) -> tuple[tuple[int, str], dict[int, int]]:
    """As `Arguments.varying` has it, and the caller's axis for each of the kernel's strides."""
    if "q_len" in operand.axes:
        return (2, "tokens"), {1: 1, 2: 0}
    if page_size:
        return (0, "pages"), {0: 0, 1: 2, 2: 1}
    return (2, "kv_tokens"), {1: 1, 2: 0}


def _changes(kernel: Kernel, call: RaggedCall, read: Mapping[str, Any]) -> dict[int, _Change]:
    """For the place of each tensor that a kernel cannot read as it is, what copies it."""
    operands = {operand.name: operand for operand in kernel.family.operation.read}
    step, changes = call.problem.head_step, dict[int, _Change]()
    for place, (name, tensor) in enumerate(read.items()):
        if tensor is None:
            continue
        operand = operands[name]
        element = operand.element(kernel.variant)
        assert element
        if operand.layout is Layout.ROWS:
            width = round_up(tensor.shape[-1], step)
            if width != tensor.shape[-1] or not has_kernel_rows(tensor):
                changes[place] = partial(_padded, width)
        elif tensor.dtype != torch_dtype(element):
            changes[place] = partial(_dense, torch_dtype(element))
        elif operand.layout is Layout.CONTIGUOUS and (
            tensor.ndim > 1 or not tensor.is_contiguous()
        ):
            changes[place] = Tensor.contiguous  # a bucket does not tell a matrix's strides apart
    if call.scale <= 0:
        changes[0] = partial(_signed, -1 if call.scale else 0, kernel.variant.head_dim)
    return changes


def _changed(tensors: tuple[Any, ...], changes: Mapping[int, _Change]) -> tuple[Any, ...]:
    changed = list(tensors)
    for place, change in changes.items():
        changed[place] = change(changed[place])
    return tuple(changed)


def _in_use(values: tuple[Any, ...]) -> Tensors:
    """With only the pages that the table names, if those are fewer: a cache can fill the card."""
    tensors = Tensors(*values)
    table, pages = tensors.page_table, tensors.key.shape[0]
    if table.numel() >= pages:
        return tensors
    named = table.flatten().clamp(0, pages - 1)
    places = torch.arange(table.numel(), dtype=table.dtype, device=table.device).view(table.shape)
    return tensors._replace(key=tensors.key[named], value=tensors.value[named], page_table=places)


def _padded(width: int, rows: Tensor) -> Tensor:
    copy = rows.new_zeros(*rows.shape[:-1], width)
    copy[..., : rows.shape[-1]] = rows
    return copy


def _signed(sign: int, width: int, query: Tensor) -> Tensor:
    return _padded(width, query).mul_(sign)


def _dense(dtype: torch.dtype, table: Tensor) -> Tensor:
    return table.to(dtype).contiguous()
