"""How queries, keys and values reach shared memory."""

from collections.abc import Iterable
from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config, first_column, tile_width
from tilewright._kernels.attention.work import Rows, WorkQueue
from tilewright._kernels.blocks.boxes import load_box
from tilewright._kernels.blocks.ring import Cursor, Ring, Slot

TRANSPOSERS = 2  # the last warps of the producer, for 8-bit values


class Stream:
    """Tiles of a tensor [batch, tokens, heads, size] on their way through a ring."""

    @T.macro
    def __init__(
        self, config: Config, tensor: Any, shape: tuple[int, int, int], readers: int, writers: int = 1
    ) -> None:
        dtype = config.dtype
        stages, rows, self.columns = shape
        self.whole_columns = T.ceildiv(self.columns * T.dtype(dtype).bytes, 16) * 16 // T.dtype(dtype).bytes
        self.tensor, self.ring = tensor, Ring(stages, readers, writers)
        self.first_column = first_column(config, self.columns)
        width = self.columns if tensor is None else tile_width(self.columns, dtype)
        self.tiles = T.alloc_shared((stages, rows, width), dtype)

    @T.macro
    def acquire_for_boxes(self, cursor: Cursor) -> Slot:
        """A whole warp waits for a free tile, and announces the bytes that will fill it."""
        slot = cursor.acquire()
        T.sync_warp()
        if T.elect():
            T.mbarrier_arrive_expect_tx(slot.full, T.size_in_bytes(self.tiles[0]))
        return slot

    @T.macro
    def release(self, stage: Any) -> None:
        self.ring.release(stage)
        T.sync_warp()  # or ptxas takes the loops to diverge, and keeps no descriptor in a uniform register


class Operands:
    """The rings of a block. The producer fills them in the order q, k, v, k, v, ..., from the last keys down."""

    @T.macro
    def __init__(self, config: Config, q: Any, k: Any, v: Any, page_table: Any) -> None:
        self.config, self.page_table = config, page_table
        consumers = config.consumers
        writers = 1 if config.source in ("run", "pages") else 128 if config.decodes else 32
        self.queries = Stream(config, q, (config.query_stages, config.rows, config.depth), consumers)
        self.keys = Stream(config, k, (config.stages, config.keys, config.depth), consumers, writers)
        shape = config.stages, config.keys, config.value_size
        if config.is_narrow:
            self.stored_values = Stream(config, v, shape, 32 * TRANSPOSERS, writers)
            shape = 2, T.ceildiv(config.value_size, 32) * 32, config.keys  # 16 columns at a time for each transposer
            self.values = Stream(config, None, shape, consumers, 32 * TRANSPOSERS)
        else:
            self.values = Stream(config, v, shape, consumers, writers)
            self.stored_values = self.values

    @T.macro
    def load(self, works: Iterable[Any], step: Any, streams: Any) -> None:
        """Run by the producer's first warp. Blocks of keys are `step` apart. If `streams`, they spare L2."""
        config, gathers = self.config, self.config.source in ("rows", "elements")
        source = _Gather(config, self.page_table) if gathers else _Boxes(config, self.page_table, streams)
        queries, keys, values = [Cursor(stream.ring) for stream in (self.queries, self.keys, self.stored_values)]
        for work in works:
            if not config.packs_heads:
                self._load_queries(work, queries)
            for first_key in T.serial(work.last_key, work.first_key - 1, -step, unroll=False):
                source.locate(self.keys.tensor, work, T.assume_within(first_key, 0))
                source.load(self.keys, keys, work, T.assume_within(first_key, 0))
                source.load(self.stored_values, values, work, T.assume_within(first_key, 0))

    @T.macro
    def gather(self, work: Any, step: Any) -> None:
        """`load` for small pages, by a whole warpgroup."""
        feeds = [_PageFeed(stream, self.page_table, work) for stream in (self.keys, self.values)]
        for first_key in T.serial(work.last_key, work.first_key - 1, -step, unroll=False):
            for feed in feeds:
                feed.load(first_key)
                feed.look_up(T.max(first_key - step, 0))

    @T.macro
    def _load_queries(self, work: Any, cursor: Cursor) -> None:
        stream = self.queries
        q = T.bounded(stream.tensor, 1, work.q_start + work.q_length) if self.config.general else stream.tensor
        box = _box(q, (work.q_batch, work.q_start + work.first_row, work.head), self.config.rows, stream)
        slot = stream.acquire_for_boxes(cursor)
        if T.elect():
            T.tma_load(box, stream.tiles[slot.stage], slot.full)

    @T.macro
    def fetch_packed_queries(self, rows: Rows, consumer: Any) -> None:
        """No box holds rows that are packed heads, so their consumer gathers them itself."""
        stream, work = self.queries, rows.work
        q = T.bounded(stream.tensor, 1, work.q_start + work.q_length)
        batch, start, column = work.q_batch, work.q_start, stream.first_column
        tokens, heads = T.alloc_fragment(ROWS, T.int32), T.alloc_fragment(ROWS, T.int32)
        for i in T.Parallel(ROWS):
            tokens[i], heads[i] = start + rows.token(i), rows.head(i)
        source = T.gather(q[batch, :, :, column : column + stream.columns], tokens, heads)
        T.async_copy(source, stream.tiles[0, consumer * ROWS : (consumer + 1) * ROWS, : stream.columns])
        T.ptx_wait_group(0)
        T.fence_proxy_async()
        T.sync_threads()

    @T.macro
    def transpose(self, queue: WorkQueue) -> None:
        """Run by the transposers."""
        stored, turned, config = self.stored_values, self.values, self.config
        done = T.alloc_var(T.int32)  # for want of registers, the places in both rings follow from this
        for work in queue.follow():
            end = done + T.uniform(work.last_key - work.first_key) // config.keys + 1
            while done < end:
                T.anew()
                stage, slot = Cursor(stored.ring, done).take(), Cursor(turned.ring, done).acquire()
                done += 1
                height = 32 if config.value_size > 192 else config.keys
                for top in T.static_range(0, config.keys, height):
                    source = stored.tiles[stage, top : top + height, : turned.tiles.shape[1]]
                    T.transpose_bytes(source, turned.tiles[slot.stage, :, top : top + height])
                T.fence_proxy_async()
                T.mbarrier_arrive(slot.full)
                T.mbarrier_arrive(stored.ring.empty[stage])
                T.sync_warp()


