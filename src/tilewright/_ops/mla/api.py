"""Sparse latent attention: each query attends to the rows of one cache that its indices name."""

from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright._ops.mla.call import Call
from tilewright._ops.mla.torch_ops import sparse_op
from tilewright._ops.mla_decode.call import Sparse
from tilewright._ops.mla_decode.packed import BYTE_DTYPES
from tilewright._ops.mla_decode.torch_ops import packed_op


def sparse_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float,
    lengths: Tensor | None = None,
    sink: Tensor | None = None,
    out: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention of each query over the rows of `kv` that its `indices` name, as in DeepSeek's sparse MLA.

    A row of `kv` is the key, and its first 512 columns are the value. All heads of a query share its indices.

    Args:
        q: bfloat16 `[queries, heads, size]`, where size is 512 or 576.
        kv: bfloat16 `[rows, 1, size]`; or a packed FP8 cache as `store_latent` writes it, whose rows are
            numbered `page * page_size + offset`.
        indices: int32 `[queries, 1, topk]`. A slot whose index is not a row of `kv` is skipped.
        scale: A positive factor for the logits.
        lengths: int32 `[queries]`. Query i skips its slots from `lengths[i]` on.
        sink: float32 `[heads]`. One more logit for each head, which has no value and changes `out` alone.
        out: bfloat16 `[queries, heads, 512]`, to be filled and returned.
        extra_kv, extra_indices, extra_lengths: A second packed cache of the same format, under the same softmax.

    Returns:
        `out`, and the float32 `[queries, heads]` tensors `max_logits` and `lse` (a natural logarithm). For a query
        with no live slot they hold 0, -inf and +inf. With a bfloat16 `kv`, `out` and `lse` have gradients, for `q`,
        `kv` and `sink`.
    """
    if getattr(kv, "dtype", None) in BYTE_DTYPES:
        extra = extra_kv, extra_indices, extra_lengths
        return packed_op.call(Sparse(q, kv, indices, scale, lengths, sink, *extra, False, False, out))
    if extra_kv is not None or extra_indices is not None or extra_lengths is not None:
        raise ArgumentError("kv", "must be a packed FP8 cache, for there to be a second one")
    return sparse_op.call(Call(q, kv, indices, scale, lengths, sink, out))
