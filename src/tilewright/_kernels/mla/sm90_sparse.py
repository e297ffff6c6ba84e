"""Sparse attention on 64 heads a block, which is bound by the tensor cores.

Three warpgroups pass stages of shared memory round a pipeline. The QK warpgroup holds q in registers and turns each
step's keys into P. Two PV warpgroups each own half of the output's columns: they add P times the values, and then
refill their half of the stage. Between two tiles comes a turnover stage, which brings the next q in and takes the
last output away. So neither needs memory of its own, and three stages fit.
"""

import math
from collections.abc import Callable

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState, Slot
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla.epilogue import Epilogue
from tilewright._kernels.mla.halves import HALF, Q_IN_REGS, ROTARY, STAGES, Halves, stage_of, take_half
from tilewright._kernels.mla.scheduler import Scheduler, WorkTile
from tilewright._kernels.mla.softmax import Softmax

BLOCK_HEADS = 64
EARLY = 16  # the keys of a step that are exponentiated while its maxima are still being found
PANEL = 64  # the columns of the output that leave together


class Shared:
    @T.macro
    def __init__(self, head_dim: int) -> None:
        self.tiles = T.alloc_shared((STAGES, BLOCK_N, ROTARY.stop), T.bfloat16)
        self.q_rest = T.alloc_shared((BLOCK_HEADS, head_dim - Q_IN_REGS), T.bfloat16)
        self.factors = T.alloc_shared((STAGES, BLOCK_HEADS), T.float32)  # multiply the output before a stage is used
        if head_dim > HEAD_DIM_V:  # memory is full, so a step's indices wait where its factors will be
            self.rows = T.overlay(self.factors, (STAGES, BLOCK_N), T.int32)
        else:
            self.rows = T.alloc_shared((STAGES, BLOCK_N), T.int32)
        self.halves = Halves()
        self.p_read = T.alloc_named_barrier(256, STAGES)

    def stats(self) -> T.SharedTile:
        return T.overlay(self.q_rest, (3, BLOCK_HEADS), T.float32)


@T.macro
def attend(scheduler: Scheduler, epilogue: Epilogue) -> None:
    shared = Shared(scheduler.head_dim)
    with T.ws(0, auto_sync=False):
        T.inc_max_nreg(184)
        QKWarpgroup(scheduler, epilogue, shared).run()
    with T.replicated(1, 2, auto_sync=False) as side:
        T.dec_max_nreg(160)
        pv_warpgroup(scheduler, epilogue, shared, side)


