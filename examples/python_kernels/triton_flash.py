"""Flash attention in Triton. A program takes BLOCK_M query rows, and BLOCK_N keys a step."""

import math

import triton
import triton.language as tl


@triton.jit
def _steps(
    sums, total, maximum, q, keys, values, key_stride, value_stride, first, end, last_seen, factor,
    BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Folds the keys from `first` to `end` into the running softmax."""
    for start in range(first, end, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        offsets = columns[:, None].to(tl.int64)
        if MASKED:
            k = tl.load(keys + offsets * key_stride, columns[:, None] < end, 0.0)
            v = tl.load(values + offsets * value_stride, columns[:, None] < end, 0.0)
        else:
            k = tl.load(keys + offsets * key_stride)
            v = tl.load(values + offsets * value_stride)
        scores = tl.dot(q, tl.trans(k)) * factor
        if MASKED:
            scores = tl.where(columns[None, :] <= last_seen[:, None], scores, -float("inf"))
        highest = tl.maximum(maximum, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - highest[:, None]), tl.exp2(maximum - highest)
        total = total * shrink + tl.sum(weights, 1)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None])
        maximum = highest
    return sums, total, maximum


# Otherwise each config would be compiled again for several of the check's awkward sizes.
@triton.jit(do_not_specialize=["heads", "group", "q_len", "kv_len", "reach"])
def flash(
    query, key, value, output,
    q_batch, q_head, q_row, k_batch, k_head, k_row, v_batch, v_head, v_row,
    heads, group, q_len, kv_len, reach, factor,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Query i sees the keys up to i + reach."""
    blocks = tl.cdiv(q_len, BLOCK_M)
    first_row, pair = tl.program_id(0) % blocks * BLOCK_M, (tl.program_id(0) // blocks).to(tl.int64)
    batch, head = pair // heads, pair % heads
    rows, dims = first_row + tl.arange(0, BLOCK_M), tl.arange(0, DIM)[None, :]
    offsets, present = rows[:, None].to(tl.int64), rows[:, None] < q_len
    q = tl.load(query + batch * q_batch + head * q_head + offsets * q_row + dims, present, 0.0)
    keys = key + batch * k_batch + head // group * k_head + dims
    values = value + batch * v_batch + head // group * v_head + dims

    sums, total = tl.zeros((BLOCK_M, DIM), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    maximum = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    last_seen = tl.minimum(rows + reach, kv_len - 1)
    seen_by_all = tl.minimum(first_row + reach + 1, kv_len) // BLOCK_N * BLOCK_N
    end = tl.minimum(first_row + reach + BLOCK_M, kv_len)
    sums, total, maximum = _steps(
        sums, total, maximum, q, keys, values, k_row, v_row, 0, seen_by_all, last_seen, factor,
        BLOCK_N, False,
    )  # fmt: skip
    sums, total, maximum = _steps(
        sums, total, maximum, q, keys, values, k_row, v_row, seen_by_all, end, last_seen, factor,
        BLOCK_N, True,
    )  # fmt: skip
    tl.store(output + (pair * q_len + offsets) * DIM + dims, sums / total[:, None], present)


def launch(kernel, query, key, value, is_causal, scale, **settings):
    batch, heads, q_len, dim = query.shape
    _, kv_heads, kv_len, _ = key.shape
    output = query.new_empty(query.shape)
    kernel[lambda meta: (batch * heads * triton.cdiv(q_len, meta["BLOCK_M"]),)](
        *(query, key, value, output, *query.stride()[:3], *key.stride()[:3], *value.stride()[:3]),
        *(heads, heads // kv_heads, q_len, kv_len, 0 if is_causal else kv_len),
        scale * math.log2(math.e),
        DIM=dim,
        **settings,
    )
    return output


def attention(query, key, value, *, config, is_causal, scale, enable_gqa):
    return launch(flash, query, key, value, is_causal, scale, **config)
