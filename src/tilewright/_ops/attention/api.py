"""`tw.attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import LONG_QUERIES, UNBOUNDED, Call
from tilewright._ops.attention.checks import INPUT_DTYPES
from tilewright._ops.attention.dropout import draw_rng_state
from tilewright._ops.attention.mods.checks import check_covers
from tilewright._ops.attention.mods.description import describe
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.checks import as_integer, as_real, check_tensor
from tilewright._ops.errors import ArgumentError


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    mask: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    q_starts: Tensor | None = None,
    k_starts: Tensor | None = None,
    q_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    k_padding: Tensor | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    new_starts: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_positions: Tensor | None = None,
    rotary_interleaved: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    max_q_length: int | None = None,
    batch_invariant: bool = False,
    precise_sums: bool = False,
    dropout: float = 0.0,
    deterministic: bool | None = None,
    bias: Tensor | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
) -> Any:
    """softmax(scale * q @ k.T) @ v for every sequence and head.

    `q` is [batch, q_length, heads, size], `k` is [batch, k_length, kv_heads, size] and `v` is
    [batch, k_length, kv_heads, value_size]: float16, bfloat16 or float8_e4m3fn, with any strides, and sizes up to
    512. Keys and values have the queries' type, or float8. Query head n reads key head n // (heads // kv_heads).
    A sequence's queries are its last tokens: query i sits at position p = i + k_length - q_length. A query that sees
    no key gives zeros.

    Masks, which combine:
        causal: keep the keys j <= p.
        window: (left, right) keeps p - left <= j <= p + right. None leaves a side open.
        chunk: keep the keys with j // chunk == p // chunk.
        mask: booleans that broadcast to [batch, heads, q_length, k_length]. True keeps.
        mask_mod: a function (sequence, head, query, key) -> keep, as for PyTorch's FlexAttention. It counts queries and
            keys from their sequence's first, and may read tensors.
        block_mask: PyTorch's `BlockMask`, which has its own `mask_mod`.

    Scores, changed in this order:
        scale: size ** -0.5 by default.
        softcap: a score x becomes softcap * tanh(x / softcap).
        alibi_slopes: float32 [heads] or [batch, heads]; a score falls by slope * |p - j|.
        bias: floats that broadcast to [batch, heads, q_length, k_length], and are added.
        score_mod: a function (score, sequence, head, query, key) -> score.
        sink: [heads]; one more score in each row's softmax, with no value.
        q_scale, k_scale, v_scale: the true input is the stored one times this number, or times this float32 tensor,
            which broadcasts to [batch, kv_heads]. `v_scale` therefore also scales the output.

    Sequences, all given as int32 tensors on the inputs' device:
        q_starts, k_starts: [batch + 1] prefix sums. The tensors that they cut are packed as [total, heads, size].
        q_lengths, k_lengths: [batch]; only so many leading tokens count. The other queries give zeros.
        k_padding: [batch]; so many leading keys are skipped. They count towards `k_lengths`.
        cache_rows: [batch]; the row of `k` and `v`, or of `page_table`, that each sequence uses.
        page_table: [batch, pages of a sequence]; `k` and `v` are then [pages, page size, kv_heads, size].

    Appending to a cache, before attending:
        new_k, new_v: [batch, new_length, kv_heads, size], or packed and cut by `new_starts`. They are written into
            `k` and `v` behind each sequence's `k_lengths` tokens. `k_lengths` itself is left as it is.
        rotary_cos, rotary_sin: [positions, pairs]. Query t and new key t are turned by row `rotary_positions` + t,
            where `rotary_positions` is `k_lengths` by default. A pair is (x, x + pairs), or (2x, 2x + 1) with
            `rotary_interleaved`.

    Modes:
        max_q_length: a hint of the most queries in one packed sequence. A wrong one costs time, never the result.
        batch_invariant: a query's bits then depend neither on the rest of the batch nor on how its prompt was chunked.
        precise_sums: float8 queries' sums move to true float32 every 2,048 keys, as they always do beyond 16,384.

    Training: 16-bit `q`, `k` and `v` get gradients, from the output and from `lse`, unless there is a cache or a scale
    is a tensor. So do `sink`, `bias` and the tensors that `score_mod` reads.
        dropout: the probability with which a weight is dropped. It draws from PyTorch's generator.
        deterministic: whether the gradients have the same bits in every run. By default as
            `torch.use_deterministic_algorithms` says.

    Returns the output, shaped like `q` but with `value_size`, in `out` if that is given. It has the queries' dtype;
    float8 queries give bfloat16, or float16 or float8 as `out_dtype` or `out` asks. With `return_lse` the result is
    (output, lse): the natural logarithm of each softmax's denominator, in float32, as [batch, heads, q_length] or
    [heads, total], and -inf where that is zero.
    """
    left, right = _window(window, causal)
    if scale is not None:
        scale = as_real("scale", scale)
    out_scale = 1.0
    if q_scale is not None and not isinstance(q_scale, Tensor):
        scale, q_scale = _times(scale, q, as_real("q_scale", q_scale)), None
    if k_scale is not None and not isinstance(k_scale, Tensor):
        scale, k_scale = _times(scale, q, as_real("k_scale", k_scale)), None
    if v_scale is not None and not isinstance(v_scale, Tensor):
        out_scale, v_scale = as_real("v_scale", v_scale), None
    if chunk is not None and (chunk := as_integer("chunk", chunk)) < 1:
        raise ArgumentError("chunk", f"must be positive, not {chunk}")
    if out_dtype is None and isinstance(out, Tensor) and isinstance(q, Tensor) and q.dtype == torch.float8_e4m3fn:
        out_dtype = check_tensor("out", out, INPUT_DTYPES).dtype
    softcap = 0.0 if softcap is None else as_real("softcap", softcap)
    if max_q_length is not None and (max_q_length := as_integer("max_q_length", max_q_length)) < 0:
        raise ArgumentError("max_q_length", f"must not be negative, but is {max_q_length}")
    rng_state = None
    if type(dropout) is not float:
        dropout = as_real("dropout", dropout)
    if dropout and isinstance(q, Tensor):
        rng_state = draw_rng_state(q)
    mods, captured = "", None
    if bias is not None or score_mod is not None or mask_mod is not None or block_mask is not None:
        mods, captured = describe(
            check_tensor("q", q, (*INPUT_DTYPES, torch.float32)), score_mod, mask_mod, block_mask, bias
        )
        if block_mask is not None and all(x is None for x in (q_lengths, k_lengths, k_padding, page_table)):
            check_covers(block_mask, q, k)
    call = Call(
        q, k, v, scale, left, right, chunk or 0, softcap, out_scale, out_dtype, bool(return_lse), -torch.inf, 0,
        mask, alibi_slopes, sink, q_scale, k_scale, v_scale,
        q_starts, k_starts, q_lengths, k_lengths, k_padding, cache_rows, page_table,
        min(max_q_length, LONG_QUERIES) if max_q_length else 0, bool(batch_invariant), bool(precise_sums), out,
        new_k, new_v, new_starts, rotary_cos, rotary_sin, rotary_positions, bool(rotary_interleaved),
        True, None, dropout, rng_state, None if deterministic is None else bool(deterministic), False, mods, captured,
    )  # fmt: skip
    result = attention_op.call(call)
    return result if return_lse else result[0]


def _window(window: tuple[int | None, int | None] | None, causal: bool) -> tuple[int, int]:
    if not isinstance(causal, bool):
        raise ArgumentError("causal", f"must be a bool, not {type(causal).__name__}")
    if window is None:
        return UNBOUNDED, 0 if causal else UNBOUNDED
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ArgumentError("window", f"must be a pair (left, right), not {window!r}")
    if any(side is not None and as_integer("window", side) < 0 for side in window):
        raise ArgumentError("window", f"must not be negative, but is {window!r}; None leaves a side open")
    left, right = (UNBOUNDED if side is None else as_integer("window", side) for side in window)
    return left, 0 if causal else right


def _times(scale: float | None, q: Tensor, factor: float) -> float:
    """The scale of the scores, with one more factor. A bad `q` is left for the checks to name."""
    if scale is None:
        scale = max(1, q.shape[-1]) ** -0.5 if isinstance(q, Tensor) and q.dim() else 1.0
    return scale * factor
