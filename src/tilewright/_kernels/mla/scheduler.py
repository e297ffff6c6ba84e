"""How sparse attention is cut into tiles and steps, and which rows each step reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.mla.config import BLOCK_N, Config


class WorkTile(NamedTuple):
    """A block's share of a tile: `steps` steps from the slot `start`. Slots from `end` on are dead."""

    query: T.Int
    head: T.Int
    start: T.Int
    end: T.Int
    steps: T.Int


@dataclass
class Scheduler:
    """The tiles and their inputs. Clusters take the tiles in turn, and a cluster that splits slots takes only one."""

    config: Config
    q: T.GlobalTensor
    kv: T.GlobalTensor
    indices: T.GlobalTensor
    lengths: T.GlobalTensor
    head_blocks: T.Int
    tile_count: T.Int
    clusters: T.Int

    @property
    def head_dim(self) -> int:
        return self.q.shape[2]

    @property
    def first_tile(self) -> T.Expr:
        return T.get_block_binding() // self.config.kv_splits

    @T.macro
    def tile_indices(self) -> Iterator[T.Expr]:
        """This block's tiles. A query's head blocks are neighbours, so they fetch its rows together."""
        if self.config.kv_splits > 1:
            yield self.first_tile
            return
        for index in T.serial(self.first_tile, self.tile_count, self.clusters, unroll=False):
            T.anew()
            yield index

    @T.macro
    def place(self, index: T.Int) -> tuple[T.Expr, T.Expr]:
        """A tile's query and its first head."""
        index = T.assume_within(index, 0)
        query = T.uniform(index // self.head_blocks)
        return T.assume_within(query, 0), T.assume_within(index - query * self.head_blocks, 0) * self.config.block_heads

    @T.macro
    def tile(self, index: T.Int) -> WorkTile:
        query, head = self.place(index)
        topk, kv_splits = self.indices.shape[1], self.config.kv_splits
        length = T.uniform(self.lengths[query] if query < self.lengths.shape[0] else topk)
        end = T.clamp(length, 0, topk)
        steps = T.max(T.ceildiv(end, BLOCK_N * kv_splits), 1)  # a tile with no slots takes one step of dead ones
        return WorkTile(query, head, T.get_block_binding() % kv_splits * steps * BLOCK_N, end, steps)

    def copy_rows(self, tile: WorkTile, step: T.Int, rows: T.Tile) -> None:
        """Brings a step's indices to the role that computes. A load of its own would queue behind the gathers."""
        first = T.assume_within(tile.start + step * BLOCK_N, 0)
        T.async_copy(self.indices[T.assume_within(tile.query, 0), first : first + BLOCK_N], rows, commit=False)

    def is_live(self, tile: WorkTile, step: T.Int, key: T.Int, row: T.Expr) -> T.Expr:
        exists = row.astype(T.uint32) < self.kv.shape[0].astype(T.uint32)
        return exists & (tile.start + step * BLOCK_N + key < tile.end)

    @T.macro
    def read_rows(self, tile: WorkTile, step: T.Int, rows: T.Tile) -> None:
        """The indices in a step's slots, and -1 past the query's length."""
        first = tile.start + step * BLOCK_N
        count, start = tile.end - first, T.int64(tile.query) * self.indices.strides[0] + first
        for key in T.Parallel(BLOCK_N):
            # A thread's keys are 16 apart. With one address and one bound, their loads need no branches.
            slots = T.make_tensor(T.opaque(self.indices.address + 4 * (start + key % 16)), BLOCK_N, T.int32)
            rows[key] = slots[key // 16 * 16] if key % 16 < count - key // 16 * 16 else -1
