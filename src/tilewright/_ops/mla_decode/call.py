"""The arguments of the operations, and their results' shapes."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V

E4M3 = torch.float8_e4m3fn


class Dense(NamedTuple):
    """The fields that `tw.latent_attention` also has mean the same here."""

    q: Tensor
    cache: Tensor
    k_lengths: Tensor | None = None
    page_table: Tensor | None = None
    scale: float | None = None
    causal: bool = False
    q_starts: Tensor | None = None
    q_rotary: Tensor | None = None
    cache_rotary: Tensor | None = None
    q_scale: Tensor | None = None
    cache_scale: Tensor | None = None
    sink: Tensor | None = None
    batch_invariant: bool = False
    return_lse: bool = False
    empty_lse: float = math.inf
    out: Tensor | None = None

    @property
    def softmax_scale(self) -> float:
        size = self.q.shape[-1] + (0 if self.q_rotary is None else self.q_rotary.shape[-1])
        return size**-0.5 if self.scale is None else self.scale


class Sparse(NamedTuple):
    """As for `tw.sparse_attention`, unless `batched`.

    Then `q` and `indices` are [batch, queries, ...], the lengths are [batch], `lse` is [batch, heads, queries], and
    there are no `max_logits`.
    """

    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    lengths: Tensor | None = None
    sink: Tensor | None = None
    extra_kv: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_lengths: Tensor | None = None
    batch_invariant: bool = False
    batched: bool = False
    out: Tensor | None = None


class Store(NamedTuple):
    rows: Tensor
    cache: Tensor
    slots: Tensor


def out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype == E4M3 else q.dtype


def _out(q: Tensor, out: Tensor | None) -> Tensor:
    return q.new_empty(*q.shape[:-1], HEAD_DIM_V, dtype=out_dtype(q)) if out is None else out


def _heads_first(q: Tensor) -> Tensor:
    *batch, queries, heads, _ = q.shape
    return q.new_empty(*batch, heads, queries, dtype=torch.float32)


def dense_shapes(call: Dense) -> tuple[Tensor, Tensor | None]:
    """`out` and `lse`."""
    return _out(call.q, call.out), _heads_first(call.q) if call.return_lse else None


def sparse_shapes(call: Sparse) -> tuple[Tensor, Tensor | None, Tensor]:
    """`out`, `max_logits` and `lse`."""
    if call.batched:
        return _out(call.q, call.out), None, _heads_first(call.q)
    max_logits, lse = (call.q.new_empty(call.q.shape[:-1], dtype=torch.float32) for _ in range(2))
    return _out(call.q, call.out), max_logits, lse
