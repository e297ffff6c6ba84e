"""After the backward pass: rounds dQ's sums, clears the rows of no sequence, and finds the sinks' gradients."""

import tilewright.language as T
from tilewright._kernels.attention.seqlen import Sequences, Tables
from tilewright._kernels.attention_bwd.arguments import stats_parameter
from tilewright._kernels.attention_bwd.config import SLAB
from tilewright._kernels.attention_bwd.dq_sums import place_in_sums, sums_parameter
from tilewright._kernels.attention_bwd.preprocess import THREADS, own_block
from tilewright._kernels.common.integers import positive
from tilewright._kernels.common.parameters import FLOAT, is_given, operand, table
from tilewright._kernels.common.scan import warp_reduce
from tilewright._kernels.common.softmax import LOG2_E

_SINK_THREADS = 1024


def postprocess_kernel(dtype: str, slabs: int, block_m: int, tables: Tables) -> T.Program:
    @T.prim_func
    def attention_bwd_postprocess(
        dq_sums: sums_parameter(),
        dq_turns: table("dq_turns", 2, T.int32),
        dq: operand("dq", dtype),
        dk: operand("dk", dtype) if tables == "all" else None,
        dv: operand("dv", dtype) if tables == "all" else None,
        scale: FLOAT,
        sequences: Sequences.parameters(tables),
    ) -> None:
        with T.Kernel(dq_sums.shape[0] * dq_sums.shape[1], threads=THREADS):
            head, block, queries, first_row = own_block(sequences, block_m)
            tile = T.alloc_shared((block_m, slabs * SLAB), dtype)
            if first_row < queries.length and dq_turns[head, block] > 0:
                for slab in T.static_range(slabs):
                    sums = T.alloc_fragment((SLAB, block_m), T.float32, layout=T.wgmma_layout((SLAB, block_m)))
                    for i, j in T.Parallel(SLAB, block_m):
                        line, place = place_in_sums(block_m, slab, i, j)
                        sums[i, j] = dq_sums[head, block, line, place]
                    for i, j in T.Parallel(SLAB, block_m):
                        tile[j, slab * SLAB + i] = sums[i, j] * scale
            else:
                T.clear(tile)
            own, first = T.bounded(dq, 1, queries.start + queries.span), queries.start + first_row
            for i, j in T.Parallel(*tile.shape):
                own[queries.batch, first + i, head, j] = tile[i, j]
            if tables == "all":
                for tensor, starts in (dq, sequences.q_starts), (dk, sequences.k_starts), (dv, sequences.k_starts):
                    if is_given(starts):
                        _clear_tokens(tensor, 0, T.min(starts[0], tensor.shape[1]))
                        _clear_tokens(tensor, T.clamp(starts[sequences.batch], 0, tensor.shape[1]), tensor.shape[1])

    return attention_bwd_postprocess


@T.macro
def _clear_tokens(tensor: T.GlobalTensor, first: T.Int, end: T.Int) -> None:
    """The whole grid does. There seldom are any."""
    for token in T.serial(first + T.get_block_binding(), end, positive(T.get_grid_extent()), unroll=False):
        for at in T.serial(T.thread_in_role(), tensor.shape[2] * tensor.shape[3], THREADS, unroll=False):
            tensor[0, token, at // positive(tensor.shape[3]), at % positive(tensor.shape[3])] = 0


def sink_kernel(block_m: int) -> T.Program:
    """dsink = -sum(exp(sink - lse) * D), in a fixed order."""

    @T.prim_func
    def attention_bwd_sink(
        stats: stats_parameter(block_m),
        sink: table("sink", 1, T.float32),
        dsink: table("dsink", 1, T.float32),
        lse_unit: FLOAT,
    ) -> None:
        with T.Kernel(stats.shape[0], threads=_SINK_THREADS) as head:
            total, power = T.alloc_var(T.float32), sink[head] * lse_unit
            for row in T.serial(T.thread_in_role(), stats.shape[1] * block_m, _SINK_THREADS):
                at = T.assume_within(row, 0)
                lse, delta = (
                    stats[head, at // block_m, at % block_m],
                    stats[head, at // block_m, block_m + at % block_m],
                )
                total -= T.exp2((power - lse) * (LOG2_E / lse_unit)) * delta if lse != T.infinity(T.float32) else 0.0
            totals = T.alloc_shared(_SINK_THREADS // 32, T.float32)
            of_warp = warp_reduce(total)
            if T.shuffle_elect(32):
                totals[T.thread_in_role() // 32] = of_warp
            whole = warp_reduce(totals[T.thread_in_role() % 32])
            if T.elect():
                dsink[head] = whole

    return attention_bwd_sink
