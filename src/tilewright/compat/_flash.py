"""What the drop-ins for FlashAttention 2 and 3 share."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.attention.call import LONG_QUERIES, UNBOUNDED, Call
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.checks import as_integer, as_real
from tilewright._ops.errors import ArgumentError, renamed

Scores = tuple[float | None, int, int, int, float]  # the fields of a `Call` from `scale` to `softcap`
Operands = tuple[Tensor, Tensor, Tensor, *Scores]

_OUT, _QV = Call._fields.index("out"), Call._fields.index("qv")

# What every version's `flash_attn_with_kvcache` calls these fields of a `Call`.
CACHE_NAMES = {
    "k": "k_cache",
    "v": "v_cache",
    "new_k": "k",
    "new_v": "v",
    "k_lengths": "cache_seqlens",
    "k_padding": "cache_leftpad",
    "cache_rows": "cache_batch_idx",
}


def run(call: Call, names: Mapping[str, str]) -> tuple[Tensor, Any]:
    """Runs `call`. An error names its argument by `names`."""
    try:
        return attention_op.call(call)
    except ArgumentError as error:
        refusal = renamed(error, names)
    raise refusal  # out here, since Dynamo 2.11 cannot trace `from None`


def scores(
    softmax_scale: float | None, causal: bool, window_size: Sequence[int], softcap: float, attention_chunk: int = 0
) -> Scores:
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise ArgumentError("window_size", f"must be a pair (left, right), not {window_size!r}") from None
    if not (type(left) is type(right) is type(attention_chunk) is int):
        left, right = as_integer("window_size", left), as_integer("window_size", right)
        attention_chunk = as_integer("attention_chunk", attention_chunk)
    return (
        None if softmax_scale is None else as_real("softmax_scale", softmax_scale),
        left if left >= 0 else UNBOUNDED,
        0 if causal else right if right >= 0 else UNBOUNDED,
        max(attention_chunk, 0),
        max(as_real("softcap", softcap), 0.0),
    )


def determinism(deterministic: Any) -> bool | None:
    """Upstream's default of False leaves the choice to PyTorch's setting."""
    return True if deterministic else None


def length_hint(max_seqlen_q: Any) -> int:
    """Callers also pass a tensor, which is not worth a synchronisation."""
    return max(min(max_seqlen_q, LONG_QUERIES), 0) if isinstance(max_seqlen_q, int) else 0


def unpack(name: str, packed: Tensor, rank: int, count: int) -> Any:
    """The `count` tensors that are stacked before the heads."""
    if not isinstance(packed, Tensor) or packed.dim() != rank or packed.shape[-3] != count:
        found = list(packed.shape) if isinstance(packed, Tensor) else type(packed).__name__
        tokens = "batch, length" if rank == 5 else "total"
        raise ArgumentError(name, f"must be a tensor of shape [{tokens}, {count}, heads, size], not {found}")
    return packed.unbind(-3)


def required(name: str, value: Tensor | None) -> Tensor:
    if not isinstance(value, Tensor):
        raise ArgumentError(name, f"must be a tensor, not {type(value).__name__}")
    return value


def cache_lengths(
    cache_seqlens: int | Tensor | None, batch: int, k_cache: Tensor, table: Tensor | None, new_k: Tensor | None
) -> Tensor | None:
    """`cache_seqlens` as a tensor. The host can see an int, so that is held to the cache's size."""
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        return cache_seqlens
    length = as_integer("cache_seqlens", cache_seqlens)
    if required("k_cache", k_cache).dim() == 4 and (table is None or (isinstance(table, Tensor) and table.dim() == 2)):
        room = k_cache.shape[1] * (1 if table is None else table.shape[1])
        room -= new_k.shape[1] if isinstance(new_k, Tensor) and new_k.dim() == 4 else 0
        if not 0 <= length <= room:
            raise ArgumentError("cache_seqlens", f"must be from 0 to {room} for this cache, not {length}")
    return torch.full((batch,), length, dtype=torch.int32, device=k_cache.device)


def leading_size(name: str, tensor: Tensor) -> int:
    if not required(name, tensor).dim():
        raise ArgumentError(name, "must not be a scalar")
    return tensor.shape[0]


def run_on_cache(
    call: Call, names: Mapping[str, str], appended: tuple[Any, ...], out: Tensor | None = None
) -> tuple[Tensor, Any]:
    """`run`, after an append. `appended` are the fields of a `Call` from `new_k` to `rotary_interleaved`."""
    k, v, starts, cos, sin, positions, interleaved = appended
    if k is None and v is None:
        if cos is None and sin is None and out is None:
            return run(call, names)
        starts = None  # SGLang passes them with nothing to append, and upstream then reads none
    # FlashAttention turns each query by its own position only under a mask, and else all by the first one's.
    masked = call.left != UNBOUNDED or call.right != UNBOUNDED or call.chunk != 0
    new = k, v, starts, cos, sin, None if cos is None else positions, bool(interleaved), masked
    fields: tuple[Any, ...] = (*call[:_OUT], out, *new, *call[_QV:])
    return run(Call(*fields), names)
