"""Sparse attention on 8 to 32 heads a block, which is bound by the gather.

A `wgmma` has 64 rows but any multiple of 8 columns, so both GEMMs swap their operands: heads are the columns.
One warpgroup gathers and one computes. Each stage of their pipeline holds some columns of a step's rows, so that
memory goes back to the gather as soon as a part of a step is done. A tile's output leaves through the same stages.
"""

import math

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V
from tilewright._kernels.mla.epilogue import Epilogue
from tilewright._kernels.mla.scheduler import Scheduler, WorkTile
from tilewright._kernels.mla.softmax import Softmax

THREADS = 256
FREE_BYTES = 222 * 1024  # shared memory, less barriers and the scratch of reductions


class Stages:
    @T.macro
    def __init__(self, scheduler: Scheduler) -> None:
        head_dim, heads = scheduler.head_dim, scheduler.config.block_heads
        width = 192 if head_dim % 192 == 0 else 128
        self.columns = [slice(start, start + width) for start in T.static_range(0, head_dim, width)][::-1]
        count = (FREE_BYTES - 2 * heads * (head_dim + BLOCK_N)) // (2 * BLOCK_N * width + 4 * BLOCK_N)
        self.tiles = T.alloc_shared((count, BLOCK_N, width), T.bfloat16)
        self.rows = T.alloc_shared((count, BLOCK_N), T.int32)  # a step's indices come with its last stage
        self.pipeline = Pipeline(count, consumers=1, producers=128)
        self.out_width = (
            HEAD_DIM_V if heads * HEAD_DIM_V <= BLOCK_N * width else HEAD_DIM_V // 2
        )  # of the output, in one stage


@T.macro
def attend(scheduler: Scheduler, epilogue: Epilogue) -> None:
    stages = Stages(scheduler)
    with T.ws(0, auto_sync=False):
        Consumer(scheduler, epilogue, stages).run()
    with T.ws(1, auto_sync=False):
        gather(scheduler, stages)


@T.macro
def gather(scheduler: Scheduler, stages: Stages) -> None:
    state = PipelineState(stages.pipeline)
    rows, next_rows = T.alloc_fragment(BLOCK_N, T.int32), T.alloc_fragment(BLOCK_N, T.int32)
    for index in scheduler.tile_indices():
        tile = scheduler.tile(index)
        scheduler.read_rows(tile, 0, next_rows)
        for step in T.serial(tile.steps, unroll=False):
            T.copy(next_rows, rows)
            scheduler.read_rows(tile, step + 1, next_rows)
            for columns in stages.columns:
                slot = state.producer_acquire()
                T.async_copy(T.gather(scheduler.kv[:, columns], rows), stages.tiles[slot.stage], commit=False)
                if columns is stages.columns[-1]:
                    scheduler.copy_rows(tile, step, stages.rows[slot.stage])
                T.mbarrier_arrive_after_copies(slot.full)
        if scheduler.config.kv_splits == 1:
            for _ in T.static_range(0, HEAD_DIM_V, stages.out_width):  # empty stages, through which the output leaves
                T.mbarrier_arrive(state.producer_acquire().full)
    for _ in T.serial(stages.pipeline.stages, unroll=False):  # these threads must outlive their copies
        state.producer_acquire()


