"""The arguments of the indexer's two operations, and their results' shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import round_up

SCALE_BYTES = 4
_ROW_ELEMENTS = 32  # rows of scores start on whole lines, which both their stores and top-k's loads want


class ScoresCall(NamedTuple):
    """The fields that `tw.index_scores` also has mean the same here."""

    q: Tensor
    k: Tensor
    weights: Tensor
    ends: Tensor
    k_scale: Tensor | None = None
    starts: Tensor | None = None
    page_table: Tensor | None = None
    width: int | None = None
    out: Tensor | None = None
    out_dtype: torch.dtype | None = None
    clean: bool = False
    relative: bool = True  # otherwise key j lands in column j, whatever the row's start

    @property
    def rows(self) -> int:
        return self.q.shape[0] * (1 if self.page_table is None else self.q.shape[1])

    @property
    def keys(self) -> int:
        """The most that a sequence can have."""
        return self.k.shape[0] if self.page_table is None else self.page_table.shape[1] * self.k.shape[1]


class TopKCall(NamedTuple):
    """The arguments of `tw.top_indices`."""

    scores: Tensor
    topk: int
    starts: Tensor | None = None
    ends: Tensor | None = None
    page_table: Tensor | None = None
    page_size: int | None = None
    out: Tensor | None = None


def scores_shapes(call: ScoresCall) -> tuple[Tensor]:
    if call.out is not None:
        return (call.out,)
    width = call.keys if call.width is None else call.width
    strides = round_up(width, _ROW_ELEMENTS), 1
    return (call.q.new_empty_strided((call.rows, width), strides, dtype=call.out_dtype or torch.float32),)


def topk_shapes(call: TopKCall) -> tuple[Tensor]:
    return (
        call.scores.new_empty(call.scores.shape[0], call.topk, dtype=torch.int32) if call.out is None else call.out,
    )


def unpack(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a packed cache: its keys `[pages, page_size, head_dim]`, and its scales `[pages, page_size]`."""
    _, page_size, _, token_bytes = cache.shape
    page_bytes, head_dim = cache.flatten(1), token_bytes - SCALE_BYTES
    keys = page_bytes[:, : page_size * head_dim].view(torch.float8_e4m3fn).unflatten(1, (page_size, head_dim))
    return keys, page_bytes[:, page_size * head_dim :].view(torch.float32)
