"""Sparse attention on 8 to 32 heads a block, which is bound by the gather.

A `wgmma` has 64 rows but any multiple of 8 columns, so both products are transposed, and heads are their columns.
One warpgroup gathers and one computes. They share a ring of pieces, each some columns of a step's rows, so that
memory goes back to the gather as soon as a part of a step is done. A tile's output leaves through the same ring.
"""

import math
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._kernels.mla.epilogue import Results
from tilewright._kernels.mla.scheduler import STEP, VALUES, Tile, Work
from tilewright._kernels.mla.softmax import Softmax

THREADS = 256
ROOM = 222 * 1024  # shared memory, less barriers and the scratch of reductions


class Pieces:
    @T.macro
    def __init__(self, work: Work) -> None:
        size, heads = work.size, work.schedule.heads
        width = 192 if size % 192 == 0 else 128
        self.columns = [slice(start, start + width) for start in T.static_range(0, size, width)][::-1]
        count = (ROOM - 2 * heads * (size + STEP)) // (2 * STEP * width + 4 * STEP)
        self.slots = T.alloc_shared((count, STEP, width), T.bfloat16)
        self.rows = T.alloc_shared((count, STEP), T.int32)  # a step's indices come with its last piece
        self.pipeline = Pipeline(count, consumers=1, producers=128)
        self.out_width = VALUES if heads * VALUES <= STEP * width else VALUES // 2  # of the output, in one piece


@T.macro
def attend(work: Work, results: Results) -> None:
    pieces = Pieces(work)
    with T.ws(0, auto_sync=False):
        Attender(work, results, pieces).run()
    with T.ws(1, auto_sync=False):
        gather(work, pieces)


@T.macro
def gather(work: Work, pieces: Pieces) -> None:
    cursor = PipelineState(pieces.pipeline)
    rows, next_rows = T.alloc_fragment(STEP, T.int32), T.alloc_fragment(STEP, T.int32)
    for number in work.own_tiles():
        tile = work.tile(number)
        work.read_rows(tile, 0, next_rows)
        for step in T.serial(tile.steps, unroll=False):
            T.copy(next_rows, rows)
            work.read_rows(tile, step + 1, next_rows)
            for columns in pieces.columns:
                slot = cursor.producer_acquire()
                T.async_copy(T.gather(work.kv[:, columns], rows), pieces.slots[slot.stage], commit=False)
                if columns is pieces.columns[-1]:
                    work.copy_rows(tile, step, pieces.rows[slot.stage])
                T.mbarrier_arrive_after_copies(slot.full)
        if work.schedule.splits == 1:
            for _ in T.static_range(0, VALUES, pieces.out_width):  # empty pieces, through which the output leaves
                T.mbarrier_arrive(cursor.producer_acquire().full)
    for _ in T.serial(pieces.pipeline.stages, unroll=False):  # these threads must outlive their copies
        cursor.producer_acquire()


