"""Sparse attention's backward pass. A block takes 64 heads of one query, and walks its slots.

It is bound by the L2 cache's additions to the rows of dKV, so one warpgroup does nothing but feed those. The other two
hold dQ between them: one finds P, the other dS, and each gathers the columns of the keys that it multiplies last.
"""

from collections.abc import Iterator
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import FLOAT, INT, Parameter, is_given, table
from tilewright._kernels.common.pipeline import Pipeline, PipelineState
from tilewright._kernels.common.softmax import LOG2_E
from tilewright._kernels.mla.config import HEAD_DIM_V

BLOCK_HEADS, BLOCK_N, STAGES = 64, 32, 2
SLAB, VECTOR = 64, 4  # in dKV's sums, the same columns of four slabs lie side by side, as one thread holds them
HALF = HEAD_DIM_V // 2


class Arguments(NamedTuple):
    q: T.GlobalTensor
    o: T.GlobalTensor
    dout: T.GlobalTensor
    dq: T.GlobalTensor
    kv: T.GlobalTensor
    dkv_sums: T.GlobalTensor  # zeros
    indices: T.GlobalTensor
    lengths: T.GlobalTensor
    lse: T.GlobalTensor  # without the sink
    dlse: T.GlobalTensor
    sink: T.GlobalTensor
    dsink_terms: T.GlobalTensor
    scale: T.Expr
    log_unit: T.Expr  # of `lse`, in natural logarithms
    head_blocks: T.Expr

    @staticmethod
    def parameters(head_dim: int) -> "Arguments":
        queries, heads, rows = T.dynamic("queries, heads, rows")

        def by_head(name: str, columns: int) -> Parameter:
            strides = T.dynamic(f"{name}_query, {name}_head", T.int64, multiple=8)
            return T.StridedTensor((queries, heads, columns), (*strides, 1), T.bfloat16)

        return Arguments._make(
            (
                *map(by_head, ("q", "o", "dout", "dq"), (head_dim, HEAD_DIM_V, HEAD_DIM_V, head_dim)),
                T.StridedTensor((rows, head_dim), (T.dynamic("kv_row", multiple=8), 1), T.bfloat16),
                T.Tensor((rows, head_dim), T.float32),
                table("indices", 2, T.int32),
                table("lengths", 1, T.int32),
                *(
                    table(name, 1 if name == "sink" else 2, T.float32)
                    for name in ("lse", "dlse", "sink", "dsink_terms")
                ),
                *(FLOAT, FLOAT, INT),
            )
        )


def sparse_backward_kernel(head_dim: int) -> T.Program:
    @T.prim_func
    def sparse_attn_bwd(arguments: Arguments.parameters(head_dim)) -> None:
        with T.Kernel(arguments.q.shape[0] * arguments.head_blocks, threads=384):
            block = Block(arguments)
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