def _box(tensor: Any, corner: tuple[Any, Any, Any], rows: int, stream: Stream) -> Any:
    (batch, token, head), column = corner, stream.first_column
    return tensor[batch, token : token + rows, head, column : column + stream.tiles.shape[-1]]


class _Boxes:
    """Keys by TMA. What lies behind a sequence's end arrives as zeros, whatever memory holds."""

    def __init__(self, config: Config, page_table: Any, streams: Any) -> None:
        self.config, self.page_table, self.streams = config, page_table, config.packs_heads and streams

    def locate(self, cache: Any, work: Any, first_key: Any) -> None:
        """Nothing to prepare."""

    @T.macro
    def load(self, stream: Stream, cursor: Cursor, work: Any, first_key: Any) -> None:
        config, tensor = self.config, stream.tensor
        if config.source == "run":
            run = T.bounded(tensor, 1, work.k_start + work.k_length) if config.has_lengths else tensor
            box = _box(run, (work.k_batch, work.k_start + first_key, work.kv_head), config.keys, stream)
            slot = stream.acquire_for_boxes(cursor)
            if T.elect():
                load_box(box, stream.tiles[slot.stage], slot.full, self.streams)
        else:  # a lane for each box, so that all read the page table at once
            page_size, rows = T.assume_within(tensor.shape[1], 1), config.page_rows
            part = T.thread_in_role() % (config.keys // rows)
            index, token = (first_key + part * rows) // page_size, (first_key + part * rows) % page_size
            page = T.bounded(tensor, 1, work.k_length - index * page_size)
            box = _box(page, (self.page_table[work.k_batch, index], token, work.kv_head), rows, stream)
            slot = stream.acquire_for_boxes(cursor)
            T.sync_warp()
            if T.thread_in_role() < config.keys // rows:
                load_box(box, stream.tiles[slot.stage, part * rows : (part + 1) * rows, :], slot.full, self.streams)


class _Gather:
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
    def load(self, stream: Stream, cursor: Cursor, work: Any, first_key: Any) -> None:
        slot, column, columns = cursor.acquire(), stream.first_column, stream.whole_columns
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


class _PageFeed:
    """One stream's rows, from a whole warpgroup. It looks a block's pages up while the block before is in flight."""

    @T.macro
    def __init__(self, stream: Stream, page_table: Any, work: Any) -> None:
        self.stream, self.page_table, self.work, self.cursor = stream, page_table, work, Cursor(stream.ring)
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
        slot, columns = self.cursor.acquire(), stream.whole_columns
        source = T.gather(stream.tensor[:, :, self.work.kv_head, :columns], self.pages, tokens)
        T.async_copy(source, stream.tiles[slot.stage, :, :columns], commit=False)
        T.mbarrier_arrive_after_copies(slot.full)
