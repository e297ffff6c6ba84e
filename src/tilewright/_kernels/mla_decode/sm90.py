"""Latent attention on 64 rows a block.

Three warpgroups pass stages of shared memory round a pipeline, as in sparse prefill. The QK warpgroup holds q in
registers and turns each step's keys into P. Two PV warpgroups each own half of the output's columns: they add P times
the values, convert the FP8 codes of a later step while that GEMM runs, and refill their half of the stage. Between two
works comes a turnover stage, which brings the next q in and takes the last output away.

Few heads have no schedule of their own: at the card's peak rates, a step's GEMMs end before its keys could arrive.
"""

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V, THREADS
from tilewright._kernels.mla.halves import HALF, Q_IN_REGS, ROTARY, STAGES, stage_of, take_half
from tilewright._kernels.mla.softmax import Softmax
from tilewright._kernels.mla_decode.arguments import Cache, ExtraCache, Grid, Options, Queries, Results
from tilewright._kernels.mla_decode.config import BLOCK_M, Config
from tilewright._kernels.mla_decode.epilogue import finalize_row, scale_log2
from tilewright._kernels.mla_decode.loader import Loader
from tilewright._kernels.mla_decode.mask import cap_and_mask, mask_dead, mask_tail
from tilewright._kernels.mla_decode.scheduler import Scheduler
from tilewright._kernels.mla_decode.stages import Stages
from tilewright._kernels.mla_decode.work import OFFSET, PEAK, ROW_MAX, ROW_SUM, Partials

_HUGE = 2.0**120  # the range of a peak, whose reciprocal must be a normal number


# The kernels bear FlashMLA's names, by which its tests and its users' profiles look for them.
def dense_decode_kernel(config: Config) -> T.Program:
    @T.prim_func
    def flash_fwd_splitkv_mla(
        queries: Queries.parameters(config),
        cache: Cache.parameters(config),
        options: Options.parameters(config),
        grid: Grid.parameters(),
        results: Results.parameters(config.dtype, config.kv.is_e4m3),
        partials: Partials.parameters(),
        evict_first: T.bool,
    ) -> None:
        with T.Kernel(grid.shares * grid.team, threads=THREADS):
            _attend(Scheduler(config, queries, [cache], options, grid, partials), results, partials, evict_first)

    return flash_fwd_splitkv_mla


def sparse_decode_kernel(config: Config) -> T.Program:
    @T.prim_func
    def flash_fwd_splitkv_mla_fp8_sparse(
        queries: Queries.parameters(config),
        cache: Cache.parameters(config),
        extra: ExtraCache.parameters(config),
        grid: Grid.parameters(),
        results: Results.parameters(config.dtype, False),
        partials: Partials.parameters(),
    ) -> None:
        with T.Kernel(grid.shares * grid.team, threads=THREADS):
            caches = [cache] if extra is None else [cache, Cache(*extra)]
            _attend(Scheduler(config, queries, caches, None, grid, partials), results, partials, False)

    return flash_fwd_splitkv_mla_fp8_sparse


@T.macro
def _attend(scheduler: Scheduler, results: Results, partials: Partials, evict_first: T.Bool) -> None:
    stages, everyone = Stages(scheduler.config), T.alloc_named_barrier(THREADS)
    with T.ws(0, auto_sync=False):
        T.inc_max_nreg(184)
        qk = QKWarpgroup(scheduler, stages, results, partials)
        scheduler.find_share()
        while True:
            T.anew()
            if T.thread_in_role() < 32:
                scheduler.list_works()
            T.sync_threads(everyone)
            qk.run()
            if scheduler.is_done():
                break
            qk.drain()
            T.sync_threads(everyone)
    with T.replicated(1, 2, auto_sync=False) as side:
        T.dec_max_nreg(160)
        pv = PVWarpgroup(scheduler, stages, results, partials, side)
        while True:
            T.sync_threads(everyone)
            pv.run(Loader(scheduler, stages, side, evict_first))
            if scheduler.is_done():
                break
            T.sync_threads(everyone)


