"""How sparse attention is cut into tiles and steps, and which rows each step reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilewright.language as T

STEP = 64  # slots that are gathered and multiplied together
VALUES = 512  # the columns of a row that are its value


class Schedule(NamedTuple):
    """A tile is `heads` heads of one query. A cluster of `splits` blocks divides its slots."""

    heads: int
    splits: int


class Tile(NamedTuple):
    """A block's share of a tile: `steps` steps from the slot `start`. Slots from `end` on are dead."""

    query: Any
    head: Any
    start: Any
    end: Any
    steps: Any


@dataclass
class Work:
    """The inputs. Clusters take the tiles in turn, and a cluster that splits slots takes only one."""

    schedule: Schedule
    q: Any
    kv: Any
    indices: Any
    lengths: Any
    head_blocks: Any
    tile_count: Any
    clusters: Any

    @property
    def size(self) -> int:
        return self.q.shape[2]

    @property
    def first_tile(self) -> Any:
        return T.get_block_binding() // self.schedule.splits

    @T.macro
    def own_tiles(self) -> Iterator[Any]:
        """The numbers of this block's tiles. A query's head blocks are neighbours, so they fetch its rows together."""
        if self.schedule.splits > 1:
            yield self.first_tile
            return
        for number in T.serial(self.first_tile, self.tile_count, self.clusters, unroll=False):
            T.anew()
            yield number

    @T.macro
    def place(self, number: Any) -> tuple[Any, Any]:
        """A tile's query and its first head."""
        number = T.assume_within(number, 0)
        query = T.uniform(number // self.head_blocks)
        return T.assume_within(query, 0), T.assume_within(number - query * self.head_blocks, 0) * self.schedule.heads

    @T.macro
    def tile(self, number: Any) -> Tile:
        query, head = self.place(number)
        topk, splits = self.indices.shape[1], self.schedule.splits
        length = T.uniform(self.lengths[query] if query < self.lengths.shape[0] else topk)
        end = T.clamp(length, 0, topk)
        steps = T.max(T.ceildiv(end, STEP * splits), 1)  # a tile with no slots takes one step of dead ones
        return Tile(query, head, T.get_block_binding() % splits * steps * STEP, end, steps)

    def copy_rows(self, tile: Tile, step: Any, rows: Any) -> None:
        """Brings a step's indices to the role that computes. A load of its own would queue behind the gathers."""
        first = T.assume_within(tile.start + step * STEP, 0)
        T.async_copy(self.indices[T.assume_within(tile.query, 0), first : first + STEP], rows, commit=False)

    def is_live(self, tile: Tile, step: Any, key: Any, row: Any) -> Any:
        exists = row.astype(T.uint32) < self.kv.shape[0].astype(T.uint32)
        return exists & (tile.start + step * STEP + key < tile.end)

    @T.macro
    def read_rows(self, tile: Tile, step: Any, rows: Any) -> None:
        """The indices in a step's slots, and -1 past the query's length."""
        for key in T.Parallel(STEP):
            slot = T.assume_within(tile.start + step * STEP + key, 0)
            rows[key] = self.indices[T.assume_within(tile.query, 0), slot] if slot < tile.end else -1
