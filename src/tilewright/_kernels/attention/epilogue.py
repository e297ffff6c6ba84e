"""The end of a tile: combining its splits, normalizing, and storing."""

import itertools
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.seqlen import WARPGROUP_M, Rows
from tilewright._kernels.attention.split_kv import Scratch, SplitKV
from tilewright._kernels.common.epilogue import PANEL_BYTES, Epilogue
from tilewright._kernels.common.parameters import FLOAT, is_given, operand, table
from tilewright._kernels.common.softmax import OnlineSoftmax, normalizer


class Results(NamedTuple):
    out: T.GlobalTensor  # [batch, tokens, heads, head_dim_v]
    lse: T.GlobalTensor  # [batch, heads, tokens], or empty
    empty_lse: T.Expr  # of a row that sees no key
    sink: T.GlobalTensor | None  # [heads], or empty

    @staticmethod
    def parameters(dtype: str, sink: bool) -> "Results":
        lse = T.Tensor(T.dynamic("lse_batch, lse_heads, lse_tokens"), T.float32, aligned=False)
        return Results._make((operand("out", dtype), lse, FLOAT, table("sink", 1, T.float32, sink)))

    @T.macro
    def sink_of(self, head: T.Expr) -> T.Float | None:
        if self.sink is None:
            return None
        return self.sink[head] if is_given(self.sink) else -T.infinity(T.float32)

    @T.macro
    def unless_empty(self, factor: T.Float, lse: T.Expr, counts: T.Bool) -> tuple[T.Float, T.Expr]:
        """A row's factor and log-sum-exp, as they are stored."""
        return factor if counts else 0.0, lse if counts and lse != -T.infinity(T.float32) else self.empty_lse


class Output:
    """In its methods, `acc_o` holds the sums that the finalized `softmax` has weighted, and `scale` scales them."""

    @T.macro
    def __init__(self, config: Config, results: Results, scratch: Scratch) -> None:
        self.config, self.results = config, results
        self.partials = scratch.partials
        self.split_kv = SplitKV(config, scratch) if config.split_kv else None
        self.epilogue = None
        if config.out_stages:
            self.epilogue = Epilogue(config.consumers, config.out_stages, config.out_dtype, by_warp=True)

    @T.macro
    def write(self, consumer: T.Int, rows: Rows, softmax: OnlineSoftmax, acc_o: T.RegisterTile, scale: T.Float) -> None:
        T.anew()
        if self.partials is not None and T.uniform(rows.work.splits) > 1:
            self.partials.store(self.config, rows, softmax, acc_o, scale)
        elif self.split_kv is None or self.split_kv.complete(consumer, rows.work, softmax, acc_o):
            self.store(consumer, rows, softmax, acc_o, scale)

    def finish(self) -> None:
        """Waits until TMA has read the staged output."""
        if self.epilogue is not None and not self.config.pack_gqa:
            self.epilogue.finish()

    @T.macro
    def store(self, consumer: T.Int, rows: Rows, softmax: OnlineSoftmax, acc_o: T.RegisterTile, scale: T.Float) -> None:
        self._normalize(rows, softmax, acc_o, scale)
        if self.epilogue is None:
            self._scatter(rows, [(acc_o, 0, self.config.head_dim_v)])
        elif self.config.pack_gqa:
            self._scatter_staged(consumer, self.epilogue.staging, rows, acc_o)
        else:
            self._store_by_tma(consumer, self.epilogue, rows, acc_o)

    @T.macro
    def _normalize(self, rows: Rows, softmax: OnlineSoftmax, acc_o: T.RegisterTile, scale: T.Float) -> None:
        """Also stores the log-sum-exp."""
        config, results, work, count = self.config, self.results, rows.work, acc_o.shape[0]
        factor, lse = T.alloc_fragment(count, T.float32), T.alloc_fragment(count, T.float32)
        for i in T.Parallel(count):
            sink = results.sink_of(rows.head(i))
            inverse, log_sum = normalizer(softmax.row_max[i], softmax.row_sum[i], softmax.scale, softmax.bias, sink)
            counts = config.tables != "all" or rows.token(i) < work.q_length
            factor[i], lse[i] = results.unless_empty(inverse * scale, log_sum, counts)
        if is_given(results.lse) and config.first_column(1) == 0:
            batch, start, own = work.q_batch, work.q_start, T.bounded(results.lse, 2, work.q_start + work.q_span)
            for i in T.Parallel(count):
                head, token = rows.head(i), start + rows.token(i)
                own[batch, head, token] = lse[i]
        for i, j in T.Parallel(count, config.head_dim_v):
            acc_o[i, j] *= factor[i]

    @T.macro
    def _store_by_tma(self, consumer: T.Int, epilogue: Epilogue, rows: Rows, acc_o: T.RegisterTile) -> None:
        config, work, out = self.config, rows.work, self.results.out
        own = T.bounded(out, 1, work.q_start + work.q_span) if config.tables == "all" else out
        token, column = work.q_start + rows.token(0), config.first_column(config.head_dim_v)
        panel = PANEL_BYTES // out.dtype.bytes
        width = config.head_dim_v if config.cluster > 1 else T.ceildiv(config.head_dim_v, panel) * panel
        epilogue.store(
            consumer, acc_o, own[work.q_batch, token : token + WARPGROUP_M, work.head, column : column + width]
        )

    @T.macro
    def _scatter_staged(self, consumer: T.Int, staging: T.SharedTile, rows: Rows, acc_o: T.RegisterTile) -> None:
        """Through shared memory, so that each store is of whole lines."""
        stages, columns, panel = self.config.out_stages, self.config.head_dim_v, staging.shape[2]
        for first in T.static_range(0, columns, stages * panel):
            parts = [(left, min(panel, columns - left)) for left in T.static_range(first, columns, panel)][:stages]
            T.sync_threads()
            for stage, (left, width) in enumerate(parts):
                T.copy(acc_o[:, left : left + width], staging[consumer * stages + stage, :, :width])
            T.sync_threads()
            self._scatter(rows, [(staging[consumer * stages + stage], *part) for stage, part in enumerate(parts)])

    @T.macro
    def _scatter(self, rows: Rows, parts: list[tuple[T.Tile, int, int]]) -> None:
        """Each part is some values, the output's column at which they start, and how many of their columns count."""
        work, count, column = rows.work, parts[0][0].shape[0], self.config.first_column(self.config.head_dim_v)
        batch, start, own = work.q_batch, work.q_start, T.bounded(self.results.out, 1, work.q_start + work.q_span)
        for width, alike in itertools.groupby(parts, key=lambda part: part[2]):  # a width decides a thread's rows
            tokens, heads = T.alloc_fragment(count, T.int32), T.alloc_fragment(count, T.int32)
            for i in T.Parallel(count):
                tokens[i], heads[i] = start + rows.token(i), rows.head(i)
            for values, left, _ in alike:
                for i, j in T.Parallel(count, width):
                    own[batch, tokens[i], heads[i], column + left + j] = values[i, j]
