"""Partial results of tiles whose keys are shared out, in global scratch.

A piece is stored in strips of some columns, in which its rows lie end to end. One more strip holds each row's top and
total.
"""

from typing import Any

import tilewright.language as T
from tilewright._kernels.attention.config import ROWS, Config
from tilewright._kernels.attention.work import Rows
from tilewright._kernels.common.softmax import LOWEST, OnlineSoftmax, Part


def piece_shape(config: Config) -> tuple[int, int, int]:
    """A warp reads whole lines: of 8 rows of an accumulator, or of the one row that it joins when they are few."""
    strip = 32 if config.packs_heads else 8
    return T.ceildiv(config.value_size, strip) + 1, config.decoded_rows or config.rows, strip


def _pieces_at_once(config: Config) -> int:
    """Of how many pieces the registers hold a row. A persistent block also keeps the state of its loop in them."""
    if config.value_size <= 128:
        return 16
    return 8 if config.decodes else 4 if config.source == "elements" else 6


class Pieces:
    @T.macro
    def __init__(self, config: Config, partials: Any, counters: Any) -> None:
        """From the second on, `counters` say how many pieces of each consumer's rows have arrived."""
        self.config, self.partials, self.counters = config, partials, counters
        self.strip = partials.shape[-1]
        self.arrivals = T.alloc_shared(config.consumers, T.int32)

    def own(self) -> Any:
        """Each worker has a piece for the stretches of its keys, counted from the end."""
        return (self.partials.shape[0] - 1 - T.get_block_binding()) // self.config.cluster

    def _place(self, piece: Any) -> Any:
        return piece * self.config.cluster + T.block_rank_in_cluster()

    @T.macro
    def set_aside(self, consumer: Any, rows: Rows, piece: Any, softmax: OnlineSoftmax, values: Any) -> None:
        place, start, last = self._place(piece), consumer * ROWS, self.partials.shape[1] - 1
        partials = T.bounded(self.partials, 2, rows.count()) if self.config.packs_heads else self.partials
        for i, j in T.Parallel(*values.shape):
            partials[place, j // self.strip, start + i, j % self.strip] = values[i, j]
        for i in T.Parallel(ROWS):
            partials[place, last, start + i, 0], partials[place, last, start + i, 1] = softmax.top[i], softmax.total[i]

    @T.macro
    def is_last(self, consumer: Any, work: Any) -> Any:
        """Counts a piece that has been set aside. Nobody waits: the last one to arrive joins them all."""
        T.sync_threads()
        if T.elect():
            counter = 1 + self._place(work.shared_tile) * self.config.consumers + consumer
            arrived = T.atomic_add(self.counters[counter], 1, "acq_rel", return_prev=True) + 1
            if arrived == work.pieces:
                T.atomic_exchange(self.counters[counter], 0)
            self.arrivals[consumer] = arrived
        T.sync_threads()
        return T.uniform(self.arrivals[consumer] - work.pieces) == 0

    @T.macro
    def absorb(self, consumer: Any, piece: Any, softmax: OnlineSoftmax, values: Any) -> None:
        """Takes in all of a consumer's rows, some columns at a time, or the loads would fill the registers."""
        place, start = self._place(piece), consumer * ROWS
        part = Part(T.alloc_fragment(ROWS, T.float32), T.alloc_fragment(ROWS, T.float32))
        for i in T.Parallel(ROWS):
            part.top[i], part.total[i] = self.partials[place, -1, start + i, 0], self.partials[place, -1, start + i, 1]
        ours, theirs = softmax.absorb(part)
        spare = self.config.consumer_registers - (values.shape[1] + self.config.keys) // 2
        width = 64 if spare >= 96 else 16 if self.config.consumers == 3 or self.config.is_narrow else 32
        for first in T.static_range(0, values.shape[1], width):
            for i, j in T.Parallel(ROWS, min(width, values.shape[1] - first)):
                stored = self.partials[place, (first + j) // self.strip, start + i, j % self.strip]
                values[i, first + j] = values[i, first + j] * ours[i] + stored * theirs[i]
            if values.shape[1] > 128:  # or ptxas issues the next columns' loads here too, and spills
                T.anew()
                T.sync_threads()

    @T.macro
    def absorb_many(self, row: Any, first: Any, count: Any, softmax: OnlineSoftmax, values: Any) -> None:
        """Takes in one row of `count` pieces for each warp. Latency is all that counts, so many are loaded at once.

        Each lane works out the weight of one piece.
        """
        (rows, width), weight = values.shape, T.alloc_var(T.float32)
        at_once, partials = _pieces_at_once(self.config), T.bounded(self.partials, 0, self._place(first + count))
        for done in T.serial(0, count, at_once, unroll=False):
            start = T.assume_within(self._place(first + done), 0, 1 << 30)
            stored = [T.alloc_fragment(values.shape, T.float32) for _ in T.static_range(at_once)]
            for lane, fragment in enumerate(stored):
                place = start + lane * self.config.cluster
                for i, j in T.Parallel(rows, width):
                    fragment[i, j] = partials[place, j // self.strip, row + i, j % self.strip]
            parts = Part(T.alloc_fragment((rows, 32), T.float32), T.alloc_fragment((rows, 32), T.float32))
            for i, lane in T.Parallel(rows, 32):
                own, counts = start + lane * self.config.cluster, lane < T.min(count - done, at_once)
                parts.top[i, lane] = partials[own, -1, row + i, 0] if counts else LOWEST
                parts.total[i, lane] = partials[own, -1, row + i, 1] if counts else 0.0

            ours, theirs = softmax.absorb_all(parts)
            for i, lane in T.Parallel(rows, 32):
                weight = theirs[i, lane]
            weights = [T.shfl_sync(weight, lane) for lane in T.static_range(at_once)]
            for i, j in T.Parallel(rows, width):
                terms = [fragment[i, j] * factor for fragment, factor in zip(stored, weights, strict=True)]
                values[i, j] = sum(terms, values[i, j] * ours[i])
