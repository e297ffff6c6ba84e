"""A ring of tiles in shared memory, and the ways in which keys and values get into it."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import Config, first_column, tile_width
from tilewright._kernels.common.pipeline import Pipeline, PipelineState, Slot
from tilewright._kernels.common.tma import load_box


class Stream:
    """Tiles of a tensor [batch, tokens, heads, size] on their way through a ring."""

    @T.macro
    def __init__(
        self, config: Config, tensor: Any, shape: tuple[int, int, int], readers: int, writers: int = 1
    ) -> None:
        dtype = config.dtype
        stages, rows, self.columns = shape
        self.whole_columns = T.ceildiv(self.columns * T.dtype(dtype).bytes, 16) * 16 // T.dtype(dtype).bytes
        self.tensor, self.pipeline = tensor, Pipeline(stages, readers, writers)
        self.first_column = first_column(config, self.columns)
        width = self.columns if tensor is None else tile_width(self.columns, dtype)
        self.tiles = T.alloc_shared((stages, rows, width), dtype)

    @T.macro
    def acquire_for_boxes(self, cursor: PipelineState) -> Slot:
        """A whole warp waits for a free tile, and announces the bytes that will fill it."""
        slot = cursor.producer_acquire()
        T.sync_warp()
        if T.shuffle_elect(32):
            T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(self.tiles[0]))
        return slot

    @T.macro
    def release(self, stage: Any) -> None:
        self.pipeline.consumer_release(stage)
        T.sync_warp()  # or ptxas takes the loops to diverge, and keeps no descriptor in a uniform register


def box_of(tensor: Any, corner: tuple[Any, Any, Any], rows: int, stream: Stream) -> Any:
    (batch, token, head), column = corner, stream.first_column
    return tensor[batch, token : token + rows, head, column : column + stream.tiles.shape[-1]]


class Boxes:
    """Keys by TMA. What lies behind a sequence's end arrives as zeros, whatever memory holds."""

    def __init__(self, config: Config, page_table: Any, streams: Any) -> None:
        self.config, self.page_table, self.streams = config, page_table, config.packs_heads and streams

    def locate(self, cache: Any, work: Any, first_key: Any) -> None:
        """Nothing to prepare."""

    @T.macro
    def load(self, stream: Stream, cursor: PipelineState, work: Any, first_key: Any) -> None:
        config, tensor = self.config, stream.tensor
        if config.source == "run":
            run = T.bounded(tensor, 1, work.k_start + work.k_length) if config.has_lengths else tensor
            box = box_of(run, (work.k_batch, work.k_start + first_key, work.kv_head), config.keys, stream)
            slot = stream.acquire_for_boxes(cursor)
            if T.shuffle_elect(32):
                load_box(box, stream.tiles[slot.stage], slot.full, self.streams)
        else:  # a lane for each box, so that all read the page table at once
            page_size, rows = T.assume_within(tensor.shape[1], 1), config.page_rows
            lane = T.thread_in_role() % 32
            part = lane % (config.keys // rows)
            index, token = (first_key + part * rows) // page_size, (first_key + part * rows) % page_size
            page = T.bounded(tensor, 1, work.k_length - index * page_size)
            box = box_of(page, (self.page_table[work.k_batch, index], token, work.kv_head), rows, stream)
            slot = stream.acquire_for_boxes(cursor)
            T.sync_warp()
            if lane < config.keys // rows:
                load_box(box, stream.tiles[slot.stage, part * rows : (part + 1) * rows, :], slot.full, self.streams)


class RowByRow:
    """Keys row by row, from one warp: for small pages, and for caches that TMA cannot address."""

    @T.macro
    def __init__(self, config: Config, page_table: Any) -> None:
        self.config, self.page_table = config, page_table
        self.places = T.alloc_shared((2, config.keys), T.int32, swizzle=0)  # along the cache's first two axes

    @T.macro
    def locate(self, cache: Any, work: Any, first_key: Any) -> None:
        page_size, is_paged = T.assume_within(cache.shape[1], 1), self.page_table.shape[0] > 0
        row, start, length = work.k_batch, work.k_start, work.k_length
        T.sync_warp()
        for part in T.serial(T.ceildiv(self.config.keys, 32), unroll=False):
            place = 32 * part + T.thread_in_role()
            token = T.assume_within(start + first_key + place, 0)
            if place < self.config.keys:
                page = self.page_table[row, token // page_size] if is_paged else row
                self.places[0, place] = page if first_key + place < length else -1
                self.places[1, place] = token % page_size
        T.sync_warp()

    @T.macro
    def load(self, stream: Stream, cursor: PipelineState, work: Any, first_key: Any) -> None:
        slot, column, columns = cursor.producer_acquire(), stream.first_column, stream.whole_columns
        cache = stream.tensor[:, :, work.kv_head, column : column + columns]
        rows = 1 if self.config.source == "elements" else 4 if columns > 64 else 8
        for part in T.serial(self.config.keys // rows, unroll=False):
            T.anew()
            at = slice(part * rows, (part + 1) * rows)
            source, target = (
                T.gather(cache, self.places[0, at], self.places[1, at]),
                stream.tiles[slot.stage, at, :columns],
            )
            if self.config.source == "rows":
                T.async_copy(source, target, commit=False)
            else:
                T.copy(source, target)
        if self.config.source == "rows":
            T.mbarrier_arrive_after_copies(slot.full)
        else:
            T.fence_proxy_async()
            T.mbarrier_arrive(slot.full)


class PageFeed:
    """One stream's rows, from a whole warpgroup. It looks a block's pages up while the block before is in flight."""

    @T.macro
    def __init__(self, stream: Stream, page_table: Any, work: Any) -> None:
        self.stream, self.page_table, self.work, self.cursor = stream, page_table, work, PipelineState(stream.pipeline)
        self.page_size = T.assume_within(stream.tensor.shape[1], 1)
        self.pages = T.alloc_fragment(stream.tiles.shape[1], T.int32)
        self.look_up(work.last_key)

    def _token(self, key: Any) -> Any:
        return T.assume_within(self.work.k_start + key, 0)

    @T.macro
    def look_up(self, first_key: Any) -> None:
        for i in T.Parallel(*self.pages.shape):
            index = self._token(first_key + i) // self.page_size
            self.pages[i] = self.page_table[self.work.k_batch, index] if first_key + i < self.work.k_length else -1

    @T.macro
    def load(self, first_key: Any) -> None:
        stream, tokens = self.stream, T.alloc_fragment(self.pages.shape, T.int32)
        for i in T.Parallel(*tokens.shape):
            tokens[i] = self._token(first_key + i) % self.page_size
        slot, columns = self.cursor.producer_acquire(), stream.whole_columns
        source = T.gather(stream.tensor[:, :, self.work.kv_head, :columns], self.pages, tokens)
        T.async_copy(source, stream.tiles[slot.stage, :, :columns], commit=False)
        T.mbarrier_arrive_after_copies(slot.full)
