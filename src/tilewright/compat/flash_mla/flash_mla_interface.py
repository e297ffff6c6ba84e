"""FlashMLA's functions, with the arguments that vLLM's and SGLang's builds add to them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._ops.checks import check_shape, check_tensor
from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.mla.call import Call
from tilewright._ops.mla.torch_ops import sparse_op
from tilewright._ops.mla_decode.call import E4M3, Dense, Sparse
from tilewright._ops.mla_decode.torch_ops import dense_op, packed_op
from tilewright.compat._hooks.drop_in import NotOffered, not_offered, replaces, since

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]
__getattr__ = not_offered(__name__)

_THEIR_NAMES = {"scale": "sm_scale", "sink": "attn_sink", "lengths": "topk_length"}
_DECODING_NAMES = _THEIR_NAMES | {
    "scale": "softmax_scale",
    "cache": "k_cache",
    "kv": "k_cache",
    "k_lengths": "cache_seqlens",
    "page_table": "block_table",
    "q_scale": "descale_q",
    "cache_scale": "descale_k",
    "extra_kv": "extra_k_cache",
    "extra_indices": "extra_indices_in_kvcache",
    "extra_lengths": "extra_topk_length",
}
_TOKEN_BYTES = {"V32": 656, "V32_NO_ROPE": 528, "V4": 584}  # by SGLang's `kv_format`
_SCHEDULE_WIDTH = 8  # of upstream's table, which callers copy into buffers of their own


@replaces
@since("attn_sink")
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = HEAD_DIM_V,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`tilewright.sparse_attention` under FlashMLA's names. Returns `out`, `max_logits` and `lse`.

    The last two are natural logarithms by default, in base 2 if `return_log2_lse` is True, and None if it is False.
    `use_legacy` picks among FlashMLA's own kernels, and has no effect here.
    """
    if d_v != HEAD_DIM_V:
        raise ArgumentError("d_v", f"must be {HEAD_DIM_V}, not {d_v!r}")
    try:
        out, max_logits, lse = sparse_op.call(
            Call(q, kv, indices, sm_scale, topk_length, attn_sink, out, bool(return_log2_lse))
        )
    except ArgumentError as error:
        raise renamed(error, _THEIR_NAMES) from None
    return (out, None, None) if return_log2_lse is False else (out, max_logits, lse)


@dataclass
class FlashMLASchedMeta:
    """Upstream keeps a schedule here. Our kernels schedule themselves, so they neither read nor write it."""

    have_initialized: bool = False
    config: Any = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


# The next three are not marked: where the real library is installed, the calls that it keeps need its own metadata.
def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """As upstream, it ignores its arguments."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """SGLang's tables of a schedule, as zeros: one row of parts, and `batch + 1` counts of splits."""
    check_shape("seqlens_k", check_tensor("seqlens_k", seqlens_k, (torch.int32,)), ("batch",))
    return seqlens_k.new_zeros(1, _SCHEDULE_WIDTH), seqlens_k.new_zeros(len(seqlens_k) + 1)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """`get_mla_decoding_metadata` under vLLM's name."""
    try:
        return get_mla_decoding_metadata(cache_seqlens, num_q_tokens_per_head_k, num_heads_k)
    except ArgumentError as error:
        raise renamed(error, {"seqlens_k": "cache_seqlens"}) from None


@replaces
@since("attn_sink")
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`tilewright.latent_attention`, or with `indices` `tilewright.sparse_attention` on a packed cache.

    `q` is `[batch, queries, heads, size]`. Returns `out`, and `lse` as `[batch, heads, queries]`.
    """
    if head_dim_v != HEAD_DIM_V:
        raise ArgumentError("head_dim_v", f"must be {HEAD_DIM_V}, not {head_dim_v!r}")
    if num_splits is not None:
        raise ArgumentError("num_splits", "must be None")
    extra, is_invariant = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length), bool(enable_batch_invariant)
    try:
        if indices is not None:
            _check_sparse(k_cache, causal, is_fp8_kvcache, kv_format)
            _refuse("with indices", descale_q=descale_q, descale_k=descale_k)
            scale = _default_scale(q) if softmax_scale is None else softmax_scale
            sparse = Sparse(q, k_cache, indices, scale, topk_length, attn_sink, *extra, is_invariant, True, out)
            out, _, lse = packed_op.call(sparse)
            return out, lse
        _refuse("without indices", extra_kv=extra[0], extra_indices=extra[1], extra_lengths=extra[2])
        _refuse("without indices", lengths=topk_length, kv_format=kv_format)
        if is_fp8_kvcache:
            check_tensor("cache", k_cache, (E4M3,))
        if block_table is None or cache_seqlens is None:
            raise ArgumentError("page_table" if block_table is None else "k_lengths", "is needed without indices")
        dense = Dense(
            q, k_cache, cache_seqlens, block_table, softmax_scale, bool(causal), None, None, None,
            descale_q, descale_k, attn_sink, is_invariant, True, math.inf, out,
        )  # fmt: skip
        return dense_op.call(dense)
    except ArgumentError as error:
        raise renamed(error, _DECODING_NAMES) from None


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor | None,
    num_splits: Tensor | None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """vLLM's name for dense decoding in E4M3. The output is bfloat16."""
    return flash_mla_with_kvcache(
        q, k_cache, block_table, cache_seqlens, head_dim_v, None, None, softmax_scale, causal, True,
        descale_q=descale_q, descale_k=descale_k,
    )  # fmt: skip


def _default_scale(q: Tensor) -> float:
    """A `q` of any other size is refused by the operation."""
    return (512 if isinstance(q, Tensor) and q.shape[-1:] == (512,) else 576) ** -0.5


def _refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ArgumentError(name, f"must be None {reason}")


def _check_sparse(k_cache: Tensor, causal: bool, is_fp8_kvcache: bool | None, kv_format: str | None) -> None:
    if causal:
        raise ArgumentError("causal", "must be False with indices")
    if is_fp8_kvcache is not None and not is_fp8_kvcache:
        raise ArgumentError("is_fp8_kvcache", "must be True with indices")
    size = k_cache.shape[-1] if isinstance(k_cache, Tensor) and k_cache.dim() else None
    if kv_format is None:
        if size == _TOKEN_BYTES["V32_NO_ROPE"]:  # the same size in another layout
            raise NotOffered("V4.1's cache, which is what 528 bytes a token mean without kv_format='V32_NO_ROPE',")
    elif kv_format not in _TOKEN_BYTES:
        raise NotOffered(f"kv_format={kv_format!r}")
    elif size != _TOKEN_BYTES[kv_format]:
        raise ArgumentError("kv", f"must have {_TOKEN_BYTES[kv_format]} bytes a token as {kv_format}, not {size}")
