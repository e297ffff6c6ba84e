"""Sparse attention on 8 to 32 heads a block, which is bound by the gather.

A `wgmma` has 64 rows but any multiple of 8 columns, so both GEMMs swap their operands: heads are the columns.
One warpgroup gathers, one runs QK and the softmax, and one runs PV. Each stage of their pipeline holds some columns of
a step's rows, so that memory goes back to the gather as soon as a part of a step is done. A tile's output leaves
through the same stages.
"""

import math

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla.epilogue import Epilogue
from tilewright._kernels.mla.scheduler import Scheduler, WorkTile
from tilewright._kernels.mla.softmax import Softmax

P_STAGES = 2
FREE_BYTES = 222 * 1024  # shared memory, less barriers and the scratch of reductions


class Shared:
    @T.macro
    def __init__(self, head_dim: int, heads: int) -> None:
        width = 192 if head_dim % 192 == 0 else 128
        self.columns = [slice(start, start + width) for start in T.static_range(0, head_dim, width)][::-1]
        count = (FREE_BYTES - 2 * heads * (head_dim + P_STAGES * BLOCK_N)) // (2 * BLOCK_N * width + 4 * BLOCK_N)
        self.tiles = T.alloc_shared((count, BLOCK_N, width), T.bfloat16)
        self.rows = T.alloc_shared((count, BLOCK_N), T.int32)  # a step's indices come with its last stage
        self.kv = Pipeline(count, consumers=1, producers=128)
        self.out_stages = 1 if heads * HEAD_DIM_V <= BLOCK_N * width else 2
        self.q = T.alloc_shared((heads, head_dim), T.bfloat16)
        self.stats = T.alloc_shared((3, heads), T.float32)
        # From the QK warpgroup to the PV warpgroup: each step's P, and at last the factors of the output.
        self.weights = Pipeline(P_STAGES, consumers=4, producers=128)
        self.p = T.alloc_shared((P_STAGES, heads, BLOCK_N), T.bfloat16)
        self.factors = T.alloc_shared((P_STAGES, heads), T.float32)
        self.votes = T.alloc_shared((P_STAGES, 4), T.int32, swizzle=0)  # whether each warp needs a rescale

    def rescales(self, stage: T.Int) -> T.Expr:
        votes = self.votes[stage]
        return T.uniform(votes[0] | votes[1] | votes[2] | votes[3]) != 0


@T.macro
def attend(scheduler: Scheduler, epilogue: Epilogue) -> None:
    shared = Shared(scheduler.head_dim, scheduler.config.block_heads)
    with T.ws(0, auto_sync=False):
        QKWarpgroup(scheduler, epilogue, shared).run()
    with T.ws(1, auto_sync=False):
        T.inc_max_nreg(232)
        PVWarpgroup(scheduler, epilogue, shared).run()
    with T.ws(2, auto_sync=False):
        T.dec_max_nreg(104)
        gather(scheduler, shared)


@T.macro
def gather(scheduler: Scheduler, shared: Shared) -> None:
    state = PipelineState(shared.kv)
    rows, next_rows = T.alloc_fragment(BLOCK_N, T.int32), T.alloc_fragment(BLOCK_N, T.int32)

    @T.macro
    def advance() -> None:
        for key in T.Parallel(BLOCK_N):
            rows[key] = T.max(next_rows[key], -1)  # after a plain copy, ptxas would wait for the next loads too

    scheduler.read_rows(scheduler.tile(scheduler.first_tile), 0, next_rows)
    advance()
    for index in scheduler.tile_indices():
        tile = scheduler.tile(index)
        next_tile = scheduler.tile(T.min(index + scheduler.clusters, scheduler.tile_count - 1))
        for step in T.serial(tile.steps, unroll=False):
            if step + 1 < tile.steps:
                scheduler.read_rows(tile, step + 1, next_rows)
            else:
                scheduler.read_rows(next_tile, 0, next_rows)
            for columns in shared.columns:
                slot = state.producer_acquire()
                T.async_copy(T.gather(scheduler.kv[:, columns], rows), shared.tiles[slot.stage], commit=False)
                if columns is shared.columns[-1]:
                    scheduler.copy_rows(tile, step, shared.rows[slot.stage])
                T.mbarrier_arrive_after_copies(slot.full)
            advance()
        if scheduler.config.kv_splits == 1:
            for _ in T.static_range(shared.out_stages):
                T.mbarrier_arrive(state.producer_acquire().full)
    state.drain()


