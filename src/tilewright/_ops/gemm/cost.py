"""A model of a GEMM kernel's time, in cycles, for many configurations at once. Only their order counts."""

import math
from typing import Any, NamedTuple

import numpy as np

from tilewright._kernels.gemm.config import SHORT_ROWS, Config
from tilewright._kernels.gemm.operand import piece_extent


class Card(NamedTuple):
    """Fitted to timings of all plausible tilings on 300 shapes, on an H100 and an H200.

    A step is 64 of k, and a row has 128 bytes.
    """

    operand_read: float  # cycles for `wgmma` to read a row from shared memory
    three: float  # the time of three consumers, and of tall accumulators, against two plain ones
    tall: float
    alternate: float
    column_pair: float
    zero_row: float  # cycles for TMA to fill a row with zeros
    load_step: float  # cycles for the producer to fill a stage
    overhang: float  # cycles to load a tile in pieces
    box: float  # cycles to issue a TMA load
    latency: float  # of memory, which the ring's rows in flight must cover
    pair_latency: float
    memory_bytes: float  # in a cycle
    short_reads: float  # a factor for reading only 128 bytes of each row at a time
    l2_drag: float  # power is limited, so each row that the GPU reads from L2 slows the tensor cores
    idle_gain: float  # and multiprocessors that idle in the last wave speed the others up
    store_bytes: float  # in a cycle
    ragged_store: float  # a factor for tiles that end within a line of the cache
    alternate_store: float  # the part of a store that the other consumer does not hide
    drain: float  # at the end of each part of a split k
    start: float
    fill: float  # steps that are multiplied after the last load has landed
    merge: float  # of the parts of a spread k
    merge_bytes: float
    crowding: float  # of large clusters that fill more than half of the GPU
    overlap: float  # the norm in which limits add: 1 if they do not overlap at all
    memory_overlap: float


HOPPER = Card(
    operand_read=1.21, three=1.01, tall=1.02, alternate=0.976, column_pair=1.03, zero_row=0.747, load_step=235,
    overhang=45, box=70.1, latency=914, pair_latency=0.947, memory_bytes=2670, short_reads=1.04, l2_drag=0.328,
    idle_gain=0.157, store_bytes=14.7, ragged_store=1.05, alternate_store=0.597, drain=220, start=2600, fill=2.45,
    merge=1860, merge_bytes=7.36, crowding=0.173, overlap=2.74, memory_overlap=3.48,
)  # fmt: skip


def _norm(power: float, *limits: Any) -> Any:
    return sum(limit**power for limit in limits) ** (1 / power)


class Candidates:
    def __init__(self, configs: list[Config], sms: int) -> None:
        self.configs, self.sms, self.kind = configs, sms, configs[0]

        def each(value: Any) -> Any:
            return np.array([value(config, config.tiling) for config in configs], float)

        self.rows, self.columns = each(lambda c, t: t.rows), each(lambda c, t: t.columns)
        self.own_rows, self.consumers = each(lambda c, t: t.own_rows), each(lambda c, t: t.consumers)
        self.piece = each(lambda c, t: piece_extent(t.loaded_rows, c.a_k_major))
        self.down, self.across = each(lambda c, t: 1 + (t.pair == "rows")), each(lambda c, t: 1 + (t.pair == "columns"))
        self.cluster, self.depth = each(lambda c, t: c.cluster), each(lambda c, t: t.depth / 64)
        self.steps_in_flight = each(lambda c, t: c.stages - 1) * self.depth
        self.alternate, self.spread = each(lambda c, t: t.alternate), each(lambda c, t: t.spread)
        self.boxes = each(lambda c, t: 2 if c.b_k_major else 1 + c.loaded_columns // math.gcd(c.loaded_columns, 64))
        self.short = each(lambda c, t: t.short) > 0

    def times(self, m: Any, n: Any, k: Any, groups: Any = 1, uneven: bool = False, card: Card = HOPPER) -> Any:
        """For `groups` products of this size. `uneven` groups end anywhere in their last tile."""
        heights = np.multiply.outer(np.linspace(0.7, 1.3, 13) if uneven else [1], np.atleast_1d(m))
        down = np.ceil(heights / (self.rows * self.down)).mean(0)
        across = np.ceil(n / (self.columns * self.across))
        at_once = np.maximum(np.where(self.cluster > 2, self.sms * 10 // 11, self.sms) // self.cluster, 1)
        share = groups * down * across / at_once  # of tiles, for each cluster
        most = np.where(uneven & (down > 1), np.maximum(share + 0.5, 1), np.ceil(share))
        busy = np.minimum(share, 1)

        live_rows, live_columns = m / (down * self.down), n / (across * self.across)
        from_l2 = (live_rows / self.across + live_columns / self.down) * busy
        multiply = self._multiply(card) + card.l2_drag * from_l2
        zero_rows = (-heights % self.piece).mean(0) / np.minimum(down, most)
        zero_columns = np.minimum(-n % (self.columns * self.across), self.columns) / np.minimum(across, most)
        receive = card.load_step / self.depth + card.zero_row * (zero_rows + zero_columns)
        receive = receive + card.overhang * (2 * m <= self.rows) * ~self.short / self.depth
        wait = card.latency / self.steps_in_flight * np.where(self.down * self.across > 1, card.pair_latency, 1)
        step = _norm(card.overlap, multiply, receive, wait, card.box * self.boxes)
        parts = np.where(self.spread, self.cluster, 1)
        loop = np.ceil(k / 64 / parts) * step + card.drain * (self.kind.splits / parts - 1)

        out_bytes = (4 if self.kind.out_dtype == "float32" else 2) * (2 if self.kind.add else 1)
        store = live_rows * self.columns * out_bytes / card.store_bytes
        store = store * np.where(self.columns % 64, card.ragged_store, 1)
        merge = card.merge + live_rows * self.columns * 4 / card.merge_bytes
        end = np.where(self.spread, merge + card.crowding * np.maximum(busy - 0.6, 0) * loop, store)
        exposed_ends = (most - 1) * np.where(self.alternate, card.alternate_store, 1)
        work = (most - card.idle_gain * (most - share)) * loop + exposed_ends * end
        reading = np.where(self.kind.b_k_major & (self.depth == 1), card.short_reads, 1)
        memory = groups * ((m + n * reading) * k * 2 + m * n * out_bytes) / card.memory_bytes
        edges = card.start + card.fill * multiply * self.depth + end
        return np.where(self.short & (m > SHORT_ROWS), np.inf, edges + _norm(card.memory_overlap, work, memory))

    def _multiply(self, card: Card) -> Any:
        """The tensor cores' time for a step."""
        cycles = self.rows / 64 * np.maximum(2 * self.columns, card.operand_read * (64 + self.columns))
        kind = np.select(
            [self.alternate > 0, self.own_rows > 64, self.consumers == 3], [card.alternate, card.tall, card.three], 1
        )
        return cycles * kind * np.where(self.across > 1, card.column_pair, 1)