class QKWarpgroup:
    @T.macro
    def __init__(self, scheduler: Scheduler, stages: Stages, results: Results, partials: Partials) -> None:
        self.scheduler, self.stages, self.results, self.partials = scheduler, stages, results, partials
        self.state, dtype = PipelineState(stages.halves), scheduler.config.dtype
        self.head_dim = scheduler.config.q.head_dim
        self.q = T.alloc_fragment((BLOCK_M, Q_IN_REGS), dtype)
        self.q_rest = T.alloc_shared((BLOCK_M, self.head_dim - Q_IN_REGS), dtype)
        self.acc_s = T.alloc_fragment((BLOCK_M, BLOCK_N), T.float32)
        self.softmax = Softmax(BLOCK_M, 1, scale_log2(results))

    @T.macro
    def run(self) -> None:
        scheduler, p_stage = self.scheduler, T.alloc_var(T.int32)  # the stage whose P is ready
        turnover = T.alloc_var(T.int32, self.wait_for_stage())
        T.clear(self.softmax.alpha)
        work = T.alloc_var(T.int32)
        while work < scheduler.count():  # which is read each time, to save a register
            T.anew()
            self.take_q(turnover)
            self.turn_over(turnover)
            self.softmax.reset()
            T.clear(self.acc_s)
            span, p_stage = scheduler.span(work), -1
            for step in T.serial(T.uniform(span.first_step), T.uniform(span.end_step), unroll=False):
                stage = self.qk(p_stage)
                self.mask(work, step, stage)
                self.softmax_step(stage)
                p_stage = stage
            turnover = self.wait_for_stage()
            self.publish_p(p_stage)
            T.anew()
            self.finish(work)
            work += 1
        self.turn_over(turnover)

    @T.macro
    def wait_for_stage(self) -> T.Expr:
        stage = stage_of(self.state.consumer_wait())
        self.state.consumer_wait()
        return stage

    @T.macro
    def publish_p(self, stage: T.Int) -> None:
        """The stage after it must be full."""
        T.copy(self.softmax.alpha, self.stages.alpha(self.state))
        self.stages.halves.publish(stage)

    @T.macro
    def take_q(self, stage: T.Int) -> None:
        T.copy(self.stages.tiles[stage, :, Q_IN_REGS : self.head_dim], self.q_rest)
        T.copy(self.stages.tiles[stage, :, :Q_IN_REGS], self.q)
        T.fence_proxy_async()
        T.sync_threads()

    @T.macro
    def turn_over(self, stage: T.Int) -> None:
        T.copy(self.softmax.alpha, self.stages.last_factors(stage))
        if self.scheduler.config.tma:
            T.fence_proxy_async()
        self.stages.halves.publish(stage)

    @T.macro
    def drain(self) -> None:
        """Hands back the stages that the loaders passed on empty at the end of a list."""
        for _ in T.serial(STAGES, unroll=False):
            self.stages.halves.publish(self.wait_for_stage())

    @T.macro
    def qk(self, p_stage: T.Int) -> T.Expr:
        q, acc_s, stage = self.q, self.acc_s, stage_of(self.state.consumer_wait())
        keys = self.stages.tiles[stage]
        T.wgmma_gemm(q[:, :HALF], keys[:, :HALF], acc_s, transpose_B=True, clear_accum=True)
        self.state.consumer_wait()
        T.wgmma_gemm(q[:, HALF:], keys[:, HALF:Q_IN_REGS], acc_s, transpose_B=True)
        if p_stage >= 0:  # only now, so that the last step's PV starts as these GEMMs end, and runs under the softmax
            self.publish_p(p_stage)
        T.wgmma_gemm(self.q_rest, keys[:, Q_IN_REGS : self.head_dim], acc_s, transpose_B=True)
        return stage

    @T.macro
    def mask(self, work: T.Expr, step: T.Expr, stage: T.Expr) -> None:
        """Waits for S, and strikes out the keys that a row does not see."""
        scheduler = self.scheduler
        if scheduler.config.is_sparse:
            dead = T.view(self.stages.dead, (STAGES,), T.uint64)[stage]
            T.wait_wgmma(0)
            mask_dead(self.acc_s, dead)
        elif scheduler.options is None:
            seen_by_all = T.uniform(scheduler.span(work).limit - step * BLOCK_N)
            T.wait_wgmma(0)
            if seen_by_all < BLOCK_N:
                mask_tail(self.acc_s, scheduler, work, seen_by_all)
        else:
            T.wait_wgmma(0)
            cap_and_mask(self.acc_s, scheduler, scheduler.options, work, step)

    @T.macro
    def softmax_step(self, stage: T.Int) -> None:
        softmax = self.softmax
        softmax.observe(self.acc_s)
        T.fill(softmax.alpha, 1)
        if T.warp_any(softmax.needs_rescale()):
            softmax.rescale(self.acc_s)
        softmax.exponentiate(self.acc_s)
        if self.head_dim > HEAD_DIM_V:
            T.sync_threads()  # every warp has read the columns that P replaces
        T.copy(self.acc_s, self.stages.tiles[stage, :, ROTARY])
        T.fence_proxy_async()

    @T.macro
    def finish(self, work: T.Expr) -> None:
        """Writes the statistics, and leaves the output's last factors in `alpha`."""
        softmax, stats = self.softmax, self.partials.partial_stats
        tile, partial = self.scheduler.tile(work), self.scheduler.span(work).partial
        softmax.finalize()
        for row in T.Parallel(BLOCK_M):
            row_max, offset, row_sum = softmax.row_max[row], softmax.offset[row], softmax.row_sum[row]
            if partial < 0:
                query = tile.batch, *tile.query(row, self.scheduler.grid.by_group)
                softmax.alpha[row] = finalize_row(self.results, query, row_max, offset, row_sum, row < tile.rows)
            else:
                stats[partial, row, ROW_MAX], stats[partial, row, OFFSET] = row_max, offset
                stats[partial, row, ROW_SUM] = row_sum