class QKWarpgroup:
    @T.macro
    def __init__(self, scheduler: Scheduler, epilogue: Epilogue, shared: Shared) -> None:
        self.scheduler, self.epilogue, self.shared = scheduler, epilogue, shared
        self.state = PipelineState(shared.halves)
        self.q = T.alloc_fragment((BLOCK_HEADS, Q_IN_REGS), T.bfloat16)
        self.acc_s = T.alloc_fragment((BLOCK_HEADS, BLOCK_N), T.float32)
        self.factors = T.alloc_fragment(BLOCK_HEADS, T.float32)
        self.softmax = Softmax(BLOCK_HEADS, 1, epilogue.scale_log2)
        self.p_stage = T.alloc_var(T.int32)  # the stage whose P is ready

    @T.macro
    def run(self) -> None:
        T.clear(self.factors)
        for index in self.scheduler.tile_indices():
            tile = self.scheduler.tile(index)
            self.turn_over(takes_q=True)
            self.softmax.reset()
            for step in T.serial(tile.steps, unroll=False):
                self.softmax_step(self.qk(tile, step))
            self.publish_p()
            sinks = self.epilogue.read_sinks(tile.head, BLOCK_HEADS)
            self.epilogue.finish(tile, self.softmax, sinks, self.factors, self.shared.stats())
        self.turn_over(takes_q=False)

    def publish_p(self) -> None:
        T.fence_proxy_async()  # not after P's stores, where the next GEMM would wait for it
        self.shared.halves.publish(self.p_stage)

    @T.macro
    def turn_over(self, takes_q: bool) -> None:
        shared, stage = self.shared, stage_of(self.state.consumer_wait())
        self.state.consumer_wait()
        T.copy(self.factors, shared.factors[stage])
        if takes_q:
            T.copy(shared.tiles[stage, :, Q_IN_REGS : self.scheduler.head_dim], shared.q_rest)
            T.copy(shared.tiles[stage, :, :Q_IN_REGS], self.q)
            T.fence_proxy_async()
            T.sync_threads()
        shared.halves.publish(stage)

    @T.macro
    def qk(self, tile: WorkTile, step: T.Int) -> T.Expr:
        scheduler, q, acc_s, lane = self.scheduler, self.q, self.acc_s, T.thread_in_role() % 32
        stage = stage_of(self.state.consumer_wait())
        keys = self.shared.tiles[stage]
        T.wgmma_gemm(q[:, :HALF], keys[:, :HALF], acc_s, transpose_B=True, clear_accum=True)
        self.state.consumer_wait()
        T.wgmma_gemm(q[:, HALF:], keys[:, HALF:Q_IN_REGS], acc_s, transpose_B=True)
        if step > 0:  # only now, so that the last step's PV starts as these GEMMs end, and runs under the softmax
            self.publish_p()
        T.wgmma_gemm(self.shared.q_rest, keys[:, Q_IN_REGS : scheduler.head_dim], acc_s, transpose_B=True)
        live = (scheduler.is_live(tile, step, key, self.shared.rows[stage, key]) for key in (lane, lane + 32))
        low, high = [T.ballot(~test).astype(T.uint64) for test in live]
        T.wait_wgmma(0)
        dead = high << 32 | low
        if dead != 0:
            for head, key in T.Parallel(BLOCK_HEADS, BLOCK_N):
                # In two shifts, of which only the first differs among threads: that saves registers.
                acc_s[head, key] = -math.inf if T.opaque(dead >> key % 8) >> key // 8 * 8 & 1 else acc_s[head, key]
        return stage

    @T.macro
    def softmax_step(self, stage: T.Int) -> None:
        softmax, acc_s, p = self.softmax, self.acc_s, self.shared.tiles[stage, :, ROTARY]
        early, sums = T.alloc_fragment((BLOCK_HEADS, EARLY), T.bfloat16), T.alloc_fragment(BLOCK_HEADS, T.float32)
        late = T.alloc_fragment((BLOCK_HEADS, BLOCK_N - EARLY), T.float32)
        softmax.observe(acc_s)
        softmax.exponentiate_early(acc_s[:, :EARLY], early, sums)
        T.fill(softmax.alpha, 1)
        if T.warp_any(softmax.needs_rescale()):
            softmax.rescale(acc_s)
            softmax.exponentiate_early(acc_s[:, :EARLY], early, sums)
        for head in T.Parallel(BLOCK_HEADS):
            softmax.row_sum[head] += sums[head]
        if self.scheduler.head_dim > HEAD_DIM_V:
            T.sync_threads()  # every warp has read what P and the factors replace
        T.copy(early, p[:, :EARLY])
        T.copy(softmax.alpha, self.shared.factors[stage])
        T.copy(acc_s[:, EARLY:], late)
        softmax.exponentiate(late)
        T.copy(late, p[:, EARLY:])
        self.p_stage = stage


