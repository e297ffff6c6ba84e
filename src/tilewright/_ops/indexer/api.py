"""DeepSeek's lightning indexer, which chooses the keys for sparse attention."""

import torch
from torch import Tensor

from tilewright._ops.checks import as_integer
from tilewright._ops.indexer.call import ScoresCall, TopKCall
from tilewright._ops.indexer.torch_ops import scores_op, topk_op


def index_scores(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    *,
    ends: Tensor,
    k_scale: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    width: int | None = None,
    clean: bool = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`k_scale[j] * sum over h of weights[i, h] * relu(q[i, h] . k[j])`, for each key j that query i sees.

    Args:
        q: float8_e4m3fn `[queries, heads, head_dim]`, or with a page table `[batch, queries, heads, head_dim]`.
        k: float8_e4m3fn `[keys, head_dim]`. With a page table, the uint8 cache `[pages, page_size, 1, head_dim + 4]`,
            in which a page holds all its keys and then their float32 scales.
        weights: float32 `[rows, heads]`, with a row for each query of each sequence.
        ends: int32 `[queries]` or `[batch, queries]`. A query sees the keys from its start up to its end.
        k_scale: float32 `[keys]`, 1 by default.
        starts: Like `ends`, 0 by default. Both are clamped to the keys that exist.
        page_table: int32 `[batch, pages]`. A page that the cache lacks holds zeros.
        width: The result's columns, by default one for each key that a sequence can have. Later keys are left out.
        clean: Whether the columns past a query's last key get -inf. Otherwise they are not written.
        out: `[rows, width]`, to be filled and returned.
        out_dtype: float32 (the default), bfloat16 or float16.

    Returns:
        `[rows, width]`, with key j in column `j - start`. Its rows may be padded.
    """
    width = None if width is None else as_integer("width", width)
    call = ScoresCall(q, k, weights, ends, k_scale, starts, page_table, width, out, out_dtype, bool(clean))
    return scores_op.call(call)[0]


def top_indices(
    scores: Tensor,
    count: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Where the `count` largest scores of each row are. Ties go to the lower column, and NaN is the largest of all.

    Args:
        scores: float32, bfloat16 or float16 `[rows, width]`.
        count: How many to take from each row.
        starts: int32 `[rows]`, 0 by default. Only the columns from a row's start up to its end take part.
        ends: int32 `[rows]`, `width` by default. Both are clamped to the row.
        page_table: int32 `[batch, pages]`, each row of which serves `rows // batch` neighbouring rows of scores.
            Position p then becomes the slot `page_table[p // page_size] * page_size + p % page_size`, or -1 if the
            table names none.
        page_size: The tokens in a page.
        out: int32 `[rows, count]`, to be filled and returned.

    Returns:
        int32 `[rows, count]`: the positions `column - start` in ascending order, and then -1 if the range is shorter.
    """
    page_size = None if page_size is None else as_integer("page_size", page_size)
    return topk_op.call(TopKCall(scores, as_integer("count", count), starts, ends, page_table, page_size, out))[0]
