"""Attention's backward pass on Hopper: a persistent, warp-specialised kernel.

A consumer owns 64 keys. It keeps their dK and dV in registers, and walks the queries. Scores are found transposed, so
that P and dS are already the register operands of dV and dK. Only dS goes to shared memory, where dQ needs all the
block's keys. Arithmetic runs under the consumer's own GEMMs as far as its registers allow, and else under the other's.
"""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention_bwd.arguments import Arguments
from tilewright._kernels.attention_bwd.block import Block, Producer
from tilewright._kernels.attention_bwd.config import MOST_COLUMNS, Config, whole_slabs
from tilewright._kernels.attention_bwd.dq_sums import pass_turn, wait_for_turn
from tilewright._kernels.attention_bwd.dq_terms import DqTerms
from tilewright._kernels.attention_bwd.scheduler import KeyTile, keeps_order, steps
from tilewright._kernels.attention_bwd.scores import KeyScores
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.common.tma import StagedTiles


def backward_kernel(config: Config) -> T.Program:
    @T.prim_func
    def attention_bwd(arguments: Arguments.parameters(config)) -> None:
        with T.Kernel(arguments.schedule.workers, threads=128 * (1 + config.consumers)):
            block = Block(config, arguments)
            with T.ws(0, auto_sync=False):
                Producer(block).run()
            with T.replicated(*range(1, 1 + config.consumers), auto_sync=False) as index:
                if config.consumers > 1:
                    T.inc_max_nreg(config.registers.consumer)
                Consumer(block, index).run()

    return attention_bwd