class Consumer:
    @T.macro
    def __init__(self, scheduler: Scheduler, epilogue: Epilogue, stages: Stages) -> None:
        self.scheduler, self.epilogue, self.stages = scheduler, epilogue, stages
        self.state = PipelineState(stages.pipeline)
        self.heads = heads = scheduler.config.block_heads
        self.q = T.alloc_shared((heads, scheduler.head_dim), T.bfloat16)
        self.q_full = T.alloc_barrier(1)
        self.p = T.alloc_shared((heads, BLOCK_N), T.bfloat16)
        self.votes = T.alloc_shared(4, T.int32)
        self.stats = T.alloc_shared((3, heads), T.float32)
        self.acc_s = T.alloc_fragment((BLOCK_N, heads), T.float32)
        self.acc_o = T.alloc_fragment((HEAD_DIM_V, heads), T.float32)
        self.softmax = Softmax(heads, 0, epilogue.scale_log2)

    @T.macro
    def run(self) -> None:
        scheduler, phase = self.scheduler, T.alloc_var(T.int32)
        self.load_q(scheduler.first_tile)
        T.clear(self.acc_s)
        for index in scheduler.tile_indices():
            tile = scheduler.tile(index)
            sinks = self.epilogue.read_sinks(tile.head, self.heads)
            T.clear(self.acc_o)
            self.softmax.reset()
            T.mbarrier_wait_parity(self.q_full, phase)
            phase ^= 1
            for step in T.serial(tile.steps, unroll=False):
                held = self.qk(tile, step)
                self.softmax_step()
                if (
                    scheduler.config.kv_splits == 1
                    and step == tile.steps - 1
                    and index + scheduler.clusters < scheduler.tile_count
                ):
                    self.load_q(index + scheduler.clusters)
                self.pv(held)
            self.epilogue.finish(tile, self.softmax, sinks, self.softmax.alpha, self.stats)
            self.write(tile)

    @T.macro
    def load_q(self, index: T.Int) -> None:
        query, head = self.scheduler.place(index)
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.q_full, T.size_in_bytes(self.q))
            T.tma_load(
                self.scheduler.q[query, head : head + self.heads, :], self.q, self.q_full, eviction_policy="evict_first"
            )

    @T.macro
    def qk(self, tile: WorkTile, step: T.Int) -> list[T.Expr]:
        """Returns the stages that hold this step's rows."""
        stages, acc_s, live = self.stages, self.acc_s, T.alloc_fragment(BLOCK_N, T.bool)
        held: list[T.Expr] = []
        for columns in stages.columns:
            stage = self.state.consumer_wait()
            T.wgmma_gemm(stages.tiles[stage], self.q[:, columns], acc_s, transpose_B=True, clear_accum=not held)
            held.append(stage)
        for key in T.Parallel(BLOCK_N):
            live[key] = self.scheduler.is_live(tile, step, key, stages.rows[held[-1], key])
        T.wait_wgmma(0)
        for key, head in T.Parallel(BLOCK_N, self.heads):
            acc_s[key, head] = acc_s[key, head] if live[key] else -math.inf
        return held

    @T.macro
    def softmax_step(self) -> None:
        softmax = self.softmax
        softmax.observe(self.acc_s)
        if self.any_in_role(softmax.needs_rescale()):
            softmax.rescale(self.acc_s)
            for column, head in T.Parallel(HEAD_DIM_V, self.heads):
                self.acc_o[column, head] *= softmax.alpha[head]
        softmax.exponentiate(self.acc_s)
        for key, head in T.Parallel(BLOCK_N, self.heads):
            self.p[head, key] = self.acc_s[key, head]
        T.fence_proxy_async()
        T.sync_threads()

    @T.macro
    def any_in_role(self, test: T.Expr) -> T.Expr:
        """Whether a test holds in any thread. Another barrier must come before the next vote."""
        vote, votes = T.warp_any(test), self.votes
        if T.thread_in_role() % 32 == 0:
            votes[T.thread_in_role() // 32] = vote
        T.sync_threads()
        return T.uniform(votes[0] | votes[1] | votes[2] | votes[3]) != 0

    @T.macro
    def pv(self, held: list[T.Expr]) -> None:
        for at, (stage, columns) in enumerate(zip(held, self.stages.columns, strict=True)):
            span = slice(columns.start, min(columns.stop, HEAD_DIM_V))
            values = self.stages.tiles[stage, :, : span.stop - span.start]
            T.wgmma_gemm(values, self.p, self.acc_o[span, :], transpose_A=True, transpose_B=True)
            if at:
                T.wait_wgmma(1)
                self.stages.pipeline.consumer_release(held[at - 1])
        T.wait_wgmma(0)
        self.stages.pipeline.consumer_release(held[-1])

    @T.macro
    def write(self, tile: WorkTile) -> None:
        heads, width = self.heads, self.stages.out_width
        if self.scheduler.config.kv_splits > 1:
            for column, head in T.Parallel(HEAD_DIM_V, heads):
                self.q[head, column] = self.acc_o[column, head]
            partials = [T.remote(self.q, rank) for rank in T.static_range(self.scheduler.config.kv_splits)]
            self.epilogue.combine(tile, self.stats, partials, 0, HEAD_DIM_V)
        else:
            held = []
            for first in T.static_range(0, HEAD_DIM_V, width):
                held.append(self.state.consumer_wait())
                staged = T.overlay(self.stages.tiles[held[-1]], (heads, width), T.bfloat16)
                for column, head in T.Parallel(width, heads):
                    staged[head, column] = self.acc_o[first + column, head] * self.softmax.alpha[head]
                T.fence_proxy_async()
                T.sync_threads()
                if T.elect():
                    T.tma_store(
                        staged, self.epilogue.out[tile.query, tile.head : tile.head + heads, first : first + width]
                    )
            if T.elect():
                T.tma_store_wait()
            for stage in held:
                self.stages.pipeline.consumer_release(stage)
