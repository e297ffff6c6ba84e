"""DeepGEMM's MQA logits, which are the scores of the lightning indexer."""

import torch
from torch import Tensor

from tilewright._ops.checks import as_integer, check_shape, check_tensor
from tilewright._ops.errors import ArgumentError, renamed
from tilewright._ops.indexer.call import ScoresCall
from tilewright._ops.indexer.torch_ops import scores_op
from tilewright.compat._hooks.drop_in import NotOffered, replaces

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_paged_mqa_logits_metadata",
]

_PREFILL_NAMES = {
    "k": "kv[0]",
    "k_scale": "kv[1]",
    "starts": "cu_seq_len_k_start",
    "ends": "cu_seq_len_k_end",
    "width": "max_seqlen_k",
    "out_dtype": "logits_dtype",
}
_PAGED_NAMES = {
    "k": "kv_cache",
    "ends": "context_lens",
    "page_table": "block_table",
    "width": "max_context_len",
    "out_dtype": "logits_dtype",
}


def _pair(name: str, value: tuple[Tensor, Tensor | None]) -> tuple[Tensor, Tensor | None]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ArgumentError(name, f"must be a pair of values and scales, not {type(value).__name__}")
    return value[0], value[1]


def _unscaled(q: tuple[Tensor, Tensor | None]) -> Tensor:
    values, scales = _pair("q", q)
    if scales is not None:
        raise NotOffered("a scale for `q`, which is for Blackwell,")
    return values


def _refuse_indices(indices: Tensor | None) -> None:
    if indices is not None:
        raise NotOffered("`indices`, which is for Blackwell,")


def _score(call: ScoresCall, names: dict[str, str]) -> Tensor:
    try:
        with torch.no_grad():  # DeepGEMM records no gradients
            return scores_op.call(call)[0]
    except ArgumentError as error:
        raise renamed(error, names) from None


@replaces
def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """`[queries, keys]`. With `max_seqlen_k` it has so many columns, which count from each row's start."""
    bounds = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *bounds, bool(clean_logits), max_seqlen_k)


@replaces
def fp8_fp4_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool | int = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """As `fp8_mqa_logits`, with `q` as `(values, None)`.

    DeepGEMM 2.8 has `max_seqlen_k` in the place of `clean_logits`, and never cleans. So an int there means that.
    """
    if not isinstance(clean_logits, bool) and max_seqlen_k == 0:
        clean_logits, max_seqlen_k = False, clean_logits
    (k, k_scale), width = _pair("kv", kv), as_integer("max_seqlen_k", max_seqlen_k)
    call = ScoresCall(
        _unscaled(q),
        k,
        weights,
        cu_seq_len_k_end,
        k_scale,
        cu_seq_len_k_start,
        width=None if width == 0 else width,
        out_dtype=logits_dtype,
        clean=bool(clean_logits),
        relative=bool(width != 0),
    )
    return _score(call, _PREFILL_NAMES)


@replaces
def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
) -> Tensor:
    """`[batch * next_n, max_context_len]`. The kernel deals out its own work, and does not read `schedule_meta`."""
    arguments = kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, clean_logits
    return fp8_fp4_paged_mqa_logits((q, None), *arguments, indices=indices)


@replaces
def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, Tensor | None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: Tensor | None = None,
) -> Tensor:
    """As `fp8_paged_mqa_logits`, with `q` as `(values, None)`."""
    _refuse_indices(indices)
    call = ScoresCall(
        _unscaled(q),
        kv_cache,
        weights,
        context_lens,
        page_table=check_tensor("block_table", block_table, (torch.int32,)),  # None would mean prefill
        width=as_integer("max_context_len", max_context_len),
        out_dtype=logits_dtype,
        clean=bool(clean_logits),
    )
    return _score(call, _PAGED_NAMES)


# It has no mark, so an installed DeepGEMM keeps its own: a call that we hand over needs the real schedule.
def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Zeros in the shape of DeepGEMM's schedule, for callers that copy it into their graphs' buffers."""
    _refuse_indices(indices)
    check_shape("context_lens", check_tensor("context_lens", context_lens, (torch.int32,)), ("batch", "next_n"))
    if as_integer("num_sms", num_sms) < 1:
        raise ArgumentError("num_sms", f"must be positive, not {num_sms}")
    return context_lens.new_zeros(num_sms + 1, 2)