class QKWarpgroup:
    @T.macro
    def __init__(self, scheduler: Scheduler, epilogue: Epilogue, shared: Shared) -> None:
        self.scheduler, self.epilogue, self.shared = scheduler, epilogue, shared
        self.kv_state, self.p_state = PipelineState(shared.kv), PipelineState(shared.weights)
        self.heads = scheduler.config.block_heads
        self.q_full = T.alloc_barrier(1)
        self.acc_s = T.alloc_fragment((BLOCK_N, self.heads), T.float32)
        self.softmax = Softmax(self.heads, 0, epilogue.scale_log2)

    @T.macro
    def run(self) -> None:
        scheduler, shared, phase = self.scheduler, self.shared, T.alloc_var(T.int32)
        self.load_q(scheduler.first_tile)
        T.clear(self.acc_s)
        for index in scheduler.tile_indices():
            tile, next_index = scheduler.tile(index), index + scheduler.clusters
            sinks = self.epilogue.read_sinks(tile.head, self.heads)
            self.softmax.reset()
            T.mbarrier_wait_parity(self.q_full, phase)
            phase ^= 1
            for step in T.serial(tile.steps, unroll=False):
                self.qk(tile, step)
                self.softmax_step()
            if scheduler.config.kv_splits == 1 and next_index < scheduler.tile_count:
                self.load_q(next_index)
            self.epilogue.finish(tile, self.softmax, sinks, self.softmax.alpha, shared.stats)
            slot = self.p_state.producer_acquire()
            T.copy(self.softmax.alpha, shared.factors[slot.stage])
            T.mbarrier_arrive(slot.full)
            self.kv_state.skip(shared.out_stages)

    @T.macro
    def load_q(self, index: T.Int) -> None:
        query, head = self.scheduler.place(index)
        source = self.scheduler.q[query, head : head + self.heads, :]
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.q_full, T.size_in_bytes(self.shared.q))
            T.tma_load(source, self.shared.q, self.q_full, eviction_policy="evict_first")

    @T.macro
    def qk(self, tile: WorkTile, step: T.Int) -> None:
        shared, acc_s, live = self.shared, self.acc_s, T.alloc_fragment(BLOCK_N, T.bool)
        for at, columns in enumerate(shared.columns):
            stage = self.kv_state.consumer_wait()
            T.wgmma_gemm(shared.tiles[stage], shared.q[:, columns], acc_s, transpose_B=True, clear_accum=not at)
        for key in T.Parallel(BLOCK_N):
            live[key] = self.scheduler.is_live(tile, step, key, shared.rows[stage, key])
        T.wait_wgmma(0)
        for key, head in T.Parallel(BLOCK_N, self.heads):
            acc_s[key, head] = acc_s[key, head] if live[key] else -math.inf

    @T.macro
    def softmax_step(self) -> None:
        shared, softmax = self.shared, self.softmax
        softmax.observe(self.acc_s)
        slot, vote = self.p_state.producer_acquire(), T.warp_any(softmax.needs_rescale())
        if T.thread_in_role() % 32 == 0:
            shared.votes[slot.stage, T.thread_in_role() // 32] = vote
        T.sync_threads()
        if shared.rescales(slot.stage):
            softmax.rescale(self.acc_s)
            T.copy(softmax.alpha, shared.factors[slot.stage])
        softmax.exponentiate(self.acc_s)
        for key, head in T.Parallel(BLOCK_N, self.heads):
            shared.p[slot.stage, head, key] = self.acc_s[key, head]
        T.fence_proxy_async()
        T.mbarrier_arrive(slot.full)


class PVWarpgroup:
    @T.macro
    def __init__(self, scheduler: Scheduler, epilogue: Epilogue, shared: Shared) -> None:
        self.scheduler, self.epilogue, self.shared = scheduler, epilogue, shared
        self.kv_state, self.p_state = PipelineState(shared.kv), PipelineState(shared.weights)
        self.heads = scheduler.config.block_heads
        self.acc_o = T.alloc_fragment((HEAD_DIM_V, self.heads), T.float32)

    @T.macro
    def run(self) -> None:
        for index in self.scheduler.tile_indices():
            tile = self.scheduler.tile(index)
            T.clear(self.acc_o)
            for _ in T.serial(tile.steps, unroll=False):
                self.pv()
            p_stage = self.p_state.consumer_wait()
            self.scale(p_stage)
            self.shared.weights.release_by_warp(p_stage)
            self.write(tile)

    @T.macro
    def scale(self, p_stage: T.Int) -> None:
        factors = T.alloc_fragment(self.heads, T.float32)
        T.copy(self.shared.factors[p_stage], factors)
        for column, head in T.Parallel(HEAD_DIM_V, self.heads):
            self.acc_o[column, head] *= factors[head]

    @T.macro
    def pv(self) -> None:
        shared = self.shared
        held, p_stage = [self.kv_state.consumer_wait() for _ in shared.columns], self.p_state.consumer_wait()
        if shared.rescales(p_stage):
            self.scale(p_stage)
        for at, (stage, columns) in enumerate(zip(held, shared.columns, strict=True)):
            span = slice(columns.start, min(columns.stop, HEAD_DIM_V))
            values = shared.tiles[stage, :, : span.stop - span.start]
            T.wgmma_gemm(values, shared.p[p_stage], self.acc_o[span, :], transpose_A=True, transpose_B=True)
            if at:
                T.wait_wgmma(1)
                shared.kv.consumer_release(held[at - 1])
        T.wait_wgmma(0)
        shared.kv.consumer_release(held[-1])
        shared.weights.release_by_warp(p_stage)

    @T.macro
    def write(self, tile: WorkTile) -> None:
        shared, heads, width = self.shared, self.heads, HEAD_DIM_V // self.shared.out_stages
        if self.scheduler.config.kv_splits > 1:
            for column, head in T.Parallel(HEAD_DIM_V, heads):
                shared.q[head, column] = self.acc_o[column, head]
            partials = [T.remote(shared.q, rank) for rank in T.static_range(self.scheduler.config.kv_splits)]
            self.epilogue.combine(tile, shared.stats, partials, 0, HEAD_DIM_V)
        else:
            held, out = [], self.epilogue.out
            for first in T.static_range(0, HEAD_DIM_V, width):
                held.append(self.kv_state.consumer_wait())
                staged = T.overlay(shared.tiles[held[-1]], (heads, width), T.bfloat16)
                for column, head in T.Parallel(width, heads):
                    staged[head, column] = self.acc_o[first + column, head]
                T.fence_proxy_async()
                T.sync_threads()
                if T.elect():
                    T.tma_store(staged, out[tile.query, tile.head : tile.head + heads, first : first + width])
            if T.elect():
                T.tma_store_wait()
            for stage in held:
                shared.kv.consumer_release(stage)