class Loader:
    """Fills one half of each stage, a whole pipeline ahead of PV: a tile's q, then its steps, then the next q."""

    @T.macro
    def __init__(self, scheduler: Scheduler, shared: Shared, side: T.Int) -> None:
        self.scheduler, self.shared, self.side = scheduler, shared, side
        self.index = T.alloc_var(T.int32, scheduler.first_tile)
        self.step = T.alloc_var(T.int32, -1)  # -1 stands for q
        self.tile = [T.alloc_var(T.int32) for _ in WorkTile._fields]
        self.rows = T.alloc_fragment(BLOCK_N, T.uint32)  # unsigned, for shorter address arithmetic

    @T.macro
    def refill(self, half: Slot) -> None:
        scheduler = self.scheduler

        def load_q(columns: slice, target: T.Tile) -> None:
            source = scheduler.q[query, head : head + BLOCK_HEADS, columns]
            T.tma_copy(source, target, half.full, eviction_policy="evict_first")

        def gather(columns: slice, target: T.Tile) -> None:
            T.async_copy(T.gather(scheduler.kv[:, columns], self.rows), target, commit=False)

        if T.elect():  # releases this warpgroup's loads of the factors, which an arrival after copies does not
            T.mbarrier_arrive(half.full)
        if self.index >= scheduler.tile_count:
            T.mbarrier_arrive(half.full)  # the last output still needs its turnover
        else:
            if self.step < 0:
                query, head = scheduler.place(self.index)
                self.fill(stage_of(half.stage), load_q)
                for field, value in enumerate(scheduler.tile(self.index)):
                    self.tile[field] = value
            else:
                self.fill(stage_of(half.stage), gather)
                if self.side == 1:
                    scheduler.copy_rows(WorkTile(*self.tile), self.step, self.shared.rows[stage_of(half.stage)])
            T.mbarrier_arrive_after_copies(half.full)
            self.step += 1
            tile = WorkTile(*self.tile)
            if self.step < tile.steps:
                scheduler.read_rows(tile, self.step, self.rows)
            else:
                self.step = -1
                self.index += scheduler.clusters

    @T.macro
    def fill(self, stage: T.Int, load: Callable[[slice, T.Tile], None]) -> None:
        """The second PV warpgroup also fills the rotary columns, once the first has read the P that lay there."""
        shared, own = self.shared, slice(self.side * HALF, self.side * HALF + HALF)
        has_rotary = self.scheduler.head_dim > HEAD_DIM_V
        if has_rotary and self.side == 0:
            T.named_barrier_arrive(shared.p_read[stage])
        load(own, shared.tiles[stage, :, own])
        if has_rotary and self.side == 1:
            T.sync_threads(shared.p_read[stage])
            load(ROTARY, shared.tiles[stage, :, ROTARY])


@T.macro
def pv_warpgroup(scheduler: Scheduler, epilogue: Epilogue, shared: Shared, side: T.Int) -> None:
    state, loader = PipelineState(shared.halves), Loader(scheduler, shared, side)
    own = slice(side * HALF, side * HALF + HALF)
    acc_o = T.alloc_fragment((BLOCK_HEADS, HALF), T.float32)
    factors = T.alloc_fragment(BLOCK_HEADS, T.float32)

    state.stage = side
    for _ in T.serial(STAGES + 1, unroll=False):  # the empty stages, and the turnover that brings the first q
        loader.refill(take_half(state))
    for index in scheduler.tile_indices():
        tile = scheduler.tile(index)
        for step in T.serial(tile.steps, unroll=False):
            if scheduler.config.kv_splits > 1:
                T.anew()
            half = take_half(state)
            stage = stage_of(half.stage)
            T.copy(shared.factors[stage], factors)
            rescales = T.alloc_var(T.bool)
            for head in T.Parallel(BLOCK_HEADS):
                rescales |= factors[head] != 1
            if T.warp_any(rescales & (step > 0)):
                for head, column in T.Parallel(BLOCK_HEADS, HALF):
                    acc_o[head, column] *= factors[head]
            T.wgmma_gemm(shared.tiles[stage, :, ROTARY], shared.tiles[stage, :, own], acc_o, clear_accum=step == 0)
            if scheduler.head_dim > HEAD_DIM_V:
                T.anew()  # at the loop's top, ptxas would make the GEMM wait for the next indices
            T.wait_wgmma(0)
            T.sync_threads()
            loader.refill(half)

        half = take_half(state)
        stage = stage_of(half.stage)
        T.copy(shared.factors[stage], factors)
        staged = shared.tiles[stage, :, own]
        if scheduler.config.kv_splits > 1:
            for head, column in T.Parallel(BLOCK_HEADS, HALF):
                staged[head, column] = acc_o[head, column] * factors[head]
            ranks = T.static_range(scheduler.config.kv_splits)
            partials = [T.remote(shared.tiles, rank)[stage, :, own] for rank in ranks]
            epilogue.combine(tile, shared.stats(), partials, own.start, HALF)
        else:
            for first in T.static_range(0, HALF, PANEL):
                for head, column in T.Parallel(BLOCK_HEADS, PANEL):
                    staged[head, first + column] = acc_o[head, first + column] * factors[head]
                T.fence_proxy_async()
                T.sync_threads()
                if T.elect():
                    columns = slice(own.start + first, own.start + first + PANEL)
                    target = epilogue.out[tile.query, tile.head : tile.head + BLOCK_HEADS, columns]
                    T.tma_store(staged[:, first : first + PANEL], target, eviction_policy="evict_first")
            if T.elect():
                T.tma_store_wait()
            T.sync_threads()
            loader.refill(half)