class Consumer:
    @T.macro
    def __init__(self, block: Block, index: T.Expr) -> None:
        self.block, self.config, self.arguments, self.index = block, block.config, block.arguments, index
        self.kv_state = block.keys.state()
        # Its steps so far. For want of registers, its places in the pipelines all follow from this.
        self.count = T.alloc_var(T.int32)
        self.own = slice(index * WARPGROUP_M, (index + 1) * WARPGROUP_M)
        if self.config.dk_columns:
            self.dq = DqTerms(block, index)

    @T.macro
    def run(self) -> None:
        block, config = self.block, self.config
        waits = config.splits_heads and keeps_order(self.arguments.schedule, self.arguments.sequences)
        block.ping_pong.open(self.index)
        for _, tile in block.queue.follow():
            T.anew()
            acc_dk, acc_dv = self._zeros(config.dk_columns), self._zeros(config.dv_columns)
            kv_stage = self.kv_state.stage if config.kv_stages > 1 else 0
            if T.uniform(tile.end_m - tile.first_m) > 0:
                if acc_dk is not None:
                    self._walk(tile, kv_stage, acc_dk, acc_dv)
                elif acc_dv is not None:
                    self._walk_for_dv(tile, kv_stage, acc_dv)
                block.keys.pipeline.release_by_warp(kv_stage)
            elif not config.out_stages:  # the zeros go out through the values' tile, so it must be this tile's
                self._wait_for_keys(kv_stage)
                block.keys.pipeline.release_by_warp(kv_stage)
            self._store(tile, acc_dk, acc_dv, waits)
            if not config.out_stages:
                block.epilogue.finish()
                block.values.pipeline.release_by_warp(kv_stage)
        block.ping_pong.close(self.index)
        block.epilogue.finish()

    @T.macro
    def _wait(self, staged: StagedTiles) -> T.Expr:
        return PipelineState(staged.pipeline, self.count).consumer_wait()

    @T.macro
    def _dq_count(self) -> T.Expr:
        return self.count - int(self.config.dq_place == "next_step")

    @T.macro
    def _wait_for_keys(self, kv_stage: T.Int) -> None:
        T.mbarrier_wait_parity(self.block.values.pipeline.full[kv_stage], self.kv_state.phase)
        self.kv_state.consumer_wait()

    @T.macro
    def _walk(self, tile: KeyTile, kv_stage: T.Int, acc_dk: T.RegisterTile, acc_dv: T.RegisterTile | None) -> None:
        block, config, scores = self.block, self.config, KeyScores(self.block, tile, self.index)
        keys, values, is_first = block.keys.tiles[kv_stage], block.values.tiles[kv_stage], T.alloc_var(T.int32, 1)
        self._wait_for_keys(kv_stage)
        self.dq.begin_tile()
        for step in steps(tile, self.arguments.schedule, self.arguments.scoring.lists):
            q_stage = self._wait(block.queries)
            with block.ping_pong.turn(self.index, config.turn == "scores"):
                acc_s = self._start_scores(keys, block.queries.tiles[q_stage], config.head_dim)  # S' = K Q'
                lse, do_stage = scores.early_lse(q_stage), self._wait(block.douts)
                acc_dp = self._start_scores(values, block.douts.tiles[do_stage], config.head_dim_v)  # dP' = V dO'
            with block.ping_pong.turn(self.index, config.turn == "softmax"):
                weights = scores.weigh(step, q_stage, lse, acc_s, acc_dp)  # P = exp(S - lse)
                if acc_dv is not None and config.starts_dv_early:
                    self._start_sum(weights.p, block.douts.tiles[do_stage], acc_dv)  # dV += P' dO
            T.wait_wgmma(int(config.starts_dv_early))
            if acc_dv is None:
                block.douts.pipeline.release_by_warp(do_stage)
            ds = scores.differentiate(step, q_stage, acc_s, weights, acc_dp)  # dS = P (dP - D)
            if acc_dv is not None and not config.starts_dv_early:
                self._start_sum(weights.p, block.douts.tiles[do_stage], acc_dv)
            self.dq.share(ds, self.count)
            if config.out_stages and step.left == 0:
                block.values.pipeline.release_by_warp(kv_stage)
            if config.dq_place == "after_dk":
                self._dk_then_dq(ds, keys, q_stage, do_stage, acc_dk)
            elif config.dq_place == "next_step" and T.uniform(is_first) > 0:
                self._dk_alone(ds, q_stage, do_stage, acc_dk)
            else:
                self._dq_then_dk(ds, keys, q_stage, do_stage, acc_dk)
            is_first = 0
            self.count += 1
        if config.dq_place == "next_step":
            self.dq.start(keys, self._dq_count())
            T.wait_wgmma(0)
            self.dq.stage(self._dq_count())

    @T.macro
    def _dq_then_dk(
        self, ds: T.RegisterTile, keys: T.Region, q_stage: T.Expr, do_stage: T.Expr, acc_dk: T.RegisterTile
    ) -> None:
        if self.config.dk_columns + self.config.dv_columns == MOST_COLUMNS and not self.config.starts_dv_early:
            T.wait_wgmma(0)  # dQ takes the registers of P
        self.dq.start(keys, self._dq_count())
        self._start_dk(ds, q_stage, do_stage, acc_dk)
        self.dq.stage(self._dq_count())
        T.wait_wgmma(0)
        self.block.queries.pipeline.release_by_warp(q_stage)

    @T.macro
    def _dk_then_dq(
        self, ds: T.RegisterTile, keys: T.Region, q_stage: T.Expr, do_stage: T.Expr, acc_dk: T.RegisterTile
    ) -> None:
        self._start_dk(ds, q_stage, do_stage, acc_dk)
        self.dq.start(keys, self._dq_count())
        T.wait_wgmma(len(self.dq.parts))
        self.block.queries.pipeline.release_by_warp(q_stage)
        T.wait_wgmma(0)
        self.dq.stage(self._dq_count())

    @T.macro
    def _dk_alone(self, ds: T.RegisterTile, q_stage: T.Expr, do_stage: T.Expr, acc_dk: T.RegisterTile) -> None:
        self._start_dk(ds, q_stage, do_stage, acc_dk)
        T.fence_proxy_async()  # TMA refills the statistics
        T.wait_wgmma(0)
        self.block.queries.pipeline.release_by_warp(q_stage)

    @T.macro
    def _start_dk(self, ds: T.RegisterTile, q_stage: T.Expr, do_stage: T.Expr, acc_dk: T.RegisterTile) -> None:
        """dK += dS' Q. Waits for all earlier GEMMs."""
        self._start_sum(ds, self.block.queries.tiles[q_stage], acc_dk)
        T.wait_wgmma(1)
        if self.config.dv_columns:
            self.block.douts.pipeline.release_by_warp(do_stage)

    @T.macro
    def _walk_for_dv(self, tile: KeyTile, kv_stage: T.Int, acc_dv: T.RegisterTile) -> None:
        """Nothing keeps the consumers in step, so one's GEMMs hide the other's arithmetic."""
        block, scores = self.block, KeyScores(self.block, tile, self.index)
        self.kv_state.consumer_wait()
        for step in steps(tile, self.arguments.schedule, self.arguments.scoring.lists):
            q_stage = self._wait(block.queries)
            acc_s = self._start_scores(block.keys.tiles[kv_stage], block.queries.tiles[q_stage], self.config.head_dim)
            p, _ = scores.weigh(step, q_stage, scores.early_lse(q_stage), acc_s, None)
            T.fence_proxy_async()  # TMA refills the statistics
            block.queries.pipeline.release_by_warp(q_stage)
            do_stage = self._wait(block.douts)
            self._start_sum(p, block.douts.tiles[do_stage], acc_dv)
            T.wait_wgmma(0)
            block.douts.pipeline.release_by_warp(do_stage)
            self.count += 1

    @T.macro
    def _zeros(self, columns: int) -> T.RegisterTile | None:
        if not columns:
            return None
        acc = T.alloc_fragment((WARPGROUP_M, columns), T.float32)
        T.clear(acc)
        return acc

    @T.macro
    def _start_scores(self, of_keys: T.Region, of_queries: T.Region, depth: int) -> T.RegisterTile:
        acc = T.alloc_fragment((WARPGROUP_M, self.config.block_m), T.float32)
        T.wgmma_gemm(of_keys[self.own, :depth], of_queries[:, :depth], acc, transpose_B=True, clear_accum=True)
        return acc

    def _start_sum(self, weights: T.RegisterTile, rows: T.Region, acc: T.RegisterTile) -> None:
        first = self.block.first_column
        T.wgmma_gemm(weights, rows[:, first : first + acc.shape[1]], acc)

    @T.macro
    def _store(
        self, tile: KeyTile, acc_dk: T.RegisterTile | None, acc_dv: T.RegisterTile | None, waits: T.Bool
    ) -> None:
        """Each warp sends its own rows."""
        T.anew()
        arguments, warp = self.arguments, self.index * 4 + T.thread_in_role() // 32
        if waits:
            wait_for_turn(arguments.dkv_turns, (tile.kv_head, tile.k_block, warp), tile.split)
        if acc_dv is not None:
            self._send(tile, acc_dv, arguments.scoring.out_scale, arguments.dv)
        if acc_dk is not None:
            self._send(tile, acc_dk, arguments.scoring.scale, arguments.dk)
        if waits:
            if T.shuffle_elect(32):
                T.tma_store_wait(read=False)
                pass_turn(arguments.dkv_turns, (tile.kv_head, tile.k_block, warp), tile.split)
            T.sync_warp()

    @T.macro
    def _send(self, tile: KeyTile, acc: T.RegisterTile, scale: T.Float, tensor: T.GlobalTensor) -> None:
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] *= scale
        own = tensor if self.config.tables == "none" else T.bounded(tensor, 1, tile.k_start + tile.k_length)
        token, column = tile.k_start + tile.first_key + self.own.start, self.block.first_column
        width = acc.shape[1] if self.config.splits_heads else whole_slabs(acc.shape[1])
        target = own[tile.k_batch, token : token + WARPGROUP_M, tile.kv_head, column : column + width]
        self.block.epilogue.store(self.index, acc, target, add=self.config.splits_heads)
