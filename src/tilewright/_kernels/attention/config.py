"""What one compiled attention kernel is fixed to."""

from dataclasses import dataclass
from typing import Any, Literal

import tilewright.language as T

ROWS = 64  # the queries of one consumer warpgroup, which is the height of a wgmma
FEW_ROWS = 16  # decoding leaves few rows and many pieces, so up to here a warp joins one row of many pieces at once

# How keys and values reach shared memory: by TMA from one run of tokens or from pages; or row by row, with
# `cp.async` or, where nothing is aligned, with single loads.
Source = Literal["run", "pages", "rows", "elements"]


@dataclass(frozen=True)
class Config:
    dtype: str
    out_dtype: str
    size: int  # the columns of q and k that one block multiplies; smaller heads are filled with zeros
    value_size: int
    consumers: int  # warpgroups, each with its own queries
    keys: int  # in one step
    stages: int  # of keys, and of values
    query_stages: int
    out_panels: int  # for each consumer, on the output's way through shared memory
    holds_queries: bool = False  # in registers, which spares shared memory's bandwidth
    halves: bool = False  # two blocks of a cluster each take `size` and `value_size` columns of a wide head
    packs_heads: bool = False  # a tile's rows are the query heads that share a key head, token after token
    splits: bool = False  # several blocks may share a tile's keys
    general: bool = False  # takes sequence tables, and all the changes to scores but a boolean mask
    boolean_mask: bool = False
    source: Source = "run"
    page_rows: int = 0  # of one TMA box, for pages
    decoded_rows: int = 0  # for the decoding schedule, the most queries that share a key head

    @property
    def decodes(self) -> bool:
        return self.decoded_rows > 0

    @property
    def has_lengths(self) -> bool:
        """Decoding nearly always has a table of key lengths, and seldom anything else that is general."""
        return self.general or self.decodes

    @property
    def rows(self) -> int:
        return ROWS * self.consumers

    @property
    def cluster(self) -> int:
        return 2 if self.halves else 1

    @property
    def consumer_registers(self) -> int:
        """Two consumers leave the producer what they can spare, and three take all there is."""
        if self.consumers == 3:
            return 160
        return 232 if self.value_size + self.keys + self.holds_queries * self.size // 2 > 256 else 224

    @property
    def producer_registers(self) -> int:
        return 32 if self.consumers == 3 else 504 - 2 * self.consumer_registers

    @property
    def is_narrow(self) -> bool:
        """8-bit wgmma needs its values transposed, and keeps too few bits of a long sum."""
        return T.dtype(self.dtype).bits == 8

    @property
    def depth(self) -> int:
        """`size` in whole wgmma steps of 32 bytes."""
        step = 32 // T.dtype(self.dtype).bytes
        return int(T.ceildiv(self.size, step) * step)


def first_column(config: Config, columns: int) -> Any:
    return T.block_rank_in_cluster() * columns if config.halves else 0


def tile_width(columns: int, dtype: str) -> int:
    """The width of a shared tile for so many columns: 32 or 64 bytes, or whole panels of 128."""
    item: int = T.dtype(dtype).bytes
    return next((width for width in (32, 64) if columns * item <= width), -(-columns * item // 128) * 128) // item
