"""The arguments of the attention operations, as flat records of tensors and scalars."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.attention.window import OPEN

UNBOUNDED = -1
LONG_QUERIES = 128  # all hints from here on choose alike, so they need not be different calls


class Call(NamedTuple):
    """One attention. The fields that `tw.attention` also has mean the same here."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None = None
    left: int = UNBOUNDED  # how many keys a query sees before its own position
    right: int = UNBOUNDED  # and after it: 0 is the causal mask
    chunk: int = 0
    softcap: float = 0.0
    out_scale: float = 1.0
    out_dtype: torch.dtype | None = None
    return_lse: bool = False
    empty_lse: float = -torch.inf  # the log-sum-exp of a row that sees no key
    spare_sms: int = 0  # multiprocessors to leave free for other work
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sink: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    q_lengths: Tensor | None = None
    k_lengths: Tensor | None = None
    k_padding: Tensor | None = None
    cache_rows: Tensor | None = None
    page_table: Tensor | None = None
    max_q_length: int = 0  # a hint; 0 is none
    batch_invariant: bool = False
    precise_sums: bool = False
    out: Tensor | None = None
    new_k: Tensor | None = None  # from here on: what to write into the cache first
    new_v: Tensor | None = None
    new_starts: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_positions: Tensor | None = None
    rotary_interleaved: bool = False
    queries_advance: bool = True  # False turns all of a sequence's queries by the first one's angle
    qv: Tensor | None = None  # FlashAttention-3's second query, whose product with the values joins the scores
    dropout: float = 0.0
    rng_state: Tensor | None = None  # two random int64, for dropout
    deterministic: bool | None = None
    heads_first: bool = False  # the output lies in memory as [batch, heads, length, size]
    mods: str = ""  # these two are from `mods.description.describe`
    captured: tuple[Tensor, ...] | None = None


class Merge(NamedTuple):
    """Attentions over disjoint keys, to be combined."""

    parts: Tensor  # [parts, batch, length, heads, head_dim]
    part_lse: Tensor
    out: Tensor


def batch_size(call: Call) -> int:
    return call.q.shape[0] if call.q_starts is None else call.q_starts.shape[0] - 1


def key_capacity(call: Call) -> int:
    """The most keys that one sequence can have."""
    return call.k.shape[-3] * (1 if call.page_table is None else call.page_table.shape[1])


def window_sides(call: Call) -> tuple[int, int]:
    """Left and right, as the kernels take them."""
    left, right = (side if 0 <= side < OPEN else OPEN for side in (call.left, call.right))
    return left, right


def kernel_softcap(softcap: float) -> float:
    """The kernels take its reciprocal, which must be a normal float32. Caps beyond these bounds act as they do."""
    return min(max(softcap, 2.0**-100), 2.0**100) if softcap else 0.0


def score_scale(call: Call) -> float:
    size = call.q.shape[-1] + (0 if call.qv is None else call.qv.shape[-1])
    return size**-0.5 if call.scale is None else call.scale


def result_dtype(call: Call) -> torch.dtype:
    return call.out_dtype or (torch.bfloat16 if call.q.dtype == torch.float8_e4m3fn else call.q.dtype)


def out_shape(call: Call) -> tuple[int, ...]:
    return *call.q.shape[:-1], call.v.shape[-1]


def lse_shape(call: Call) -> tuple[int, ...]:
    *batch, rows, heads, _ = call.q.shape
    return *batch, heads, rows


def empty_results(call: Call) -> tuple[Tensor, Tensor | None]:
    """The shape function of attention: its output and, on request, its log-sum-exp, both uninitialised."""
    if (out := call.out) is None:
        *batch, rows, heads, size = out_shape(call)
        strides = (
            *[heads * rows * size for _ in batch],
            *((size, rows * size) if call.heads_first else (heads * size, size)),
            1,
        )
        out = call.q.new_empty_strided(out_shape(call), strides, dtype=result_dtype(call))
    lse_dtype = torch.float64 if call.q.dtype == torch.float64 else torch.float32
    return out, call.q.new_empty(lse_shape(call), dtype=lse_dtype) if call.return_lse else None
