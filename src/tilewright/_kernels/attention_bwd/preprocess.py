"""Before the backward pass: each query's D = rowsum(dO * O) - dlse, laid out for TMA, and what must start as zero."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.seqlen import Queries, Sequences, Tables
from tilewright._kernels.attention_bwd.arguments import stats_parameter
from tilewright._kernels.attention_bwd.blocks import Blocks, order_parameter, place_in_order
from tilewright._kernels.attention_bwd.config import LINE
from tilewright._kernels.attention_bwd.dq_sums import sums_parameter
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import BOOL, FLOAT, is_given, operand, table

THREADS = 128


class QueryBlock(NamedTuple):
    head: T.Expr
    block: T.Expr  # among all `Blocks`
    queries: Queries
    first_row: T.Expr  # within the sequence; beyond its end if the block has no queries


@T.macro
def own_block(sequences: Sequences, block_m: int) -> QueryBlock:
    """Of a grid over heads and blocks. Heads run fastest, as they do in memory."""
    heads = positive(sequences.kv_heads * sequences.group)
    block, blocks = (
        T.get_block_binding() // heads,
        Blocks(sequences.q_starts, sequences.batch, sequences.max_seqlen_q, block_m),
    )
    sequence = blocks.owner(block)
    m = block - blocks.first(sequence)
    first_row = natural(m * block_m if m >= 0 else sequences.max_seqlen_q)
    return QueryBlock(T.get_block_binding() % heads, block, sequences.queries(sequence), first_row)


def preprocess_kernel(dtype: str, head_dim_v: int, block_m: int, block_n: int, tables: Tables) -> T.Program:
    @T.prim_func
    def attention_bwd_preprocess(
        o: operand("o", dtype),
        dout: operand("dout", dtype),
        lse: table("lse", 3, T.float32),
        dlse: table("dlse", 3, T.float32),
        delta: table("delta", 3, T.float32),
        stats: stats_parameter(block_m),
        dq_sums: sums_parameter(),
        dq_turns: table("dq_turns", 2, T.int32),
        order: order_parameter(tables),
        lse_unit: FLOAT,
        is_ordered: BOOL,
        sequences: Sequences.parameters(tables),
    ) -> None:
        with T.Kernel(stats.shape[0] * stats.shape[1], threads=THREADS if block_m % 32 else 2 * THREADS):
            own = own_block(sequences, block_m)
            head, block, queries, first_row = own
            end, first = queries.start + queries.length, queries.start + first_row
            row = T.thread_in_role()
            log_sum = T.alloc_var(T.float32, lse[queries.batch, head, first + row] if row < block_m else 0.0)
            of_lse = T.alloc_var(T.float32, dlse[queries.batch, head, first + row] if row < block_m else 0.0)
            shape, sums = (block_m, head_dim_v), T.alloc_fragment(block_m, T.float32)
            products, by_row = T.alloc_fragment(shape, T.float32), T.alloc_shared(block_m, T.float32)
            own_o, own_dout = T.bounded(o, 1, end), T.bounded(dout, 1, end)
            for i, j in T.Parallel(*shape):
                at = queries.batch, first + i, head, j
                products[i, j] = T.float32(own_o[at]) * own_dout[at]
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, by_row)
            if row < block_m:
                row_delta = _write_stats(stats, own, log_sum, lse_unit, by_row[row] - of_lse)
                if is_given(delta) and first_row + row < queries.span:
                    delta[queries.batch, head, first + row] = row_delta
            if T.elect():
                dq_turns[head, block] = 0 if is_ordered else 1
            if not is_ordered and first_row < queries.length:
                for line in T.serial(0, dq_sums.shape[2], 4):
                    T.clear(dq_sums[head, block, line : line + 4, :LINE])
            if order is not None and T.get_block_binding() < order.shape[0] and row < 32:
                keys = Blocks(sequences.k_starts, sequences.batch, sequences.max_seqlen_k, block_n)
                place_in_order(order, keys, T.get_block_binding())

    return attention_bwd_preprocess


def lse_kernel(block_m: int, tables: Tables) -> T.Program:
    """For a launch that finds only dV, in steps of its own. It needs no D."""

    @T.prim_func
    def attention_bwd_lse(
        lse: table("lse", 3, T.float32),
        stats: stats_parameter(block_m),
        lse_unit: FLOAT,
        sequences: Sequences.parameters(tables),
    ) -> None:
        with T.Kernel(stats.shape[0] * stats.shape[1], threads=block_m):
            own = own_block(sequences, block_m)
            token = own.queries.start + own.first_row + T.thread_in_role()
            _write_stats(stats, own, lse[own.queries.batch, own.head, token], lse_unit, 0.0)

    return attention_bwd_lse


@T.macro
def _write_stats(stats: T.GlobalTensor, own: QueryBlock, lse: T.Expr, lse_unit: T.Expr, delta: T.Float) -> T.Float:
    """Of this thread's row, and returns its D. A row that is no query, or has no finite `lse`, gets weights of zero."""
    row, block_m = T.thread_in_role(), stats.shape[2] // 2
    counts = (own.first_row + row < own.queries.length) & (T.abs(lse) != T.infinity(T.float32))
    kept = delta if counts else 0.0
    stats[own.head, own.block, row] = lse * lse_unit if counts else T.infinity(T.float32)
    stats[own.head, own.block, block_m + row] = kept
    return kept
