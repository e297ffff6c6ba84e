"""A model of a GEMM kernel's time, in cycles, for many configurations at once. Only their order counts."""

from typing import Any, NamedTuple

import numpy as np

from tilewright._kernels.gemm.config import SHORT_ROWS, Config
from tilewright._kernels.gemm.operand import piece_extent


class Card(NamedTuple):
    """Fitted to timings of all plausible tilings on some hundred shapes. A step is 64 of k, and a row 128 bytes."""

    operand_read: float  # cycles for `wgmma` to read a row from shared memory
    lone_step: float  # what a step costs more if no second consumer hides its latency
    three: float  # the time of three consumers, and of tall accumulators, against two plain ones
    tall: float
    alternate: float
    row: float  # cycles for a multiprocessor to take in a row, or one that TMA fills with zeros
    zero_row: float
    load_step: float
    latency: float  # of memory, which the ring's rows in flight must cover
    pair_latency: float
    l2_bytes: float  # in a cycle
    memory_bytes: float
    l2_drag: float  # power is limited, so L2's traffic slows the tensor cores
    idle_gain: float  # and multiprocessors that idle in the last wave speed the others up
    store: float
    store_bytes: float  # in a cycle
    alternate_store: float  # the part of a store that the other consumer does not hide
    drain: float  # at the end of each part of a split k
    start: float
    pair_start: float
    merge: float
    merge_bytes: float
    crowding: float  # of large clusters that fill more than half of the GPU
    overlap: float  # the norm in which limits add: 1 if they do not overlap at all
    memory_overlap: float


H100 = Card(
    operand_read=1.49, lone_step=5.7, three=1.05, tall=1.04, alternate=1.06, row=0.5, zero_row=2.44, load_step=104,
    latency=2130, pair_latency=0.873, l2_bytes=10000, memory_bytes=1960, l2_drag=0.101, idle_gain=0.447, store=130,
    store_bytes=14.1, alternate_store=0.196, drain=343, start=4420, pair_start=126, merge=1250, merge_bytes=5.77,
    crowding=1.08, overlap=4.33, memory_overlap=1.8,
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
        self.loaded_rows, self.loaded_columns = each(lambda c, t: t.loaded_rows), each(lambda c, t: c.loaded_columns)
        self.piece = each(lambda c, t: piece_extent(t.loaded_rows, c.a_k_major))
        self.down, self.across = each(lambda c, t: 1 + (t.pair == "rows")), each(lambda c, t: 1 + (t.pair == "columns"))
        self.cluster, self.depth = each(lambda c, t: c.cluster), each(lambda c, t: t.depth / 64)
        self.steps_in_flight = each(lambda c, t: c.stages - 1) * self.depth
        self.alternate, self.spread = each(lambda c, t: t.alternate), each(lambda c, t: t.spread)
        self.short = each(lambda c, t: t.short) > 0

    def times(self, m: Any, n: int, k: int, groups: int = 1, uneven: bool = False, card: Card = H100) -> Any:
        """For `groups` products of this size. `uneven` groups end anywhere in their last tile."""
        heights = np.multiply.outer(np.linspace(0.7, 1.3, 13) if uneven else [1], np.atleast_1d(m))
        down = np.ceil(heights / (self.rows * self.down)).mean(0)
        across = np.ceil(n / (self.columns * self.across))
        tiles, parts = groups * down * across, np.where(self.spread, self.cluster, 1)
        at_once = np.maximum(np.where(self.cluster > 2, self.sms * 10 // 11, self.sms) // self.cluster, 1)
        whole_waves = np.ceil(tiles / at_once)
        waves = whole_waves - card.idle_gain * (whole_waves - tiles / at_once)

        live_rows = np.minimum(m / (down * self.down), self.loaded_rows)
        multiplied = self.rows
        if uneven:  # a consumer without rows sits out, unless it has a tile of its own
            multiplied = np.ceil(heights / self.own_rows).mean(0) * self.own_rows / down
        from_l2 = (live_rows / self.across + n / (across * self.across * self.down)) * 128 * self.sms / card.l2_bytes
        multiply = self._multiply(multiplied, card) + card.l2_drag * from_l2
        zero_rows = (-heights % self.piece).mean(0) / np.ceil(down / whole_waves).clip(1, whole_waves)
        zero_columns = np.minimum(-n % (self.columns * self.across), self.columns) / np.minimum(across, whole_waves)
        receive = card.row * (
            np.where(whole_waves > 1, live_rows, np.minimum(m, self.loaded_rows)) + self.loaded_columns
        )
        receive = receive + card.zero_row * (zero_rows + zero_columns) + card.load_step / self.depth
        wait = card.latency / self.steps_in_flight * np.where(self.down * self.across > 1, card.pair_latency, 1)
        busy = np.minimum(tiles / at_once, 1)
        loop = np.ceil(k / 64 / parts) * _norm(card.overlap, multiply, receive, wait, from_l2 * busy)
        loop = loop + card.drain * (self.kind.splits / parts - 1)

        out_bytes = (4 if self.kind.out_dtype == "float32" else 2) * (2 if self.kind.add else 1)
        store = card.store + live_rows * self.columns * out_bytes / card.store_bytes
        crowding = card.crowding * np.maximum(busy - 0.6, 0) * loop
        merge = card.merge + live_rows * self.columns * 4 / card.merge_bytes + crowding
        ends = np.where(self.alternate, 1 + card.alternate_store * (whole_waves - 1), whole_waves)
        work = waves * loop + ends * np.where(self.spread, merge, store)
        memory = groups * ((m + n) * k * 2 + m * n * out_bytes) / card.memory_bytes
        total = card.start + card.pair_start * (self.cluster > 1) + _norm(card.memory_overlap, work, memory)
        return np.where(self.short & (m > SHORT_ROWS), np.inf, total)

    def _multiply(self, rows: Any, card: Card) -> Any:
        """The tensor cores' time for a step."""
        cycles = rows / 64 * np.maximum(2 * self.columns, card.operand_read * (64 + self.columns))
        kind = np.select(
            [self.alternate > 0, self.own_rows > 64, self.consumers == 3], [card.alternate, card.tall, card.three], 1
        )
        return cycles * kind + (self.consumers == 1) * card.lone_step / self.depth
