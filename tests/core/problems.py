"""Small random problems, and their bands worked out pair by pair from the documented meaning."""

from hypothesis import strategies as st

from tuner.core.problem import Problem

_reaches = st.none() | st.integers(0, 14)
problems = st.builds(
    Problem,
    batch=st.integers(1, 2),
    heads=st.just(4),
    kv_heads=st.sampled_from([1, 2, 4]),
    q_len=st.integers(1, 12),
    kv_len=st.integers(1, 12),
    head_dim=st.sampled_from([3, 8]),
    v_head_dim=st.sampled_from([5, 8]),
    dtype=st.sampled_from(["fp16", "bf16", "fp32"]),
    causal=st.booleans(),
    align=st.sampled_from(["top_left", "bottom_right"]),
    mask=st.sampled_from(["none", "bias", "bool"]),
    mask_shape=st.sampled_from(["bhqk", "b11k", "11qk", "1hq1"]),
    window_left=_reaches,
    window_right=_reaches,
    softcap=st.sampled_from([None, 1.5]),
    layout=st.sampled_from(["blhd", "bhld"]),
)


def visible(problem):
    """The set of (query, key) pairs that attend."""

    def sees(query, key):
        diagonal = query + (problem.kv_len - problem.q_len) * (problem.align == "bottom_right")
        return not (
            (problem.causal and key > diagonal)
            or (problem.window_left is not None and key < diagonal - problem.window_left)
            or (problem.window_right is not None and key > diagonal + problem.window_right)
        )

    return {(i, j) for i in range(problem.q_len) for j in range(problem.kv_len) if sees(i, j)}
