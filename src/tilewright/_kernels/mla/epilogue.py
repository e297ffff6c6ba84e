"""The end of a tile: its statistics, the divisor of its output, and the combination of a cluster's KV splits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import tilewright.language as T
from tilewright._kernels.common.softmax import LOG2_E
from tilewright._kernels.mla.config import Config
from tilewright._kernels.mla.scheduler import WorkTile
from tilewright._kernels.mla.softmax import Softmax

ROW_MAX, OFFSET, ROW_SUM = range(3)  # the rows of a block's statistics


@dataclass
class Epilogue:
    config: Config
    out: T.GlobalTensor
    max_logits: T.GlobalTensor
    lse: T.GlobalTensor
    sink: T.GlobalTensor
    scale_log2: T.Expr
    log_unit: T.Expr  # the logarithm of 2, in the base that the caller wants

    @T.macro
    def read_sinks(self, first: T.Int, heads: int) -> T.RegisterTile:
        sinks = T.alloc_fragment(heads, T.float32)
        for head in T.Parallel(heads):
            sinks[head] = self.sink[first + head] if first + head < self.sink.shape[0] else -math.inf
        return sinks

    @T.macro
    def finalize_head(
        self,
        query: T.Int,
        head: T.Int,
        row_max: T.Expr,
        offset: T.Expr,
        row_sum: T.Float,
        sink: T.Expr,
        writes: T.Bool = True,
    ) -> T.Float:
        """Writes one head's statistics, and returns the factor that turns its weighted sum into `out`."""
        base = offset * self.scale_log2
        if writes:
            self.max_logits[query, head] = row_max * self.scale_log2 * self.log_unit
            self.lse[query, head] = math.inf if row_sum == 0 else (base + T.fast_log2(row_sum)) * self.log_unit
        return 0.0 if row_sum == 0 else T.fast_rcp(row_sum + T.exp2(sink * LOG2_E - base))

    @T.macro
    def finish(
        self, tile: WorkTile, softmax: Softmax, sinks: T.RegisterTile, factors: T.RegisterTile, stats: T.SharedTile
    ) -> None:
        """Sets the output's last `factors`. A block that has only one KV split leaves its `stats` for `combine`."""
        softmax.finalize()
        for head in T.Parallel(self.config.block_heads):
            row_max, offset, row_sum = softmax.row_max[head], softmax.offset[head], softmax.row_sum[head]
            if self.config.kv_splits == 1:
                factors[head] = self.finalize_head(tile.query, tile.head + head, row_max, offset, row_sum, sinks[head])
            else:
                factors[head] = 1.0
                stats[ROW_MAX, head], stats[OFFSET, head], stats[ROW_SUM, head] = row_max, offset, row_sum

    @T.macro
    def combine(
        self, tile: WorkTile, stats: T.SharedTile, partials: Sequence[T.Tile], first_column: T.Int, columns: int
    ) -> None:
        """Sums the cluster's `partials` into `out`, always in the order of their ranks. Each block takes some heads.

        A partial is where these columns of the weighted sums lie in one block's shared memory.
        """
        heads, kv_splits = self.config.block_heads, self.config.kv_splits
        ranks, share = T.static_range(kv_splits), T.ceildiv(heads, kv_splits)
        first = T.block_rank_in_cluster() * share
        all_stats = [T.remote(stats, rank) for rank in ranks]
        weights = [T.alloc_fragment(share, T.float32) for _ in ranks]
        T.cluster_arrive()
        sinks = self.read_sinks(tile.head + first, share)
        T.cluster_wait()
        for i in T.Parallel(share):
            head, writes = T.min(first + i, heads - 1), (first + i < heads) & (first_column == 0)
            row_maxes, offsets, row_sums = (
                [partial[row, head] for partial in all_stats] for row in (ROW_MAX, OFFSET, ROW_SUM)
            )
            row_max, offset = reduce(T.max, row_maxes), reduce(T.max, offsets)
            alphas = [T.exp2((own - offset) * self.scale_log2) for own in offsets]
            row_sum = sum(own * alpha for own, alpha in zip(row_sums, alphas, strict=True))
            factor = self.finalize_head(tile.query, tile.head + head, row_max, offset, row_sum, sinks[i], writes)
            for weight, alpha in zip(weights, alphas, strict=True):
                weight[i] = alpha * factor
        out = T.bounded(self.out, 1, tile.head + heads)
        for i, column in T.Parallel(share, columns):
            head = T.min(first + i, heads - 1)
            terms = (weight[i] * partial[head, column] for weight, partial in zip(weights, partials, strict=True))
            out[tile.query, tile.head + first + i, first_column + column] = sum(terms)
        T.cluster_sync()  # no block may exit while another reads its memory