class Block:
    @T.macro
    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.head_dim, blocks = (
            arguments,
            arguments.q.shape[2],
            T.assume_within(arguments.head_blocks, 1),
        )
        self.query, self.head = T.get_block_binding() // blocks, T.get_block_binding() % blocks * BLOCK_HEADS
        topk = arguments.indices.shape[1]
        self.end = T.clamp(arguments.lengths[self.query], 0, topk) if is_given(arguments.lengths) else topk
        self.q, self.dout = [T.alloc_shared((BLOCK_HEADS, x), T.bfloat16) for x in (self.head_dim, HEAD_DIM_V)]
        self.keys = T.alloc_shared((STAGES, BLOCK_N, self.head_dim), T.bfloat16)
        self.p, self.ds = [T.alloc_shared((STAGES, BLOCK_HEADS, BLOCK_N), T.bfloat16) for _ in T.static_range(2)]
        self.delta = T.alloc_shared(BLOCK_HEADS, T.float32)
        self.loaded, self.delta_ready = T.alloc_barrier(1), T.alloc_barrier(256)
        self.keys_full, self.p_full = T.alloc_barrier([256] * STAGES), T.alloc_barrier([128] * STAGES)
        self.scores = Pipeline(
            STAGES, consumers=4, producers=128
        )  # of P and dS: full with dS, and emptied by the scatter

    @T.macro
    def _steps(self) -> Iterator[tuple[T.Expr, T.Expr, T.Expr]]:
        """Each step, its stage and its phase."""
        T.mbarrier_wait_parity(self.loaded[0], 0)
        for step in T.serial(T.uniform(T.ceildiv(self.end, BLOCK_N)), unroll=False):
            yield step, step % STAGES, step // STAGES % 2

    @T.macro
    def _rows(self, step: T.Int) -> T.RegisterTile:
        """The indices in a step's slots, and -1 past the query's length."""
        rows = T.alloc_fragment(BLOCK_N, T.int32)
        for key in T.Parallel(BLOCK_N):
            slot = step * BLOCK_N + key
            rows[key] = self.arguments.indices[self.query, slot] if slot < self.end else -1
        return rows

    @T.macro
    def _gather(self, step: T.Int, rows: T.RegisterTile, columns: slice) -> None:
        if step * BLOCK_N < self.end:
            source = T.gather(self.arguments.kv[:, columns], rows)
            T.async_copy(source, self.keys[step % STAGES, :, columns], commit=False)
            T.mbarrier_arrive_after_copies(self.keys_full[step % STAGES])

    @T.macro
    def _begin(self, columns: slice) -> T.RegisterTile:
        """Starts the first gathers, finds half of D, and returns these columns of dQ."""
        for step in T.static_range(STAGES):
            self._gather(step, self._rows(step), columns)
        self._find_delta(0 if columns.start else BLOCK_HEADS // 2)
        acc_dq = T.alloc_fragment((BLOCK_HEADS, columns.stop - columns.start), T.float32)
        T.clear(acc_dq)
        return acc_dq

    @T.macro
    def _add_to_dq(self, step: T.Expr, phase: T.Expr, acc_dq: T.RegisterTile, columns: slice) -> None:
        """Once dS is there, both products that read all columns of the keys are done."""
        stage, rows = step % STAGES, self._rows(step + STAGES)
        T.mbarrier_wait_parity(self.scores.full[stage], phase)
        for first in T.static_range(0, acc_dq.shape[1], HALF):
            width, column = min(HALF, acc_dq.shape[1] - first), columns.start + first
            T.wgmma_gemm(self.ds[stage], self.keys[stage, :, column : column + width], acc_dq[:, first : first + width])
        T.wait_wgmma(0)
        T.sync_threads()
        self._gather(step + STAGES, rows, columns)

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

    @T.macro
    def _log_sums(self, head: T.Expr) -> tuple[T.Expr, T.Expr, T.Expr]:
        """In base 2: a head's lse, its sink, and both together. That is infinite where there is nothing to weigh."""
        arguments = self.arguments
        lse = arguments.lse[self.query, head] * (arguments.log_unit * LOG2_E)
        sink = arguments.sink[head] * LOG2_E if is_given(arguments.sink) else -T.infinity(T.float32)
        joint = T.max(lse, sink) + T.log2(1 + T.exp2(-T.abs(lse - sink)))
        counts = head < arguments.q.shape[1] and T.max(lse, sink) != T.infinity(T.float32)
        return lse, sink, joint if counts else T.infinity(T.float32)

    @T.macro
    def find_p(self) -> None:
        arguments, columns = self.arguments, slice(HALF, self.head_dim)
        if T.elect():
            T.mbarrier_arrive_expect_tx(self.loaded[0], T.size_in_bytes(self.q, self.dout))
            for tensor, tile in (arguments.q, self.q), (arguments.dout, self.dout):
                box = tensor[self.query, self.head : self.head + BLOCK_HEADS, :]
                T.tma_load(box, tile, self.loaded[0], eviction_policy="evict_first")
        acc_dq, lse = self._begin(columns), T.alloc_fragment(BLOCK_HEADS, T.float32)
        for i in T.Parallel(BLOCK_HEADS):
            lse[i] = self._log_sums(self.head + i)[2]
        for step, stage, phase in self._steps():
            T.anew()
            slot = step * BLOCK_N + T.thread_in_role() % 32
            row = arguments.indices[self.query, slot]
            acc_s = T.alloc_fragment((BLOCK_HEADS, BLOCK_N), T.float32)
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            T.wgmma_gemm(self.q, self.keys[stage], acc_s, transpose_B=True, clear_accum=True)
            live = T.ballot((slot < self.end) & (T.uint32(row) < T.uint32(arguments.kv.shape[0])))
            T.wait_wgmma(0)
            T.mbarrier_wait_parity(self.scores.empty[stage], phase ^ 1)
            for i, j in T.Parallel(*acc_s.shape):
                weight = T.exp2(T.fma(acc_s[i, j], arguments.scale * LOG2_E, -lse[i]))
                self.p[stage, i, j] = weight if live >> T.uint32(j) & 1 else 0.0
            T.fence_proxy_async()
            T.mbarrier_arrive(self.p_full[stage])
            self._add_to_dq(step, phase, acc_dq, columns)
        self._store_dq(acc_dq, columns)

    @T.macro
    def find_ds(self) -> None:
        columns, delta = slice(0, HALF), T.alloc_fragment(BLOCK_HEADS, T.float32)
        acc_dq = self._begin(columns)
        T.mbarrier_wait_parity(self.delta_ready[0], 0)
        T.copy(self.delta, delta)
        for step, stage, phase in self._steps():
            T.anew()
            acc_dp = T.alloc_fragment((BLOCK_HEADS, BLOCK_N), T.float32)
            T.mbarrier_wait_parity(self.keys_full[stage], phase)
            T.wgmma_gemm(self.dout, self.keys[stage, :, :HEAD_DIM_V], acc_dp, transpose_B=True, clear_accum=True)
            T.wait_wgmma(0)
            T.mbarrier_wait_parity(self.p_full[stage], phase)
            for i, j in T.Parallel(*acc_dp.shape):
                self.ds[stage, i, j] = T.float32(self.p[stage, i, j]) * (acc_dp[i, j] - delta[i]) * self.arguments.scale
            T.fence_proxy_async()
            T.mbarrier_arrive(self.scores.full[stage])
            self._add_to_dq(step, phase, acc_dq, columns)
        self._store_dq(acc_dq, columns)

    @T.macro
    def _find_delta(self, top: int) -> None:
        """For half of the heads: D = rowsum(dO * O) less the part of `lse`, and the terms of the sink's gradient."""
        arguments, shape = self.arguments, (BLOCK_HEADS // 2, HEAD_DIM_V)
        products = T.alloc_fragment(shape, T.float32, layout=T.row_layout(shape, 8, 8))
        sums = T.alloc_fragment(shape[0], T.float32)
        for i, j in T.Parallel(*shape):
            element = self.query, self.head + top + i, j
            products[i, j] = T.float32(arguments.o[element]) * T.float32(arguments.dout[element])
        T.reduce_sum(products, sums, dim=1)
        for i in T.Parallel(shape[0]):
            at = self.query, self.head + top + i
            lse, sink, joint = self._log_sums(at[1])
            counts, of_lse = joint != T.infinity(T.float32), arguments.dlse[at] / arguments.log_unit
            self.delta[top + i] = sums[i] - (of_lse * T.exp2(joint - lse) if of_lse != 0 else 0.0) if counts else 0.0
            arguments.dsink_terms[at] = -T.exp2(sink - joint) * sums[i] if counts else 0.0
        T.mbarrier_arrive(self.delta_ready[0])

    @T.macro
    def scatter(self) -> None:
        """dKV' = Q' dS + dO' P, some slabs at a time."""
        sums, state = self.arguments.dkv_sums, PipelineState(self.scores)
        for step, _, _ in self._steps():
            rows = self._rows(step)
            stage = state.consumer_wait()
            for first in T.static_range(0, self.head_dim, VECTOR * SLAB):
                T.anew()
                columns = T.static_range(first, min(first + VECTOR * SLAB, self.head_dim), SLAB)
                slabs = [self._start_dkv(stage, column) for column in columns]
                T.wait_wgmma(0)
                if first + VECTOR * SLAB >= self.head_dim:
                    self.scores.release_by_warp(stage)
                for i, j in T.Parallel(SLAB, BLOCK_N):
                    if len(slabs) == VECTOR:
                        T.atomic_add_vector(sums[rows[j], first + VECTOR * i], *[acc[i, j] for acc in slabs])
                    else:
                        T.atomic_add(sums[rows[j], first + i], slabs[0][i, j])

    @T.macro
    def _start_dkv(self, stage: T.Expr, column: int) -> T.RegisterTile:
        acc = T.alloc_fragment((SLAB, BLOCK_N), T.float32)
        T.wgmma_gemm(self.q[:, column : column + SLAB], self.ds[stage], acc, transpose_A=True, clear_accum=True)
        if column < HEAD_DIM_V:
            T.wgmma_gemm(self.dout[:, column : column + SLAB], self.p[stage], acc, transpose_A=True)
        return acc
