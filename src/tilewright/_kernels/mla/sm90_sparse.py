"""Sparse attention on 64 heads a block, which is bound by the tensor cores.

Three warpgroups pass slots of shared memory round a ring. The scorer holds q in registers and turns each step's keys
into weights. Two summers each own half of the output's columns: they add weights times values, and then refill their
half of the slot. Between two tiles comes a turnover slot, which brings the next q in and takes the last output away.
So neither needs memory of its own, and three slots fit.
"""

import math
from collections.abc import Callable
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState, Slot
from tilewright._kernels.mla.epilogue import Results
from tilewright._kernels.mla.scheduler import STEP, VALUES, Tile, Work
from tilewright._kernels.mla.softmax import Softmax

HEADS, THREADS, SLOTS = 64, 384, 3
HALF = VALUES // 2
HELD = 496  # the columns of q that fit in the scorer's registers; the rest stays in shared memory
ROTARY = slice(VALUES, VALUES + STEP)  # holds the keys' last columns, if they have 576, and then their weights


class Shared:
    @T.macro
    def __init__(self, size: int) -> None:
        self.slots = T.alloc_shared((SLOTS, STEP, ROTARY.stop), T.bfloat16)
        self.q_rest = T.alloc_shared((HEADS, size - HELD), T.bfloat16)
        self.factors = T.alloc_shared((SLOTS, HEADS), T.float32)  # multiply the output before a slot is used
        if size > VALUES:  # memory is full, so a step's indices wait where its factors will be
            self.rows = T.overlay(self.factors, (SLOTS, STEP), T.int32)
        else:
            self.rows = T.alloc_shared((SLOTS, STEP), T.int32)
        self.halves = Pipeline(
            2 * SLOTS, consumers=4, producers=128 + 1
        )  # the scorer's warps read a half, and a summer fills it
        self.weights_read = T.alloc_named_barrier(256, SLOTS)

    def summary(self) -> Any:
        return T.overlay(self.q_rest, (3, HEADS), T.float32)


def slot_of(half: Any) -> Any:
    return T.assume_within(half, 0, 2 * SLOTS - 1) // 2


@T.macro
def attend(work: Work, results: Results) -> None:
    shared = Shared(work.size)
    with T.ws(0, auto_sync=False):
        T.inc_max_nreg(184)
        Scorer(work, results, shared).run()
    with T.replicated(1, 2, auto_sync=False) as side:
        T.dec_max_nreg(160)
        sum_values(work, results, shared, side)


class Scorer:
    @T.macro
    def __init__(self, work: Work, results: Results, shared: Shared) -> None:
        self.work, self.results, self.shared, self.cursor = work, results, shared, PipelineState(shared.halves)
        self.q = T.alloc_fragment((HEADS, HELD), T.bfloat16)
        self.scores = T.alloc_fragment((HEADS, STEP), T.float32)
        self.factors = T.alloc_fragment(HEADS, T.float32)
        self.softmax = Softmax(HEADS, 1, results.scale_log2)
        self.weighed = T.alloc_var(T.int32)  # the slot whose weights are ready

    @T.macro
    def run(self) -> None:
        T.clear(self.factors)
        for number in self.work.own_tiles():
            tile = self.work.tile(number)
            self.turn_over(takes_q=True)
            self.softmax.reset()
            for step in T.serial(tile.steps, unroll=False):
                self.weigh(self.score(tile, step))
            self.publish(self.weighed)
            sinks = self.results.read_sinks(tile.head, HEADS)
            self.results.finish(tile, self.softmax, sinks, self.factors, self.shared.summary())
        self.turn_over(takes_q=False)

    @T.macro
    def publish(self, slot: Any) -> None:
        lane = T.thread_in_role() % 32
        T.sync_warp()
        if lane < 2:
            T.mbarrier_arrive(self.shared.halves.empty[2 * slot + lane])

    @T.macro
    def turn_over(self, takes_q: bool) -> None:
        shared, slot = self.shared, slot_of(self.cursor.consumer_wait())
        self.cursor.consumer_wait()
        T.copy(self.factors, shared.factors[slot])
        if takes_q:
            T.copy(shared.slots[slot, :, HELD : self.work.size], shared.q_rest)
            T.copy(shared.slots[slot, :, :HELD], self.q)
            T.fence_proxy_async()
            T.sync_threads()
        self.publish(slot)

    @T.macro
    def score(self, tile: Tile, step: Any) -> Any:
        work, q, scores, lane = self.work, self.q, self.scores, T.thread_in_role() % 32
        slot = slot_of(self.cursor.consumer_wait())
        keys = self.shared.slots[slot]
        T.wgmma_gemm(q[:, :HALF], keys[:, :HALF], scores, transpose_B=True, clear_accum=True)
        self.cursor.consumer_wait()
        T.wgmma_gemm(q[:, HALF:], keys[:, HALF:HELD], scores, transpose_B=True)
        if step > 0:  # only now, so that the last step's sums start as these products end, and run under the softmax
            self.publish(self.weighed)
        T.wgmma_gemm(self.shared.q_rest, keys[:, HELD : work.size], scores, transpose_B=True)
        live = (work.is_live(tile, step, key, self.shared.rows[slot, key]) for key in (lane, lane + 32))
        low, high = [T.ballot(~test).astype(T.uint64) for test in live]
        T.wait_wgmma(0)
        dead = high << 32 | low
        if dead != 0:
            for head, key in T.Parallel(HEADS, STEP):
                # In two shifts, of which only the first differs among threads: that saves registers.
                scores[head, key] = -math.inf if T.opaque(dead >> key % 8) >> key // 8 * 8 & 1 else scores[head, key]
        return slot

    @T.macro
    def weigh(self, slot: Any) -> None:
        self.softmax.observe(self.scores)
        T.fill(self.softmax.shrink, 1)
        if T.warp_any(self.softmax.must_catch_up()):
            self.softmax.catch_up(self.scores)
        self.softmax.weigh(self.scores)
        if self.work.size > VALUES:
            T.sync_threads()  # every warp has read what the weights and factors replace
        T.copy(self.softmax.shrink, self.shared.factors[slot])
        T.copy(self.scores, self.shared.slots[slot, :, ROTARY])
        T.fence_proxy_async()
        self.weighed = slot


