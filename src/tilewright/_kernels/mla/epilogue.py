"""The end of a tile: its statistics, the divisor of its output, and the merge of a cluster's parts."""

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilewright.language as T
from tilewright._kernels.common.softmax import LOG2_E
from tilewright._kernels.mla.scheduler import Schedule, Tile
from tilewright._kernels.mla.softmax import Softmax

TOP, OFFSET, TOTAL = range(3)  # the rows of a block's summary


@dataclass
class Results:
    schedule: Schedule
    out: Any
    max_logits: Any
    lse: Any
    sink: Any
    scale_log2: Any
    log_unit: Any  # the logarithm of 2, in the base that the caller wants

    @T.macro
    def read_sinks(self, first: Any, heads: int) -> Any:
        sinks = T.alloc_fragment(heads, T.float32)
        for head in T.Parallel(heads):
            sinks[head] = self.sink[first + head] if first + head < self.sink.shape[0] else -math.inf
        return sinks

    @T.macro
    def conclude(self, query: Any, head: Any, top: Any, offset: Any, total: Any, sink: Any, writes: Any = True) -> Any:
        """Writes one head's statistics, and returns the factor that turns its weighted sum into `out`."""
        base = offset * self.scale_log2
        if writes:
            self.max_logits[query, head] = top * self.scale_log2 * self.log_unit
            self.lse[query, head] = math.inf if total == 0 else (base + T.fast_log2(total)) * self.log_unit
        return 0.0 if total == 0 else T.fast_rcp(total + T.exp2(sink * LOG2_E - base))

    @T.macro
    def finish(self, tile: Tile, softmax: Softmax, sinks: Any, factors: Any, summary: Any) -> None:
        """Sets the output's last `factors`. A block that has only a part leaves a `summary` for `merge` instead."""
        softmax.merge()
        for head in T.Parallel(self.schedule.heads):
            top, offset, total = softmax.top[head], softmax.offset[head], softmax.total[head]
            if self.schedule.splits == 1:
                factors[head] = self.conclude(tile.query, tile.head + head, top, offset, total, sinks[head])
            else:
                factors[head] = 1.0
                summary[TOP, head], summary[OFFSET, head], summary[TOTAL, head] = top, offset, total

    @T.macro
    def merge(self, tile: Tile, summary: Any, parts: list[Any], first_column: Any, columns: int) -> None:
        """Sums the cluster's `parts` into `out`, always in the order of their ranks. Each block takes some heads.

        A part is where these columns of the weighted sums lie in one block's shared memory.
        """
        heads, splits = self.schedule.heads, self.schedule.splits
        ranks, share = T.static_range(splits), T.ceildiv(heads, splits)
        first = T.block_rank_in_cluster() * share
        summaries = [T.remote(summary, rank) for rank in ranks]
        weights = [T.alloc_fragment(share, T.float32) for _ in ranks]
        T.cluster_arrive()
        sinks = self.read_sinks(tile.head + first, share)
        T.cluster_wait()
        for turn in T.Parallel(share):
            head, writes = T.min(first + turn, heads - 1), (first + turn < heads) & (first_column == 0)
            tops, offsets, totals = ([part[row, head] for part in summaries] for row in (TOP, OFFSET, TOTAL))
            top, offset = reduce(T.max, tops), reduce(T.max, offsets)
            shrinks = [T.exp2((own - offset) * self.scale_log2) for own in offsets]
            total = sum(own * shrink for own, shrink in zip(totals, shrinks, strict=True))
            factor = self.conclude(tile.query, tile.head + head, top, offset, total, sinks[turn], writes)
            for weight, shrink in zip(weights, shrinks, strict=True):
                weight[turn] = shrink * factor
        out = T.bounded(self.out, 1, tile.head + heads)
        for turn, column in T.Parallel(share, columns):
            head = T.min(first + turn, heads - 1)
            terms = (weight[turn] * part[head, column] for weight, part in zip(weights, parts, strict=True))
            out[tile.query, tile.head + first + turn, first_column + column] = sum(terms)
        T.cluster_sync()  # no block may exit while another reads its memory
