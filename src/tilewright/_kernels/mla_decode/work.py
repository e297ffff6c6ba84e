"""A block's part of a tile, and the scratch in which the parts of a split tile wait to be combined."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.divisor import Divisor
from tilewright._kernels.common.integers import Size
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import BLOCK_M


class Tile(NamedTuple):
    """A sequence's rows run through the heads that share `kv_head`, token by token. These are some of them."""

    batch: T.Int
    first_token: T.Int  # of the sequence
    kv_head: T.Int
    first_row: T.Int
    rows: T.Int

    def query(self, row: T.Int, by_group: Divisor) -> tuple[T.Expr, T.Expr]:
        """A row's token and head."""
        row = T.assume_within(self.first_row + row, 0)
        return self.first_token + by_group.quotient(row), self.kv_head * by_group.value + by_group.remainder(row)


class Span(NamedTuple):
    """The steps of a tile that one block takes."""

    cache_row: T.Int  # of the page table, or else the page
    first_step: T.Int
    end_step: T.Int
    length: T.Int
    # Dense: the end of the keys that the sequence's first token sees, or with `Options` its position among them.
    # Sparse: the length in the second cache.
    limit: T.Int
    partial: T.Int  # where the result goes, or -1 if the span is the whole tile
    start: T.Int = 0  # these two only with `Options`: the token of the cache's row at which the keys start
    first_seen: T.Int = 0  # the keys before it are never read


ROW_MAX, OFFSET, ROW_SUM, PEAK = range(4)  # a partial row's statistics; each of its halves has a peak
SPLITS, RANK, TILE = range(3)  # a partial's record: of how many it is which, and then its tile's fields


class Partials(NamedTuple):
    """Two for each block: of the tile that it continues, and of the one that it begins. Empty if no tile is split.

    Sums are stored in float16, as fractions of their half row's peak. That halves the traffic and loses 2**-12.
    """

    partial_sums: T.GlobalTensor
    partial_stats: T.GlobalTensor
    records: T.GlobalTensor

    @staticmethod
    def shapes(count: Size) -> tuple[tuple[Size | int, ...], ...]:
        return (count, BLOCK_M, HEAD_DIM_V), (count, BLOCK_M, 8), (count, TILE + len(Tile._fields))

    @staticmethod
    def parameters() -> "Partials":
        shapes = Partials.shapes(T.dynamic("partial_count"))
        return Partials._make(map(T.Tensor, shapes, (T.float16, T.float32, T.int32)))


def partial_of(block: T.Int, rank: T.Int) -> T.Expr:
    return 2 * block + T.int32(rank == 0)
