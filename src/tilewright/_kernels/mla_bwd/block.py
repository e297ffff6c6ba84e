"""What both schedules share: a block's query and heads, its slots, the heads' statistics, and the additions to dKV."""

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
SPARE_ROWS, _MOST_ROWS = 256, 2**31 - 1  # of dKV's sums

# A tile of some heads' queries or gradients, its first column that counts, and the stages of those heads' dS or P
Term = tuple[T.Tile, T.Int, T.SharedTile]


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
                T.Tensor((rows + SPARE_ROWS, head_dim), T.float32),
                table("indices", 2, T.int32),
                table("lengths", 1, T.int32),
                *(
                    table(name, 1 if name == "sink" else 2, T.float32)
                    for name in ("lse", "dlse", "sink", "dsink_terms")
                ),
                *(FLOAT, FLOAT, INT),
            )
        )


class Statistics(NamedTuple):
    """Of each head."""

    share: T.Tile  # of its weight that the sink leaves to the keys
    delta: T.Tile  # that times rowsum(dO * O), less the gradient of `lse`


class Block:
    """A schedule adds the tiles, and `scores`: the pipeline of P and dS, which the scatter empties."""

    scores: Pipeline

    @T.macro
    def __init__(self, arguments: Arguments) -> None:
        self.arguments, self.head_dim, topk = arguments, arguments.q.shape[2], arguments.indices.shape[1]
        blocks = T.assume_within(arguments.head_blocks, 1)
        self.query, self.head = T.get_block_binding() // blocks, T.get_block_binding() % blocks * BLOCK_HEADS
        self.end = T.clamp(arguments.lengths[self.query], 0, topk) if is_given(arguments.lengths) else topk
        self.statistics = Statistics(*[T.alloc_shared(BLOCK_HEADS, T.float32) for _ in Statistics._fields])
        self.loaded, self.statistics_ready = T.alloc_barrier(1), T.alloc_barrier(256)

    @T.macro
    def _steps(self) -> Iterator[tuple[T.Expr, T.Expr, T.Expr]]:
        """Each step, its stage and its phase."""
        T.mbarrier_wait_parity(self.loaded[0], 0)
        for step in T.serial(T.uniform(T.ceildiv(self.end, BLOCK_N)), unroll=False):
            yield step, step % STAGES, step // STAGES % 2

    @T.macro
    def _lane_row(self, step: T.Int) -> T.Expr:
        """The index in this lane's slot of a step, and -1 past the query's length."""
        slot = step * BLOCK_N + T.thread_in_role() % 32
        row = T.alloc_var(T.int32, self.arguments.indices[self.query, slot] if slot < self.end else -1)
        return row  # noqa: RET504  (by its name, the variable is read)

    @T.macro
    def _rows(self, lane_row: T.Int) -> T.RegisterTile:
        """The indices of all the step's slots."""
        rows = T.alloc_fragment(BLOCK_N, T.int32)
        for key in T.Parallel(BLOCK_N):
            rows[key] = T.shfl_sync(lane_row, key)
        return rows

    def _load(self, tensor: T.GlobalTensor, head: T.Int, column: T.Int, tile: T.Tile) -> None:
        box = tensor[self.query, head : head + BLOCK_HEADS, column : column + tile.shape[-1]]
        T.tma_load(box, tile, self.loaded[0], eviction_policy="evict_first")

    @T.macro
    def _zeros(self, columns: int) -> T.RegisterTile:
        acc = T.alloc_fragment((BLOCK_HEADS, columns), T.float32)
        T.clear(acc)
        return acc

    @T.macro
    def _start_scores(self, of_heads: T.Tile, keys: T.Tile) -> T.RegisterTile:
        acc = T.alloc_fragment((BLOCK_HEADS, BLOCK_N), T.float32)
        T.wgmma_gemm(of_heads, keys, acc, transpose_B=True, clear_accum=True)
        return acc

    def _live_slots(self, lane_row: T.Expr) -> T.Expr:
        return T.ballot(T.uint32(lane_row) < T.uint32(self.arguments.kv.shape[0]))

    @T.macro
    def _weight(self, product: T.Expr, lse: T.Expr, live: T.Expr, slot: T.Expr) -> T.Float:
        weight = T.exp2(T.fma(product, self.arguments.scale * LOG2_E, -lse))
        return weight if live >> T.uint32(slot) & 1 else 0.0

    @T.macro
    def _lse(self, head: T.Expr) -> T.Expr:
        """In base 2. It is infinite where there is nothing to weigh."""
        arguments = self.arguments
        lse = arguments.lse[self.query, head] * (arguments.log_unit * LOG2_E)
        return lse if head < arguments.q.shape[1] and lse != -T.infinity(T.float32) else T.infinity(T.float32)

    @T.macro
    def _all_lse(self) -> T.RegisterTile:
        lse = T.alloc_fragment(BLOCK_HEADS, T.float32)
        for i in T.Parallel(BLOCK_HEADS):
            lse[i] = self._lse(self.head + i)
        return lse

    @T.macro
    def _find_delta(self, top: int) -> None:
        """For half of the heads: their `Statistics`, and the terms of the sink's gradient."""
        arguments, shape = self.arguments, (BLOCK_HEADS // 2, HEAD_DIM_V)
        products = T.alloc_fragment(shape, T.float32, layout=T.row_layout(shape, 8, 8))
        sums = T.alloc_fragment(shape[0], T.float32)
        for i, j in T.Parallel(*shape):
            element = self.query, self.head + top + i, j
            products[i, j] = T.float32(arguments.o[element]) * T.float32(arguments.dout[element])
        T.reduce_sum(products, sums, dim=1)
        for i in T.Parallel(shape[0]):
            at = self.query, self.head + top + i
            lse = self._lse(at[1])
            sink = arguments.sink[at[1]] * LOG2_E if is_given(arguments.sink) else -T.infinity(T.float32)
            counts, share = lse != T.infinity(T.float32), 1 / (1 + T.exp2(sink - lse))
            self.statistics.share[top + i] = share if counts else 0.0
            self.statistics.delta[top + i] = (
                share * sums[i] - arguments.dlse[at] / arguments.log_unit if counts else 0.0
            )
            arguments.dsink_terms[at] = -sums[i] / (1 + T.exp2(lse - sink)) if counts else 0.0
        T.mbarrier_arrive(self.statistics_ready[0])

    @T.macro
    def _all_statistics(self) -> Statistics:
        held = Statistics(*[T.alloc_fragment(BLOCK_HEADS, T.float32) for _ in self.statistics])
        T.mbarrier_wait_parity(self.statistics_ready[0], 0)
        for shared, fragment in zip(self.statistics, held, strict=True):
            T.copy(shared, fragment)
        return held

    def _p_and_ds(self, weight: T.Float, dp: T.Expr, statistics: Statistics, head: T.Expr) -> tuple[T.Expr, T.Expr]:
        """From a weight among the keys alone, which no sink can make underflow."""
        share = statistics.share[head]
        return weight * share, weight * T.fma(share, dp, -statistics.delta[head]) * self.arguments.scale

    def _add_step(self, stage: T.Expr, lane_row: T.Expr) -> None:
        """Calls `_add_to_dkv` for each part of the columns."""
        raise NotImplementedError

    @T.macro
    def scatter(self) -> None:
        state = PipelineState(self.scores)
        for step, _, _ in self._steps():
            T.anew()
            lane_row = self._lane_row(step)
            self._add_step(state.consumer_wait(), lane_row)

    @T.macro
    def _add_to_dkv(
        self, stage: T.Expr, lane_row: T.Expr, first: T.Int, count: int, terms: list[Term], is_last: T.Bool
    ) -> None:
        """dKV' = Q' dS + dO' P, for so many slabs from the column `first` on."""
        sums = T.make_tensor(self.arguments.dkv_sums.address, (_MOST_ROWS, self.head_dim), T.float32)
        slabs = [T.alloc_fragment((SLAB, BLOCK_N), T.float32) for _ in T.static_range(count)]
        for term, (of_heads, left, scores) in enumerate(terms):
            for slab, acc in enumerate(slabs):
                columns = slice(left + slab * SLAB, left + (slab + 1) * SLAB)
                T.wgmma_gemm(of_heads[:, columns], scores[stage], acc, transpose_A=True, clear_accum=term == 0)
        T.wait_wgmma(0)
        if is_last:
            self.scores.release_by_warp(stage)
        T.anew()
        rows = self._rows(self._row_of_sums(lane_row))
        for i, j in T.Parallel(SLAB, BLOCK_N):
            row = T.assume_within(rows[j], 0, _MOST_ROWS - 1)
            if count == VECTOR:
                T.atomic_add_vector(sums[row, first + VECTOR * i], *[acc[i, j] for acc in slabs])
            else:
                T.atomic_add(sums[row, first + i], slabs[0][i, j])

    @T.macro
    def _row_of_sums(self, lane_row: T.Expr) -> T.Int:
        """A dead slot adds to a spare row. Behind branches, each addition would wait for the last one's registers."""
        rows, spare = self.arguments.kv.shape[0], (T.get_block_binding() * 32 + T.thread_in_role() % 32) % SPARE_ROWS
        return lane_row if T.uint32(lane_row) < T.uint32(rows) else rows + spare
