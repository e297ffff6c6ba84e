"""A block's queries, keys and values in shared memory, and the persistent producer that brings them."""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.attention.sources import Boxes, RowByRow, Stream, box_of
from tilewright._kernels.attention.work import Rows, WorkQueue
from tilewright._kernels.common.pipeline import PipelineState

TRANSPOSERS = 2  # the last warps of the producer, for 8-bit values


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
    def load(self, queue: WorkQueue, streams: Any) -> None:
        """Run by the producer's first warp. Keys that `streams` push nothing else out of L2."""
        config, gathers = self.config, self.config.source in ("rows", "elements")
        source = RowByRow(config, self.page_table) if gathers else Boxes(config, self.page_table, streams)
        queries, keys, values = [
            PipelineState(stream.pipeline) for stream in (self.queries, self.keys, self.stored_values)
        ]
        for work in queue.follow():
            if not config.packs_heads:
                self._load_queries(work, queries)
            for first_key in T.serial(work.last_key, work.first_key - 1, -config.keys, unroll=False):
                source.locate(self.keys.tensor, work, T.assume_within(first_key, 0))
                source.load(self.keys, keys, work, T.assume_within(first_key, 0))
                source.load(self.stored_values, values, work, T.assume_within(first_key, 0))

    @T.macro
    def _load_queries(self, work: Any, cursor: PipelineState) -> None:
        stream = self.queries
        q = T.bounded(stream.tensor, 1, work.q_start + work.q_length) if self.config.general else stream.tensor
        box = box_of(q, (work.q_batch, work.q_start + work.first_row, work.head), self.config.rows, stream)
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
                stage, slot = (
                    PipelineState(stored.pipeline, done).consumer_wait(),
                    PipelineState(turned.pipeline, done).producer_acquire(),
                )
                done += 1
                height = 32 if config.value_size > 192 else config.keys
                for top in T.static_range(0, config.keys, height):
                    source = stored.tiles[stage, top : top + height, : turned.tiles.shape[1]]
                    T.transpose_bytes(source, turned.tiles[slot.stage, :, top : top + height])
                T.fence_proxy_async()
                T.mbarrier_arrive(slot.full)
                T.mbarrier_arrive(stored.pipeline.empty[stage])
                T.sync_warp()
