"""A cluster of two blocks takes 128 heads of one query, and each block half of the values' columns for all of them.

So a row of dKV is summed over twice as many heads before it is added, which halves the additions and the gathers. Each
block *owns* 64 heads. It sends its twin the halves of the other heads' products, and gets their P and dS back. The
rotary columns stay with their heads' owner.
"""

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, SchedulingBarrier
from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_bwd.block import BLOCK_HEADS, BLOCK_N, HALF, STAGES, VECTOR, Arguments, Block, Term

OWN, TWINS = 0, 1
_STRIP = 8  # columns of products, in which a warp's rows then lie end to end
_STRIPS = BLOCK_N // _STRIP


def paired_backward_kernel(head_dim: int) -> T.Program:
    @T.prim_func
    def sparse_attn_bwd(arguments: Arguments.parameters(head_dim)) -> None:
        with T.ClusterKernel(arguments.q.shape[0] * arguments.head_blocks, cluster_dims=2, threads=384):
            block = HalfRows(arguments)
            with T.ws(0, auto_sync=False):
                T.inc_max_nreg(192)
                block.serve_own_heads()
            with T.ws(1, auto_sync=False):
                T.inc_max_nreg(208)
                block.serve_twins_heads()
            with T.ws(2, auto_sync=False):
                T.dec_max_nreg(104)
                block.scatter()

    return sparse_attn_bwd


