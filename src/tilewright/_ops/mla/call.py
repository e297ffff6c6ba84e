"""The arguments of sparse attention, and its results' shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V


class Call(NamedTuple):
    """The fields that `tw.sparse_attention` also has mean the same here."""

    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    lengths: Tensor | None = None
    sink: Tensor | None = None
    out: Tensor | None = None
    base_2: bool = False  # of the logarithms in `max_logits` and `lse`


def shapes(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `max_logits` and `lse`."""
    queries, heads, _ = call.q.shape
    max_logits, lse = (call.q.new_empty(queries, heads, dtype=torch.float32) for _ in range(2))
    return call.q.new_empty(queries, heads, HEAD_DIM_V) if call.out is None else call.out, max_logits, lse
