"""What the drop-ins for FlashAttention-3 and for the serving engines' forks of it share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import Call
from tilewright._ops.checks import as_integer
from tilewright._ops.errors import ArgumentError
from tilewright.compat import _flash
from tilewright.compat._hooks.drop_in import NotOffered

NAMES = {
    "scale": "softmax_scale",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "q_starts": "cu_seqlens_q",
    "k_starts": "cu_seqlens_k",
    "q_lengths": "seqused_q",
    "k_lengths": "seqused_k",
    "new_starts": "cu_seqlens_k_new",
    "sink": "sinks",
}
CACHE_NAMES = NAMES | _flash.CACHE_NAMES | {"rotary_positions": "rotary_seqlens"}
_FORKS_FIELDS = {
    "sinks": "sink",
    "s_aux": "sink",
    "out": "out",
    "q_v": "qv",
    "return_softmax_lse": "return_lse",
    "page_table": "page_table",
    "block_table": "page_table",
}
_FORKS_HINTS = "ver", "fa_version", "scheduler_metadata"


def describe(
    operands: _flash.Operands,
    qv: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    sm_margin: int,
    return_lse: bool,
    alibi_slopes: Tensor | None = None,
    sink: Tensor | None = None,
    **sequences: Any,
) -> Call:
    if qv is not None:
        sequences["qv"] = qv
    if getattr(operands[1], "dtype", None) is not torch.float8_e4m3fn:
        descales = None, None, None  # upstream reads them for FP8 alone, so callers pass a cache's scales always
    spare_sms = max(0, sm_margin if type(sm_margin) is int else as_integer("sm_margin", sm_margin))
    results = 1.0, None, bool(return_lse), -torch.inf
    return Call(*operands, *results, spare_sms, None, alibi_slopes, sink, *descales, **sequences)


def with_forks(call: Call, keywords: dict[str, Any]) -> Call:
    """Takes in what vLLM's and SGLang's forks add: sinks, `out`, pages for packed queries, and versions."""
    changes = {}
    for name, value in keywords.items():
        if name not in _FORKS_FIELDS and name not in _FORKS_HINTS and name != "only_qv":
            raise ArgumentError(name, "is no keyword of FlashAttention-3, or of a fork that we know")
        if name == "only_qv" and value:
            raise NotOffered("only_qv")
        if name in _FORKS_FIELDS and value is not None and value is not False:
            changes[_FORKS_FIELDS[name]] = value
    if "page_table" in changes and call.k_starts is not None:  # paged keys are not packed
        lengths = call.k_starts.diff() if call.k_lengths is None else call.k_lengths
        changes |= {"k_starts": None, "k_lengths": lengths}
    return call._replace(**changes) if changes else call


def run(call: Call, names: Mapping[str, str]) -> Any:
    result = _flash.run(call, names)
    return result if call.return_lse else result[0]


def run_on_cache(call: Call, names: Mapping[str, str], appended: tuple[Any, ...], out: Tensor | None = None) -> Any:
    out, lse = _flash.run_on_cache(call, names, appended, out)
    # Upstream also returns the scratch tensors of its split keys.
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if call.return_lse else out


def lengths_of_cache(
    cache_seqlens: int | Tensor | None,
    q: Tensor,
    cu_seqlens_q: Tensor | None,
    k_cache: Tensor,
    page_table: Tensor | None,
    new_k: Tensor | None,
) -> Tensor | None:
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    if cu_seqlens_q is None:
        batch = _flash.leading_size("q", q)
    else:
        batch = _flash.leading_size("cu_seqlens_q", cu_seqlens_q) - 1
    return _flash.cache_lengths(cache_seqlens, max(batch, 0), k_cache, page_table, new_k)