class HalfRows(Block):
    @T.macro
    def __init__(self, arguments: Arguments) -> None:
        Block.__init__(self, arguments)
        self.rotary, self.twin = self.head_dim - HEAD_DIM_V, 1 - T.block_rank_in_cluster()
        self.left, self.heads = T.block_rank_in_cluster() * HALF, (self.head, self.head ^ BLOCK_HEADS)
        self.q = [T.alloc_shared((BLOCK_HEADS, x), T.bfloat16) for x in (HALF + self.rotary, HALF)]
        self.dout = [T.alloc_shared((BLOCK_HEADS, HALF), T.bfloat16) for _ in self.heads]
        self.keys = T.alloc_shared((STAGES, BLOCK_N, HALF + self.rotary), T.bfloat16)
        self.p = [T.alloc_shared((STAGES, BLOCK_HEADS, BLOCK_N), T.bfloat16) for _ in self.heads]
        self.ds = [T.alloc_shared((STAGES, BLOCK_HEADS, BLOCK_N), T.bfloat16) for _ in self.heads]
        self.halves = T.alloc_shared((2 * _STRIPS, BLOCK_HEADS, _STRIP), T.float32, swizzle=0)  # of S, and of dP
        self.keys_full, self.keys_read = T.alloc_barrier([128] * STAGES), T.alloc_barrier([1] * STAGES)
        self.halves_full, self.shared = T.alloc_barrier(1), T.alloc_barrier([128 + 4] * STAGES)
        self.scores = Pipeline(STAGES, consumers=8, producers=128, cluster=2)
        self.scheduling_barrier = SchedulingBarrier()

    @T.macro
    def serve_own_heads(self) -> None:
        if T.elect():
            self._load_heads()
        self._find_delta(0)
        acc_dq, lse, statistics = self._zeros(HALF), self._all_lse(), self._all_statistics()
        for step, stage, phase in self._steps():
            T.anew()
            row = self._lane_row(step)
            if T.elect():
                T.mbarrier_arrive_expect_tx(self.halves_full[0], T.size_in_bytes(self.halves))
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            acc_s = self._start_scores(self.q[OWN], self.keys[stage])
            acc_dp = self._start_scores(self.dout[OWN], self.keys[stage, :, :HALF])
            T.wait_wgmma(0)
            live = self._live_slots(row)
            T.mbarrier_wait_parity(self.halves_full[0], step % 2)
            for which, acc in enumerate((acc_s, acc_dp)):
                for strip in T.static_range(_STRIPS):
                    for i, j in T.Parallel(BLOCK_HEADS, _STRIP):
                        acc[i, strip * _STRIP + j] += self.halves[which * _STRIPS + strip, i, j]
            p, ds = [T.alloc_fragment(acc_s.shape, T.bfloat16) for _ in T.static_range(2)]
            for i, j in T.Parallel(*acc_s.shape):
                weight = self._weight(acc_s[i, j], lse[i], live, j)
                p[i, j], ds[i, j] = self._p_and_ds(weight, acc_dp[i, j], statistics, i)
            self._share(p, ds, stage, phase)
            T.wgmma_gemm(ds, self.keys[stage, :, :HALF], acc_dq)
            T.wait_wgmma(0)
            if T.elect():
                T.mbarrier_arrive(self.keys_read[stage])
        self._store_dq(OWN, [acc_dq])

    @T.macro
    def serve_twins_heads(self) -> None:
        """Also holds the rotary columns of the own heads' dQ, and gathers while the twin works out dS."""
        self._gather(0, self._lane_row(0))
        self._find_delta(BLOCK_HEADS // 2)
        acc_dq, acc_rotary = self._zeros(HALF), self._zeros(self.rotary) if self.rotary else None
        halves = T.remote(self.halves, self.twin, barrier=self.halves_full[0])
        for step, stage, phase in self._steps():
            T.anew()
            next_row = self._lane_row(step + 1)
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            for which, of_heads in enumerate((self.q[TWINS], self.dout[TWINS])):
                acc = self._start_scores(of_heads, self.keys[stage, :, :HALF])
                T.wait_wgmma(0)
                for strip in T.static_range(_STRIPS):
                    T.copy(acc[:, strip * _STRIP : (strip + 1) * _STRIP], halves[which * _STRIPS + strip])
            T.mbarrier_wait_parity(self.keys_read[(step + 1) % STAGES], (step + 1) // STAGES % 2 ^ 1)
            self._gather(step + 1, next_row)
            T.mbarrier_wait_parity(self.shared[stage], phase)
            T.fence_proxy_async()  # for the twin's stores, on the scatter's behalf too
            T.mbarrier_arrive(self.scores.full[stage])
            T.wgmma_gemm(self.ds[TWINS][stage], self.keys[stage, :, :HALF], acc_dq)
            if acc_rotary is not None:
                T.wgmma_gemm(self.ds[OWN][stage], self.keys[stage, :, HALF:], acc_rotary)
            T.wait_wgmma(0)
            self.scores.release_by_warp(stage)
        self._store_dq(TWINS, [acc_dq] if acc_rotary is None else [acc_dq, acc_rotary])

    def _add_step(self, stage: T.Expr, lane_row: T.Expr) -> None:
        if self.rotary:
            self._add_to_dkv(stage, lane_row, HEAD_DIM_V, 1, [(self.q[OWN], HALF, self.ds[OWN])], is_last=False)
            self.scheduling_barrier.cross()  # or ptxas overlaps the two parts, and runs out of registers
        pairs = zip((*self.q, *self.dout), (*self.ds, *self.p), strict=True)
        terms: list[Term] = [(of_heads, 0, scores) for of_heads, scores in pairs]
        self._add_to_dkv(stage, lane_row, self.left, VECTOR, terms, is_last=True)

    def _load_heads(self) -> None:
        T.mbarrier_arrive_expect_tx(self.loaded[0], T.size_in_bytes(*self.q, *self.dout))
        for head, q, dout in zip(self.heads, self.q, self.dout, strict=True):
            self._load(self.arguments.q, head, self.left, q[:, :HALF])
            self._load(self.arguments.dout, head, self.left, dout)
        if self.rotary:
            self._load(self.arguments.q, self.head, HEAD_DIM_V, self.q[OWN][:, HALF:])

    @T.macro
    def _gather(self, step: T.Int, lane_row: T.Expr) -> None:
        kv, keys = self.arguments.kv, self.keys[step % STAGES]
        if step * BLOCK_N < self.end:
            rows = self._rows(lane_row)
            T.async_copy(T.gather(kv[:, self.left : self.left + HALF], rows), keys[:, :HALF], commit=False)
            if self.rotary:
                T.async_copy(T.gather(kv[:, HEAD_DIM_V:], rows), keys[:, HALF:], commit=False)
            T.mbarrier_arrive_after_copies(self.keys_full[step % STAGES])

    @T.macro
    def _share(self, p: T.RegisterTile, ds: T.RegisterTile, stage: T.Expr, phase: T.Expr) -> None:
        """With both blocks. That also tells the twin that its halves have been read."""
        full = self.shared[stage]
        T.mbarrier_wait_parity(self.scores.empty[stage], phase ^ 1)
        T.fence_proxy_async()
        T.sync_warp()
        if T.shuffle_elect(32):
            T.mbarrier_arrive(full, self.twin)
        T.sync_warp()
        for values, tiles in (ds, self.ds), (p, self.p):
            T.copy(values, T.remote(tiles[TWINS], self.twin, barrier=full)[stage])
        for values, tiles in (ds, self.ds), (p, self.p):
            T.copy(values, tiles[OWN][stage])
        T.fence_proxy_async()
        if T.elect():
            T.mbarrier_expect_tx(full, T.size_in_bytes(self.p[TWINS][0], self.ds[TWINS][0]))
        T.mbarrier_arrive(full)

    @T.macro
    def _store_dq(self, whose: int, accs: list[T.RegisterTile]) -> None:
        """Through the queries' tiles, once both scatters are done. Then nothing more comes from the twin."""
        steps, dq = T.uniform(T.ceildiv(self.end, BLOCK_N)), self.arguments.dq
        if steps > 0:
            T.mbarrier_wait_parity(self.scores.empty[(steps - 1) % STAGES], (steps - 1) // STAGES % 2)
        parts: list[tuple[T.Tile, T.Int, T.Int]] = [(self.q[whose][:, :HALF], self.heads[whose], self.left)]
        if len(accs) > 1:
            parts = [*parts, (self.q[OWN][:, HALF:], self.head, HEAD_DIM_V)]
        for acc, (tile, _, _) in zip(accs, parts, strict=True):
            T.copy(acc, tile)
        T.fence_proxy_async()
        T.sync_threads()
        if T.elect():
            for tile, head, left in parts:
                T.tma_store(tile, dq[self.query, head : head + BLOCK_HEADS, left : left + tile.shape[1]])
            T.tma_store_wait()