class PVWarpgroup:
    @T.macro
    def __init__(self, scheduler: Scheduler, stages: Stages, results: Results, partials: Partials, side: T.Int) -> None:
        self.scheduler, self.stages, self.results, self.partials = scheduler, stages, results, partials
        self.side, self.own = side, slice(side * HALF, side * HALF + HALF)
        self.state = PipelineState(stages.halves, side)
        self.acc_o = T.alloc_fragment((BLOCK_M, HALF), T.float32)
        self.factors = T.alloc_fragment(BLOCK_M, T.float32)

    @T.macro
    def run(self, loader: Loader) -> None:
        """One loop serves steps and turnovers, so the loader's long code is there once."""
        # Before the first work come the empty stages, and the turnover that brings its q.
        scheduler, work, steps_left = self.scheduler, T.alloc_var(T.int32, -STAGES - 1), T.alloc_var(T.int32)
        T.clear(self.acc_o)
        while work < scheduler.count():
            half = take_half(self.state)
            if steps_left > 0:
                self.start_pv(stage_of(half.stage))
            loader.convert()
            T.wait_wgmma(0)
            steps_left -= 1
            if steps_left < 0:
                T.anew()
                if work >= 0:
                    self.store(work, stage_of(half.stage))
                T.clear(self.acc_o)
                work += 1
                # The clamp spares the kernel the remedy for ptxas's stale index, which would cost registers.
                listed = T.clamp(work, 0, scheduler.room - 1)
                steps_left = scheduler.steps(listed) if 0 <= work < scheduler.count() else 0
            loader.refill(half)

    @T.macro
    def start_pv(self, stage: T.Expr) -> None:
        tile, acc_o, rescales = self.stages.tiles[stage], self.acc_o, T.alloc_var(T.bool)
        T.anew()  # no register is left to keep these addresses in
        T.copy(self.stages.alpha(self.state), self.factors)
        for row in T.Parallel(BLOCK_M):
            rescales |= self.factors[row] != 1
        if T.warp_any(rescales):
            for row, column in T.Parallel(BLOCK_M, HALF):
                acc_o[row, column] *= self.factors[row]
        T.wgmma_gemm(tile[:, ROTARY], tile[:, self.own], acc_o)

    @T.macro
    def store(self, work: T.Expr, stage: T.Expr) -> None:
        """Through the stage, so that each warp writes whole lines."""
        partial, factors = T.uniform(self.scheduler.span(work).partial), self.factors
        if partial < 0:
            T.copy(self.stages.last_factors(stage), factors)
            staged = self.stage_out(self.stages.tiles, stage)
            T.anew()
            tile = self.scheduler.tile(work)
            for first in T.serial(0, T.uniform(tile.rows), 16, unroll=False):
                for i, column in T.Parallel(16, HALF):
                    row = T.assume_within(first, 0, BLOCK_M - 16) + i
                    token, head = tile.query(row, self.scheduler.grid.by_group)
                    own_token = token if row < tile.rows else -1
                    self.results.out[tile.batch, own_token, head, self.own.start + column] = staged[row, column]
        else:
            T.reduce_absmax(self.acc_o, factors)
            for row in T.Parallel(BLOCK_M):
                factors[row] = T.fast_rcp(T.clamp(factors[row], 1 / _HUGE, _HUGE))
            staged = self.stage_out(T.overlay(self.stages.tiles, self.stages.tiles.shape, T.float16), stage)
            T.anew()
            for row in T.Parallel(BLOCK_M):
                self.partials.partial_stats[partial, row, PEAK + self.side] = T.fast_rcp(factors[row])
            sums = T.bounded(self.partials.partial_sums, 1, self.scheduler.tile(work).rows)
            T.copy(staged, sums[partial, 0:BLOCK_M, self.own])
        if self.scheduler.config.tma:
            T.fence_proxy_async()

    @T.macro
    def stage_out(self, tiles: T.SharedTile, stage: T.Expr) -> T.Region:
        staged = tiles[stage, :, self.own]
        for row, column in T.Parallel(BLOCK_M, HALF):
            staged[row, column] = self.acc_o[row, column] * self.factors[row]
        T.sync_threads()
        return staged
