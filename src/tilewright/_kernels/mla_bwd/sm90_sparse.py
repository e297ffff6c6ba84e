"""A block takes 64 heads of one query, and walks its slots.

It is bound by the L2 cache's additions to the rows of dKV, so one warpgroup does nothing but feed those. The other two
hold dQ between them: one finds P, the other dS, and each gathers the columns of the keys that it multiplies last.
"""

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_bwd.block import BLOCK_HEADS, BLOCK_N, HALF, STAGES, VECTOR, Arguments, Block, Term


def sparse_backward_kernel(head_dim: int) -> T.Program:
    @T.prim_func
    def sparse_attn_bwd(arguments: Arguments.parameters(head_dim)) -> None:
        with T.Kernel(arguments.q.shape[0] * arguments.head_blocks, threads=384):
            block = WholeRows(arguments)
            with T.ws(0, auto_sync=False):
                T.inc_max_nreg(208)
                block.find_p()
            with T.ws(1, auto_sync=False):
                T.inc_max_nreg(184)
                block.find_ds()
            with T.ws(2, auto_sync=False):
                T.dec_max_nreg(112)
                block.scatter()

    return sparse_attn_bwd


class WholeRows(Block):
    @T.macro
    def __init__(self, arguments: Arguments) -> None:
        Block.__init__(self, arguments)
        self.q, self.dout = [T.alloc_shared((BLOCK_HEADS, x), T.bfloat16) for x in (self.head_dim, HEAD_DIM_V)]
        self.keys = T.alloc_shared((STAGES, BLOCK_N, self.head_dim), T.bfloat16)
        self.p, self.ds = [T.alloc_shared((STAGES, BLOCK_HEADS, BLOCK_N), T.bfloat16) for _ in T.static_range(2)]
        self.keys_full, self.p_full = T.alloc_barrier([256] * STAGES), T.alloc_barrier([128] * STAGES)
        self.scores = Pipeline(STAGES, consumers=4, producers=128)

    @T.macro
    def find_p(self) -> None:
        arguments, columns = self.arguments, slice(HALF, self.head_dim)
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.loaded[0], T.size_in_bytes(self.q, self.dout))
            self._load(arguments.q, self.head, 0, self.q)
            self._load(arguments.dout, self.head, 0, self.dout)
        acc_dq, lse = self._begin(columns), self._all_lse()
        for step, stage, phase in self._steps():
            T.anew()
            row = self._lane_row(step)
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            acc_s = self._start_scores(self.q, self.keys[stage])
            live = self._live_slots(row)
            T.wait_wgmma(0)
            T.mbarrier_wait_parity(self.scores.empty[stage], phase ^ 1)
            for i, j in T.Parallel(*acc_s.shape):
                self.p[stage, i, j] = self._weight(acc_s[i, j], lse[i], live, j)
            T.fence_proxy_async()
            T.mbarrier_arrive(self.p_full[stage])
            self._add_to_dq(step, phase, acc_dq, columns)
        self._store_dq(acc_dq, columns)

    @T.macro
    def find_ds(self) -> None:
        columns = slice(0, HALF)
        acc_dq, statistics = self._begin(columns), self._all_statistics()
        for step, stage, phase in self._steps():
            T.anew()
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            acc_dp = self._start_scores(self.dout, self.keys[stage, :, :HEAD_DIM_V])
            T.wait_wgmma(0)
            T.mbarrier_wait_parity(self.p_full[stage], phase)
            for i, j in T.Parallel(*acc_dp.shape):
                weight = T.float32(self.p[stage, i, j])
                self.p[stage, i, j], self.ds[stage, i, j] = self._p_and_ds(weight, acc_dp[i, j], statistics, i)
            T.fence_proxy_async()
            T.mbarrier_arrive(self.scores.full[stage])
            self._add_to_dq(step, phase, acc_dq, columns)
        self._store_dq(acc_dq, columns)

    @T.macro
    def _add_step(self, stage: T.Expr, lane_row: T.Expr) -> None:
        if self.head_dim > HEAD_DIM_V:
            self._add_to_dkv(stage, lane_row, HEAD_DIM_V, 1, [(self.q, HEAD_DIM_V, self.ds)], is_last=False)
        for half in T.serial(2, unroll=False):
            terms: list[Term] = [(self.q, half * HALF, self.ds), (self.dout, half * HALF, self.p)]
            self._add_to_dkv(stage, lane_row, half * HALF, VECTOR, terms, is_last=half == 1)

    @T.macro
    def _gather(self, step: T.Int, lane_row: T.Expr, columns: slice) -> None:
        if step * BLOCK_N < self.end:
            source = T.gather(self.arguments.kv[:, columns], self._rows(lane_row))
            T.async_copy(source, self.keys[step % STAGES, :, columns], commit=False)
            T.mbarrier_arrive_after_copies(self.keys_full[step % STAGES])

    @T.macro
    def _begin(self, columns: slice) -> T.RegisterTile:
        """Starts the first gathers, finds half of D, and returns these columns of dQ."""
        for step in T.static_range(STAGES):
            self._gather(step, self._lane_row(step), columns)
        self._find_delta(0 if columns.start else BLOCK_HEADS // 2)
        return self._zeros(columns.stop - columns.start)

    @T.macro
    def _add_to_dq(self, step: T.Expr, phase: T.Expr, acc_dq: T.RegisterTile, columns: slice) -> None:
        """Once dS is there, both products that read all columns of the keys are done."""
        stage, row = step % STAGES, self._lane_row(step + STAGES)
        T.mbarrier_wait_parity(self.scores.full[stage], phase)
        for first in T.static_range(0, acc_dq.shape[1], HALF):
            width, column = min(HALF, acc_dq.shape[1] - first), columns.start + first
            T.wgmma_gemm(self.ds[stage], self.keys[stage, :, column : column + width], acc_dq[:, first : first + width])
        T.wait_wgmma(0)
        T.sync_threads()
        self._gather(step + STAGES, row, columns)

    @T.macro
    def _store_dq(self, acc_dq: T.RegisterTile, columns: slice) -> None:
        """Through this warpgroup's own columns of the keys' stages."""
        for i, j in T.Parallel(*acc_dq.shape):
            self.keys[i // BLOCK_N, i % BLOCK_N, columns.start + j] = acc_dq[i, j]
        T.fence_proxy_async()
        T.sync_threads()
        if T.elect():
            for stage in T.static_range(STAGES):
                head = self.head + stage * BLOCK_N
                T.tma_store(self.keys[stage, :, columns], self.arguments.dq[self.query, head : head + BLOCK_N, columns])
            T.tma_store_wait()