class Attender:
    @T.macro
    def __init__(self, work: Work, results: Results, pieces: Pieces) -> None:
        self.work, self.results, self.pieces, self.cursor = work, results, pieces, PipelineState(pieces.pipeline)
        self.heads = heads = work.schedule.heads
        self.q = T.alloc_shared((heads, work.size), T.bfloat16)
        self.q_full = T.alloc_barrier(1)
        self.weights = T.alloc_shared((heads, STEP), T.bfloat16)
        self.votes = T.alloc_shared(4, T.int32)
        self.summary = T.alloc_shared((3, heads), T.float32)
        self.scores = T.alloc_fragment((STEP, heads), T.float32)
        self.out = T.alloc_fragment((VALUES, heads), T.float32)
        self.softmax = Softmax(heads, 0, results.scale_log2)

    @T.macro
    def run(self) -> None:
        work, phase = self.work, T.alloc_var(T.int32)
        self.load_q(work.first_tile)
        T.clear(self.scores)
        for number in work.own_tiles():
            tile = work.tile(number)
            sinks = self.results.read_sinks(tile.head, self.heads)
            T.clear(self.out)
            self.softmax.reset()
            T.mbarrier_wait_parity(self.q_full, phase)
            phase ^= 1
            for step in T.serial(tile.steps, unroll=False):
                held = self.score(tile, step)
                self.weigh()
                if work.schedule.splits == 1 and step == tile.steps - 1 and number + work.clusters < work.tile_count:
                    self.load_q(number + work.clusters)
                self.sum_values(held)
            self.results.finish(tile, self.softmax, sinks, self.softmax.shrink, self.summary)
            self.write(tile)

    @T.macro
    def load_q(self, number: Any) -> None:
        query, head = self.work.place(number)
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.q_full, T.size_in_bytes(self.q))
            T.tma_load(
                self.work.q[query, head : head + self.heads, :], self.q, self.q_full, eviction_policy="evict_first"
            )

    @T.macro
    def score(self, tile: Tile, step: Any) -> list[Any]:
        """Returns the pieces that hold this step's rows."""
        pieces, scores, live = self.pieces, self.scores, T.alloc_fragment(STEP, T.bool)
        held: list[Any] = []
        for columns in pieces.columns:
            slot = self.cursor.consumer_wait()
            T.wgmma_gemm(pieces.slots[slot], self.q[:, columns], scores, transpose_B=True, clear_accum=not held)
            held.append(slot)
        for key in T.Parallel(STEP):
            live[key] = self.work.is_live(tile, step, key, pieces.rows[held[-1], key])
        T.wait_wgmma(0)
        for key, head in T.Parallel(STEP, self.heads):
            scores[key, head] = scores[key, head] if live[key] else -math.inf
        return held

    @T.macro
    def weigh(self) -> None:
        softmax = self.softmax
        softmax.observe(self.scores)
        if self.any_in_role(softmax.must_catch_up()):
            softmax.catch_up(self.scores)
            for column, head in T.Parallel(VALUES, self.heads):
                self.out[column, head] *= softmax.shrink[head]
        softmax.weigh(self.scores)
        for key, head in T.Parallel(STEP, self.heads):
            self.weights[head, key] = self.scores[key, head]
        T.fence_proxy_async()
        T.sync_threads()

    @T.macro
    def any_in_role(self, test: Any) -> Any:
        """Whether a test holds in any thread. Another barrier must come before the next vote."""
        vote, votes = T.warp_any(test), self.votes
        if T.thread_in_role() % 32 == 0:
            votes[T.thread_in_role() // 32] = vote
        T.sync_threads()
        return T.uniform(votes[0] | votes[1] | votes[2] | votes[3]) != 0

    @T.macro
    def sum_values(self, held: list[Any]) -> None:
        for index, (slot, columns) in enumerate(zip(held, self.pieces.columns, strict=True)):
            part = slice(columns.start, min(columns.stop, VALUES))
            values = self.pieces.slots[slot, :, : part.stop - part.start]
            T.wgmma_gemm(values, self.weights, self.out[part, :], transpose_A=True, transpose_B=True)
            if index:
                T.wait_wgmma(1)
                self.pieces.pipeline.consumer_release(held[index - 1])
        T.wait_wgmma(0)
        self.pieces.pipeline.consumer_release(held[-1])

    @T.macro
    def write(self, tile: Tile) -> None:
        heads, width = self.heads, self.pieces.out_width
        if self.work.schedule.splits > 1:
            for column, head in T.Parallel(VALUES, heads):
                self.q[head, column] = self.out[column, head]
            parts = [T.remote(self.q, rank) for rank in T.static_range(self.work.schedule.splits)]
            self.results.merge(tile, self.summary, parts, 0, VALUES)
        else:
            held = []
            for first in T.static_range(0, VALUES, width):
                held.append(self.cursor.consumer_wait())
                staged = T.overlay(self.pieces.slots[held[-1]], (heads, width), T.bfloat16)
                for column, head in T.Parallel(width, heads):
                    staged[head, column] = self.out[first + column, head] * self.softmax.shrink[head]
                T.fence_proxy_async()
                T.sync_threads()
                if T.elect():
                    T.tma_store(
                        staged, self.results.out[tile.query, tile.head : tile.head + heads, first : first + width]
                    )
            if T.elect():
                T.tma_store_wait()
            for slot in held:
                self.pieces.pipeline.consumer_release(slot)
