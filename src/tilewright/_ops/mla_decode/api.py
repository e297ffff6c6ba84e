"""Dense latent attention, and the writing of packed caches."""

import math
from typing import Any

from torch import Tensor

from tilewright._ops.mla_decode.call import Dense, Store
from tilewright._ops.mla_decode.torch_ops import dense_op, store_op


def latent_attention(
    q: Tensor,
    cache: Tensor,
    *,
    k_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    q_starts: Tensor | None = None,
    q_rotary: Tensor | None = None,
    cache_rotary: Tensor | None = None,
    q_scale: Tensor | None = None,
    cache_scale: Tensor | None = None,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Multi-head latent attention (MLA) over a paged cache, whose row is a key and in its first 512 columns a value.

    Args:
        q: `[batch, queries, heads, size]` in bfloat16, float16 or E4M3, where size is 576 or 512.
        cache: `[pages, page_size, kv_heads, size]` in q's dtype, or in E4M3 under bfloat16.
        k_lengths: int32 `[batch]`; only so many leading tokens count. By default all do.
        page_table: int32 `[batch, pages of a sequence]`. Without it, sequence i has page i.
        scale: A positive factor for the logits; `size ** -0.5` by default.
        causal: A sequence's queries are its last tokens, and each sees the keys up to its own.
        q_starts: int32 `[batch + 1]` prefix sums, which cut a packed `q` of `[total, heads, size]` into sequences.
        q_rotary, cache_rotary: The last 64 of 576 columns, where they lie apart. `q` and `cache` then have 512.
        q_scale, cache_scale: Positive float32 tensors of one element, which multiply E4M3 codes.
        sink: float32 `[heads]`. One more logit for each head, which has no value and changes the output alone.
        batch_invariant: Never split a sequence's keys, so that its bits do not depend on the rest of the batch.
        out: To be filled and returned.

    Returns:
        The output, shaped like `q` with 512 columns, in q's dtype or for E4M3 in bfloat16. With `return_lse`, also the
        natural logarithm of each softmax's denominator, in float32, as `[batch, heads, queries]` or `[heads, total]`.
        A query without keys gives 0 and +inf.
    """
    operands = q_starts, q_rotary, cache_rotary, q_scale, cache_scale, sink
    modes = bool(batch_invariant), bool(return_lse), math.inf
    results = dense_op.call(Dense(q, cache, k_lengths, page_table, scale, bool(causal), *operands, *modes, out))
    return results if return_lse else results[0]


def store_latent(rows: Tensor, cache: Tensor, slots: Tensor) -> None:
    """Quantises rows into a packed FP8 cache, for `sparse_attention`. Each scale is a power of two.

    Args:
        rows: bfloat16 `[tokens, size]`, where size is 576 or 512.
        cache: uint8, int8 or E4M3 `[pages, page_size, 1, bytes]`. A token has 656 bytes at size 576, else 584 or 528.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. A slot outside the cache, such as -1, skips
            its row. No two may name the same place.
    """
    store_op.call(Store(rows, cache, slots))
