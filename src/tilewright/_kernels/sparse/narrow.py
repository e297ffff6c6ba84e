"""Sparse attention on 8 to 32 heads a block, which is bound by the gather.

A `wgmma` has 64 rows but any multiple of 8 columns, so both products are transposed, and heads are their columns.
One warpgroup gathers and one computes. They share a ring of pieces, each some columns of a step's rows, so that
memory goes back to the gather as soon as a part of a step is done.
"""

import math
from typing import Any

import tilewright.language as T
from tilewright._kernels.blocks.ring import Cursor, Ring
from tilewright._kernels.sparse.results import Results
from tilewright._kernels.sparse.softmax import Softmax
from tilewright._kernels.sparse.work import STEP, VALUES, Tile, Work

THREADS = 256
ROOM = 222 * 1024  # shared memory, less barriers, indices and the scratch of reductions


class Pieces:
    @T.macro
    def __init__(self, work: Work) -> None:
        size, heads = work.size, work.schedule.heads
        width = 64 if "w64" in work.schedule.variant else 192 if size % 192 == 0 else 128
        self.columns = [slice(start, start + width) for start in T.static_range(0, size, width)][::-1]
        room = 104 * 1024 if "two" in work.schedule.variant else ROOM
        count = (room - 2 * heads * (size + STEP)) // (2 * STEP * width + 4 * STEP)
        self.slots = T.alloc_shared((count, STEP, width), T.bfloat16)
        self.rows = T.alloc_shared((count, STEP), T.int32)  # a step's indices come with its last piece
        self.ring = Ring(count, readers=1, writers=128)
        self.out_width = min(VALUES, 2 ** (STEP * width // heads).bit_length() // 2)  # what a piece can hold of a tile


@T.macro
def attend(work: Work, results: Results) -> None:
    pieces = Pieces(work)
    if "two" in work.schedule.variant:
        T.annotate_min_blocks_per_sm(2)
    with T.ws(0, auto_sync=False):
        if "two" in work.schedule.variant:
            T.inc_max_nreg(200)
        Attender(work, results, pieces).run()
    with T.ws(1, auto_sync=False):
        if "two" in work.schedule.variant:
            T.dec_max_nreg(56)
        gather(work, pieces)


@T.macro
def gather(work: Work, pieces: Pieces) -> None:
    cursor = Cursor(pieces.ring)
    rows, next_rows = T.alloc_fragment(STEP, T.int32), T.alloc_fragment(STEP, T.int32)
    for number in work.own_tiles():
        tile = work.tile(number)
        work.read_rows(tile, 0, next_rows)
        for step in T.serial(tile.steps, unroll=False):
            T.copy(next_rows, rows)
            work.read_rows(tile, step + 1, next_rows)
            for columns in pieces.columns:
                slot = cursor.acquire()
                if "noload" not in work.schedule.variant:
                    T.async_copy(T.gather(work.kv[:, columns], rows), pieces.slots[slot.stage], commit=False)
                if columns is pieces.columns[-1]:
                    work.copy_rows(tile, step, pieces.rows[slot.stage])
                T.mbarrier_arrive_after_copies(slot.full)
        if work.schedule.splits == 1:
            for _ in T.static_range(0, VALUES, pieces.out_width):  # empty pieces, through which the output leaves
                T.mbarrier_arrive(cursor.acquire().full)
    for _ in T.serial(pieces.ring.stages, unroll=False):  # these threads must outlive their copies
        cursor.acquire()


class Attender:
    @T.macro
    def __init__(self, work: Work, results: Results, pieces: Pieces) -> None:
        self.work, self.results, self.pieces, self.cursor = work, results, pieces, Cursor(pieces.ring)
        self.heads = heads = work.schedule.heads
        self.q = T.alloc_shared((heads, work.size), T.bfloat16)
        self.weights = T.alloc_shared((heads, STEP), T.bfloat16)
        self.votes = T.alloc_shared(4, T.int32)
        self.summary = T.alloc_shared((3, heads), T.float32)
        self.products = T.alloc_fragment((STEP, heads), T.float32)
        self.scores = T.alloc_fragment((STEP, heads), T.float32)
        self.out = T.alloc_fragment((VALUES, heads), T.float32)
        self.softmax = Softmax(heads, 0, results.scale_log2)

    @T.macro
    def run(self) -> None:
        work, columns = self.work, self.pieces.columns
        early = next((n for n in (1, 2, 3) if f"a{n}" in work.schedule.variant), 0)
        self.load_q(work.first_tile)
        T.clear(self.products)
        for number in work.own_tiles():
            tile = work.tile(number)
            T.clear(self.out)
            self.softmax.reset()
            T.ptx_wait_group(0)
            T.fence_proxy_async()
            T.sync_threads()
            sinks = self.results.read_sinks(tile.head, self.heads)
            if early:
                held = [T.alloc_var(T.int32, slot) for slot in self.multiply(columns)]
                for step in T.serial(tile.steps - 1, unroll=False):
                    self.mask(tile, step, held[-1])
                    coming = self.multiply(columns[:early])
                    self.weigh()
                    self.sum_values(held)
                    for index, slot in enumerate(coming + self.multiply(columns[early:])):
                        held[index] = slot
                self.mask(tile, tile.steps - 1, held[-1])
                self.weigh()
                self.sum_values(held)
            else:
                for step in T.serial(tile.steps, unroll=False):
                    slots = self.multiply(columns)
                    self.mask(tile, step, slots[-1])
                    self.weigh()
                    self.sum_values(slots)
            if work.schedule.splits == 1 and number + work.clusters < work.tile_count:
                self.load_q(number + work.clusters)
            self.results.finish(tile, self.softmax, sinks, self.softmax.shrink, self.summary)
            self.write(tile)

    @T.macro
    def load_q(self, number: Any) -> None:
        query, head = self.work.place(number)
        T.async_copy(self.work.q[query, head : head + self.heads, :], self.q)

    @T.macro
    def multiply(self, parts: list[slice]) -> list[Any]:
        """Starts to multiply these columns of a step's keys by q, and returns the pieces that hold them."""
        held = []
        for columns in parts:
            slot, is_first = self.cursor.take(), columns is self.pieces.columns[0]
            if "nomath" not in self.work.schedule.variant or is_first:
                keys = self.pieces.slots[slot]
                T.wgmma_gemm(keys, self.q[:, columns], self.products, transpose_B=True, clear_accum=is_first)
            held.append(slot)
        return held

    @T.macro
    def mask(self, tile: Tile, step: Any, slot: Any) -> None:
        live = T.alloc_fragment(STEP, T.bool)
        for key in T.Parallel(STEP):
            live[key] = self.work.is_live(tile, step, key, self.pieces.rows[slot, key])
        T.wait_wgmma(0)
        for key, head in T.Parallel(STEP, self.heads):
            self.scores[key, head] = self.products[key, head] if live[key] else -math.inf

    @T.macro
    def weigh(self) -> None:
        softmax = self.softmax
        softmax.observe(self.scores)
        lags = T.alloc_var(T.bool)
        for head in T.Parallel(self.heads):
            lags |= softmax.lags(head)
        if self.any_in_role(lags):
            softmax.catch_up()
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
        parts = [slice(columns.start, min(columns.stop, VALUES)) for columns in self.pieces.columns]
        for slot, columns in zip(held, parts, strict=True):
            if columns.stop > columns.start and ("nomath" not in self.work.schedule.variant or columns is parts[0]):
                values = self.pieces.slots[slot, :, : columns.stop - columns.start]
                T.wgmma_gemm(values, self.weights, self.out[columns, :], transpose_A=True, transpose_B=True)
        for done, (slot, columns) in enumerate(zip(held, parts, strict=True), 1):
            if columns.stop > columns.start:
                T.wait_wgmma(0 if "nomath" in self.work.schedule.variant else min(len(held) - done, 7))
            self.pieces.ring.release(slot)

    @T.macro
    def write(self, tile: Tile) -> None:
        heads, width = self.heads, self.pieces.out_width
        if self.work.schedule.splits > 1:
            for column, head in T.Parallel(VALUES, heads):
                self.q[head, column] = self.out[column, head]
            self.results.merge(tile, self.summary, lambda rank: T.remote(self.q, rank), 0, VALUES)
        else:
            for first in T.static_range(0, VALUES, width):
                slot = self.cursor.take()
                staged = T.overlay(self.pieces.slots[slot], (heads, width), T.bfloat16)
                for column, head in T.Parallel(width, heads):
                    staged[head, column] = self.out[first + column, head] * self.softmax.shrink[head]
                T.sync_threads()
                T.copy(staged, self.results.out[tile.query, tile.head : tile.head + heads, first : first + width])
                T.sync_threads()
                self.pieces.ring.release(slot)
