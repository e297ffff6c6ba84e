"""The end of a tile: joining split keys, normalising, and storing."""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config, first_column
from tilewright._kernels.attention.work import Rows
from tilewright._kernels.blocks.epilogue import PANEL_BYTES, Epilogue
from tilewright._kernels.blocks.softmax import LOWEST, OnlineSoftmax

STATISTICS = 8  # columns behind a partial result's values: its top, its total, and padding to 32 bytes

# Packed heads leave few rows and many pieces, so their join spreads a few rows over all threads, and has the loads
# of many pieces under way at once.
_FEW_ROWS, _MANY_PIECES = 8, 8


class Results(NamedTuple):
    out: Any  # [batch, tokens, heads, value size]
    lse: Any  # [batch, heads, tokens], or empty
    empty_lse: Any
    sink: Any  # [heads], or empty
    partials: Any  # [pieces, rows, value size + STATISTICS]
    counters: Any  # from the second on: how many pieces of each consumer's rows have arrived


class Output:
    @T.macro
    def __init__(self, config: Config, results: Results) -> None:
        self.config, self.results = config, results
        self.epilogue = None
        if not config.packs_heads and config.out_panels:
            self.epilogue = Epilogue(config.consumers, config.out_panels, config.out_dtype, by_warp=True)
        self.arrivals = T.alloc_shared(config.consumers, T.int32) if config.splits else None

    @T.macro
    def write(self, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any, factor: Any) -> None:
        """`values` are the sums that the settled `softmax` has weighted. `factor` scales the output."""
        config = self.config
        is_whole = T.alloc_var(T.bool, True)
        has_stretches = config.splits and config.is_narrow
        if has_stretches and T.uniform(rows.work.resumes) != 0:
            self._absorb(consumer, rows, 0, self._own_piece(), True, softmax, values)
        if has_stretches and T.uniform(rows.work.pauses) != 0:
            is_whole = False
            T.sync_threads()
            self._set_aside(consumer, rows, self._own_piece(), softmax, values)
        elif config.splits and T.uniform(rows.work.pieces) > 1:
            is_whole = False
            if self._leave_piece(consumer, rows, softmax, values):
                if config.packs_heads:
                    self._join_by_few_rows(consumer, rows, softmax.scale, factor)
                else:
                    softmax.clear()
                    self._join(consumer, rows, 0, softmax, values, 1)
                    is_whole = True
        if not config.splits or is_whole:
            self._store(consumer, rows, softmax, values, factor)

    def finish(self) -> None:
        if self.epilogue is not None:
            self.epilogue.finish()

    def _partials(self, consumer: Any, rows: Rows, first_row: Any, piece: Any) -> tuple[Any, Any, Any]:
        """The partial results, cut to the rows that exist, and where those from `first_row` of a piece start."""
        start = consumer * ROWS + first_row
        partials = T.bounded(self.results.partials, 1, start + rows.moved(first_row).count())
        return partials, piece * self.config.cluster + T.block_rank_in_cluster(), start

    def _own_piece(self) -> Any:
        """Each worker has one for the stretches of its keys, counted from the end."""
        return (self.results.partials.shape[0] - 1 - T.get_block_binding()) // self.config.cluster

    @T.macro
    def _set_aside(self, consumer: Any, rows: Rows, piece: Any, softmax: OnlineSoftmax, values: Any) -> None:
        (partials, index, start), size = self._partials(consumer, rows, 0, piece), self.config.value_size
        T.copy(values, partials[index, start : start + ROWS, :size])
        for i in T.Parallel(ROWS):
            partials[index, start + i, size], partials[index, start + i, size + 1] = softmax.top[i], softmax.total[i]
        T.sync_threads()

    @T.macro
    def _absorb(
        self, consumer: Any, rows: Rows, first_row: Any, piece: Any, exists: Any, softmax: OnlineSoftmax, values: Any
    ) -> None:
        (count, size), (partials, place, start) = values.shape, self._partials(consumer, rows, first_row, piece)
        index = place if exists else -1
        top, total = T.alloc_fragment(count, T.float32), T.alloc_fragment(count, T.float32)
        for i in T.Parallel(count):
            top[i] = partials[index, start + i, size] if exists else LOWEST
            total[i] = partials[index, start + i, size + 1]
        softmax.absorb(top, total, partials[index, start : start + count, :size], values)

    @T.macro
    def _leave_piece(self, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any) -> Any:
        """Returns whether this was the tile's last piece to arrive. Nobody waits: the last one joins them all."""
        config, work = self.config, rows.work
        self._set_aside(consumer, rows, work.piece, softmax, values)
        if T.elect():
            counter = 1 + (work.shared_tile * config.cluster + T.block_rank_in_cluster()) * config.consumers + consumer
            arrived = T.atomic_add(self.results.counters[counter], 1, "acq_rel", return_prev=True) + 1
            if arrived == work.pieces:
                T.atomic_exchange(self.results.counters[counter], 0)
            self.arrivals[consumer] = arrived
        T.sync_threads()
        return T.uniform(self.arrivals[consumer] - work.pieces) == 0

    @T.macro
    def _join(
        self, consumer: Any, rows: Rows, first_row: Any, softmax: OnlineSoftmax, values: Any, at_once: int
    ) -> None:
        """In the order of the keys, whoever came last, so that the result's bits never vary."""
        pieces, first_piece = T.uniform(rows.work.pieces), rows.work.first_piece
        T.clear(values)
        for first in T.serial(0, pieces, at_once, unroll=False):
            for step in T.static_range(at_once):
                piece = first + step
                self._absorb(consumer, rows, first_row, first_piece + piece, piece < pieces, softmax, values)

    @T.macro
    def _join_by_few_rows(self, consumer: Any, rows: Rows, scale: Any, factor: Any) -> None:
        values = T.alloc_fragment((_FEW_ROWS, self.config.value_size), T.float32)
        for first_row in T.serial(0, T.uniform(T.min(rows.count(), ROWS)), _FEW_ROWS, unroll=False):
            softmax = OnlineSoftmax(scale, _FEW_ROWS, self.config.is_narrow)
            self._join(consumer, rows, first_row, softmax, values, _MANY_PIECES)
            self._store(consumer, rows.moved(first_row), softmax, values, factor)

    @T.macro
    def _store(self, consumer: Any, rows: Rows, softmax: OnlineSoftmax, values: Any, factor: Any) -> None:
        config, results, work = self.config, self.results, rows.work
        (count, size), batch, start, end = values.shape, work.q_batch, work.q_start, work.q_start + work.q_span
        factors, totals = T.alloc_fragment(count, T.float32), T.alloc_fragment(count, T.float32)
        tokens, heads = T.alloc_fragment(count, T.int32), T.alloc_fragment(count, T.int32)
        for i in T.Parallel(count):
            token, head = rows.token(i), rows.head(i)
            sink = None
            if results.sink is not None:
                sink = results.sink[head] if results.sink.shape[0] > 0 else -T.infinity(T.float32)
            normaliser, lse = softmax.normaliser(i, sink)
            counts = not config.general or token < work.q_length
            factors[i] = normaliser * factor if counts else 0.0
            totals[i] = lse if counts and lse != -T.infinity(T.float32) else results.empty_lse
            tokens[i], heads[i] = start + token, head
        if results.lse.shape[0] > 0 and first_column(config, size) == 0:
            lse_view = T.bounded(results.lse, 2, end)
            for i in T.Parallel(count):
                lse_view[batch, heads[i], tokens[i]] = totals[i]
        for i, j in T.Parallel(count, size):
            values[i, j] *= factors[i]

        out = T.bounded(results.out, 1, end) if config.general or config.packs_heads else results.out
        column = first_column(config, size)
        if self.epilogue is None:
            for i, j in T.Parallel(count, size):
                out[batch, tokens[i], heads[i], column + j] = values[i, j]
        else:
            first, panel = start + rows.token(0), PANEL_BYTES // T.dtype(config.out_dtype).bytes
            width = size if config.halves else T.ceildiv(size, panel) * panel
            self.epilogue.store(consumer, values, out[batch, first : first + ROWS, work.head, column : column + width])