class Feed:
    """Fills one half of each slot, a whole ring ahead of the sums: a tile's q, then its steps, then the next q."""

    @T.macro
    def __init__(self, work: Work, shared: Shared, side: Any) -> None:
        self.work, self.shared, self.side = work, shared, side
        self.number = T.alloc_var(T.int32, work.first_tile)
        self.step = T.alloc_var(T.int32, -1)  # -1 stands for q
        self.tile = [T.alloc_var(T.int32) for _ in Tile._fields]
        self.rows = T.alloc_fragment(STEP, T.int32)

    @T.macro
    def refill(self, half: Slot) -> None:
        work = self.work

        def load_q(columns: slice, target: Any) -> None:
            source = work.q[query, head : head + HEADS, columns]
            T.tma_copy(source, target, half.full, eviction_policy="evict_first")

        def gather(columns: slice, target: Any) -> None:
            T.async_copy(T.gather(work.kv[:, columns], self.rows), target, commit=False)

        if T.elect():  # releases the summer's loads of the factors, which an arrival after copies does not
            T.mbarrier_arrive(half.full)
        if self.number >= work.tile_count:
            T.mbarrier_arrive(half.full)  # the last output still needs its turnover
        else:
            if self.step < 0:
                query, head = work.place(self.number)
                self.fill(slot_of(half.stage), load_q)
                for field, value in enumerate(work.tile(self.number)):
                    self.tile[field] = value
            else:
                self.fill(slot_of(half.stage), gather)
                if self.side == 1:
                    work.copy_rows(Tile(*self.tile), self.step, self.shared.rows[slot_of(half.stage)])
            T.mbarrier_arrive_after_copies(half.full)
            self.step += 1
            tile = Tile(*self.tile)
            if self.step < tile.steps:
                work.read_rows(tile, self.step, self.rows)
            else:
                self.step = -1
                self.number += work.clusters

    @T.macro
    def fill(self, slot: Any, load: Callable[[slice, Any], None]) -> None:
        """The second summer also fills the rotary columns, once the first has read the weights that lay there."""
        shared, own = self.shared, slice(self.side * HALF, self.side * HALF + HALF)
        has_rotary = self.work.size > VALUES
        if has_rotary and self.side == 0:
            T.named_barrier_arrive(shared.weights_read[slot])
        load(own, shared.slots[slot, :, own])
        if has_rotary and self.side == 1:
            T.sync_threads(shared.weights_read[slot])
            load(ROTARY, shared.slots[slot, :, ROTARY])


@T.macro
def sum_values(work: Work, results: Results, shared: Shared, side: Any) -> None:
    cursor, feed, own = PipelineState(shared.halves), Feed(work, shared, side), slice(side * HALF, side * HALF + HALF)
    out = T.alloc_fragment((HEADS, HALF), T.float32)
    factors = T.alloc_fragment(HEADS, T.float32)

    def take_half() -> Slot:
        half = cursor.producer_acquire()
        cursor.advance()  # past the other summer's
        return half

    cursor.stage = side
    for _ in T.serial(SLOTS + 1, unroll=False):  # the empty ring, and the turnover that brings the first q
        feed.refill(take_half())
    for number in work.own_tiles():
        tile = work.tile(number)
        for step in T.serial(tile.steps, unroll=False):
            if work.schedule.splits > 1:
                T.anew()
            half = take_half()
            slot = slot_of(half.stage)
            T.copy(shared.factors[slot], factors)
            shrinks = T.alloc_var(T.bool)
            for head in T.Parallel(HEADS):
                shrinks |= factors[head] != 1
            if T.warp_any(shrinks & (step > 0)):
                for head, column in T.Parallel(HEADS, HALF):
                    out[head, column] *= factors[head]
            T.wgmma_gemm(shared.slots[slot, :, ROTARY], shared.slots[slot, :, own], out, clear_accum=step == 0)
            T.wait_wgmma(0)
            T.sync_threads()
            feed.refill(half)

        half = take_half()
        slot = slot_of(half.stage)
        T.copy(shared.factors[slot], factors)
        staged = shared.slots[slot, :, own]
        for head, column in T.Parallel(HEADS, HALF):
            staged[head, column] = out[head, column] * factors[head]
        if work.schedule.splits > 1:
            parts = [T.remote(shared.slots, rank)[slot, :, own] for rank in T.static_range(work.schedule.splits)]
            results.merge(tile, shared.summary(), parts, own.start, HALF)
        else:
            T.fence_proxy_async()
            T.sync_threads()
            if T.elect():
                target = results.out[tile.query, tile.head : tile.head + HEADS, own]
                T.tma_store(staged, target)
                T.tma_store_wait()
            T.sync_threads()
            feed.refill(half)
