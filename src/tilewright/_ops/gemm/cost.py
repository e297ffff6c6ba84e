"""A model of a GEMM kernel's time, in cycles, for many configurations at once. Only their order counts.

A *step* is 128 bytes of k, and a *row* is one row of an operand's tile over a step. `tools/gemm_cost` measures the
kernels and fits the constants.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._kernels.gemm.config import TINY_M, Config
from tilewright._kernels.gemm.operand import box_extent
from tilewright._kernels.gemm.stream_k import LEAST_SAVED_BYTES

Values = NDArray[np.float64]  # the last axis has one for each configuration
Size = int | Values

STEP_BYTES = 128
RASTER_M = 2048
# These two fit an H100's times. An H200's would have reading again cost next to nothing, but lose little by them.
_KEPT_BYTES = 24e6  # of operands, that stay in L2 from wave to wave
_REREAD_FACTOR = 3  # for those that do not, against their first reading
# For reading only one step of each row of b at a time. It counts where 512 divides k, which no fitted problem has.
_SHORT_READ_FACTOR = 1.04
_GROUP_TIME = 100  # an estimate, to count a group's tiles before stream-K can start
_RAGGED_SPREAD = np.linspace(0.7, 1.3, 13)  # of ragged groups' rows, around their mean


class Constants(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    # The tensor cores
    smem_row_time: float  # for `wgmma` to read a row from shared memory
    three_consumer_factor: float  # these three are against two consumers of 64 rows each
    tall_accumulator_factor: float
    ping_pong_factor: float
    lone_tile_factor: float  # for ping-pong with no second tile
    multicast_a_factor: float
    multicast_b_factor: float
    l2_row_drag: float  # power is limited, so each row that the GPU reads from L2 slows the tensor cores
    idle_sm_gain: float  # and multiprocessors that idle in a lone wave speed the others up
    idle_tail_gain: float  # the same in the last of several
    ragged_blur: float  # how far ragged groups' tiles stray from their expected number
    # The producer
    stage_time: float  # to fill a stage
    zero_row_time: float  # for TMA to fill a row of a with zeros
    zero_column_time: float  # and one of b
    small_boxes_time: float  # more for a stage whose a comes in small boxes
    box_time: float  # to issue a TMA load
    latency: float  # of memory, which the stages in flight must cover
    multicast_latency_factor: float
    shared_latency_factor: float  # where other blocks read the same b
    l2_row_time: float  # for L2 to deliver a row to each multiprocessor
    turned_row_factor: float  # for one of an operand whose k is not contiguous
    narrow_box_factor: float  # and again, if its boxes are half a line wide
    # Memory
    memory_rate: float
    # The epilogue
    store_rate: float
    ragged_store_factor: float  # for tiles that end within a line of the cache
    panel_wait: float  # more, for each panel that waits for an earlier one to leave its staging
    ping_pong_exposure: float  # the part of a store that the other consumer does not hide
    split_drain_time: float  # between two splits of k in one block
    reduction_time: float  # of a cluster split-K
    reduction_rate: float
    crowding: float  # of large clusters that fill more than half of the GPU
    # Stream-K
    handover_time: float
    handover_rate: float
    stream_drag: float  # blocks that are out of step share less in L2
    stream_reread: float  # and read this part of their operands again
    # The whole launch
    launch_time: float
    fill_steps: float  # that are multiplied after the last load has landed
    step_norm: float  # the p-norms in which limits add: 1 if they do not overlap at all
    memory_norm: float
    # FP8 alone
    promotion_time: float = 0  # for each column of a partial accumulator
    column_promotion_time: float = 0  # the same, where each column has its own scale
    promotion_latency: float = 0  # to wait for a partial accumulator, and to start the next


# Fitted to the times in `tools/gemm_cost`. They are effective values: only the order of a problem's tilings was fitted.
HOPPER = Constants(
    smem_row_time=1.23,
    three_consumer_factor=0.996,
    tall_accumulator_factor=1.01,
    ping_pong_factor=0.97,
    lone_tile_factor=1.04,
    multicast_a_factor=1.05,
    multicast_b_factor=1.03,
    l2_row_drag=0.35,
    idle_sm_gain=0.199,
    idle_tail_gain=0.0665,
    ragged_blur=0.542,
    stage_time=322,
    zero_row_time=0.52,
    zero_column_time=1.35,
    small_boxes_time=91.2,
    box_time=102,
    latency=2630,
    multicast_latency_factor=0.931,
    shared_latency_factor=0.862,
    l2_row_time=2.11,
    turned_row_factor=0.724,
    narrow_box_factor=2.72,
    memory_rate=2080,
    store_rate=54.5,
    ragged_store_factor=1.18,
    panel_wait=0.692,
    ping_pong_exposure=0.334,
    split_drain_time=177,
    reduction_time=1040,
    reduction_rate=5.46,
    crowding=0.308,
    handover_time=4560,
    handover_rate=96.8,
    stream_drag=0.0893,
    stream_reread=0.305,
    launch_time=9010,
    fill_steps=2.83,
    step_norm=9.03,
    memory_norm=6.38,
)
HOPPER_FP8 = Constants(
    smem_row_time=1.25,
    three_consumer_factor=1.01,
    tall_accumulator_factor=1.3,
    ping_pong_factor=0.988,
    lone_tile_factor=1,
    multicast_a_factor=0.995,
    multicast_b_factor=1.02,
    l2_row_drag=0.275,
    idle_sm_gain=0.0773,
    idle_tail_gain=0.0031,
    ragged_blur=0.728,
    stage_time=375,
    zero_row_time=1.09,
    zero_column_time=0.667,
    small_boxes_time=1.53,
    box_time=48,
    latency=1050,
    multicast_latency_factor=1.16,
    shared_latency_factor=1.13,
    l2_row_time=0.168,
    turned_row_factor=0.8,
    narrow_box_factor=2.3,
    memory_rate=2010,
    store_rate=39.1,
    ragged_store_factor=1.44,
    panel_wait=0.0462,
    ping_pong_exposure=0.297,
    split_drain_time=40.7,
    reduction_time=1220,
    reduction_rate=6.21,
    crowding=0.447,
    handover_time=97.7,
    handover_rate=9.48,
    stream_drag=0.0114,
    stream_reread=0.0223,
    launch_time=10700,
    fill_steps=1.34,
    step_norm=2.35,
    memory_norm=4.41,
    promotion_time=0.802,
    column_promotion_time=0.00864,
    promotion_latency=6.91,
)


class Waves(NamedTuple):
    """How a problem falls into a configuration's tiles, and those onto the GPU. A cluster's tiles count as one."""

    tiles_m: Values  # of a group
    tiles_n: Values
    mean: Values  # tiles for each cluster
    most: Values  # those of the cluster that ends last
    busy: Values  # the part of the GPU that has any
    live_m: Values  # the mean rows and columns of a block's tile that exist
    live_n: Values
    zero_rows: Values  # that TMA fills in, for each step
    zero_columns: Values


def _norm(power: float, *limits: Values) -> Values:
    """Between the limits' sum and their maximum."""
    return np.asarray(sum(limit**power for limit in limits)) ** (1 / power)


def _blurred_ceil(mean: Values, deviation: Values) -> Values:
    """What to expect of the ceiling of a number that strays so far. With much straying, a half more than its mean."""
    nearest, sharpness = np.round(mean), 1 / np.maximum(deviation, 1e-6)
    return np.maximum(nearest + (1 + np.tanh((mean - nearest) * sharpness) / np.tanh(sharpness / 2)) / 2, 1)


def _evicted(size: Size) -> Values:
    """The part of so many bytes that has left L2 before it is read again."""
    return np.square(size, dtype=float) / (np.square(size, dtype=float) + _KEPT_BYTES**2)


def _boxes_per_step(config: Config) -> int:
    b_boxes = 1 if config.b_k_major else config.loaded_n // math.gcd(config.loaded_n, 64)
    return 1 + b_boxes


class Candidates:
    """Configurations that differ in their tilings alone."""

    def __init__(self, configs: list[Config], sms: int) -> None:
        self.configs, self.sms, self.kind = configs, sms, configs[0]

        def each(value: Callable[[Config], float]) -> Values:
            return np.array([value(config) for config in configs], float)

        self.block_m, self.block_n = each(lambda c: c.tiling.block_m), each(lambda c: c.tiling.block_n)
        self.cluster_m, self.cluster_n = each(lambda c: c.tiling.cluster_m), each(lambda c: c.tiling.cluster_n)
        self.cluster, self.serial_k_splits = each(lambda c: c.cluster), each(lambda c: c.serial_k_splits)
        self.stage_steps = each(lambda c: c.tiling.block_k * c.operand_bytes / STEP_BYTES)
        self.steps_in_flight = each(lambda c: c.stages - 1) * self.stage_steps
        self.box_m = each(lambda c: box_extent(c.tiling.loaded_m, c.a_k_major))
        self.boxes = each(_boxes_per_step)
        self.is_tall = each(lambda c: c.tiling.warpgroup_m) > 64
        self.consumers, self.partials = (
            each(lambda c: c.tiling.consumers),
            each(lambda c: c.tiling.block_n / c.partial_n),
        )
        self.ping_pong = np.array([config.tiling.ping_pong for config in configs])
        self.cluster_split_k = np.array([config.tiling.cluster_split_k for config in configs])
        self.out_panels = each(lambda c: c.out_panels)
        self.stream_k = np.array([config.tiling.stream_k for config in configs])
        self.tiny_m = np.array([config.tiling.tiny_m for config in configs])
        passes = 2 if self.kind.add else 1
        self.out_bytes = passes * (4 if self.kind.out_dtype == "float32" else 2)  # moved for each element

    def times(self, m: Size, n: Size, k: Size, groups: Size = 1, constants: Constants | None = None) -> Values:
        """For `groups` GEMMs of this size. `m` may be a column of sizes, each of which gives a row of times."""
        constants = constants or (HOPPER_FP8 if self.kind.is_scaled else HOPPER)
        waves, k_bytes = self._waves(m, n, groups, constants), k * self.kind.operand_bytes
        mma = self._mma_time(waves, constants)
        step = _norm(constants.step_norm, mma, *self._load_times(m, waves, constants))
        steps = np.ceil(k_bytes / STEP_BYTES * self.serial_k_splits / self.kind.k_splits)
        main_loop = steps * step + constants.split_drain_time * (self.serial_k_splits - 1)
        epilogue = self._epilogue_time(waves, main_loop, constants)

        streams, main_loops = self._main_loops(waves, k_bytes, constants)
        exposure = np.where(self.ping_pong, constants.ping_pong_exposure, 1)
        handover = constants.handover_time + exposure * 4 * waves.live_m * self.block_n / constants.handover_rate
        handover += _GROUP_TIME * groups * self.kind.grouping.restarts_tiles
        compute = main_loops * main_loop + (waves.most - 1) * exposure * epilogue + streams * handover
        moved = groups * self._memory_bytes(m, n, k_bytes)
        streamed = streams * moved * np.minimum(2 / waves.mean, 1)
        memory = (moved + constants.stream_reread * streamed * _evicted(streamed)) / constants.memory_rate
        head_and_tail = constants.launch_time + constants.fill_steps * self.stage_steps * mma + epilogue
        total = head_and_tail + _norm(constants.memory_norm, compute, memory)
        return np.where(self.tiny_m & (m > TINY_M), np.inf, total)

    def _waves(self, m: Size, n: Size, groups: Size, constants: Constants) -> Waves:
        is_ragged = self.kind.grouping.is_ragged
        heights = np.multiply.outer(_RAGGED_SPREAD if is_ragged else [1], np.atleast_1d(m))
        each_tiles_m = np.ceil(heights / (self.block_m * self.cluster_m))
        tiles_m, tiles_n = each_tiles_m.mean(0), np.ceil(n / (self.block_n * self.cluster_n))
        # A cluster lies within one GPC, and large ones leave a few multiprocessors of each over.
        usable_sms = np.where(self.cluster > 2, self.sms * 10 // 11, self.sms)
        mean = groups * tiles_m * tiles_n / np.maximum(usable_sms // self.cluster, 1)
        most = np.ceil(mean)
        if is_ragged:
            most = _blurred_ceil(mean, constants.ragged_blur * mean * each_tiles_m.std(0) / tiles_m / np.sqrt(groups))
        missing = -heights % self.block_m
        zero_rows = np.where(2 * missing < self.block_m, missing, -heights % self.box_m).mean(0)
        zero_columns = np.minimum(-n % (self.block_n * self.cluster_n), self.block_n)
        live = m / (tiles_m * self.cluster_m), n / (tiles_n * self.cluster_n)
        zeros = zero_rows / np.minimum(tiles_m, most), zero_columns / np.minimum(tiles_n, most)
        return Waves(tiles_m, tiles_n, mean, most, np.minimum(mean, 1), *live, *zeros)

    def _main_loops(self, waves: Waves, k_bytes: Size, constants: Constants) -> tuple[Values, Values]:
        """Whether the last waves stream k, and how many whole main loops the launch lasts."""
        parts = self.serial_k_splits
        spans = np.where(parts > 1, np.ceil(waves.mean * parts) / parts, waves.mean)
        streams = self.stream_k & (waves.mean > 1) & ((waves.most - spans) * k_bytes >= LEAST_SAVED_BYTES)
        most = np.where(streams, spans + constants.stream_drag * np.minimum(spans, 2), waves.most)
        idle_gain = np.where(waves.mean > 1, constants.idle_tail_gain, constants.idle_sm_gain)
        lone_factor = np.where(self.ping_pong & (waves.mean <= 1), constants.lone_tile_factor, 1)
        return streams, (most - idle_gain * (most - waves.mean)) * lone_factor

    def _mma_time(self, waves: Waves, constants: Constants) -> Values:
        """The tensor cores' time for a step: their arithmetic, unless reading shared memory takes longer."""
        per_64_rows = np.maximum(2 * self.block_n, constants.smem_row_time * (64 + self.block_n))
        schedule_factor = np.select(
            [self.ping_pong, self.is_tall, self.consumers == 3],
            [constants.ping_pong_factor, constants.tall_accumulator_factor, constants.three_consumer_factor],
            1,
        )
        multicast_factor = constants.multicast_a_factor ** (self.cluster_n - 1) * constants.multicast_b_factor ** (
            self.cluster_m - 1
        )
        rows_from_l2 = (waves.live_m / self.cluster_n + waves.live_n / self.cluster_m) * waves.busy
        undragged = self.block_m / 64 * per_64_rows * schedule_factor * multicast_factor
        if self.kind.is_scaled:
            undragged = _norm(constants.step_norm, undragged, per_64_rows + self._promotion_time(constants))
        return undragged + constants.l2_row_drag * rows_from_l2

    def _promotion_time(self, constants: Constants) -> Values:
        """For which a consumer leaves the tensor cores to the others, in each step."""
        per_column = constants.column_promotion_time if self.kind.b_scales == "column" else constants.promotion_time
        return per_column * self.block_n + constants.promotion_latency * self.partials / self.stage_steps

    def _load_times(self, m: Size, waves: Waves, constants: Constants) -> tuple[Values, ...]:
        """The producer's limits on a step: filling it, waiting for memory, issuing its loads, and L2's bandwidth."""
        has_small_boxes = (2 * m <= self.block_m) & ~self.tiny_m
        per_stage = constants.stage_time + np.where(has_small_boxes, constants.small_boxes_time, 0)
        zeros = constants.zero_row_time * waves.zero_rows + constants.zero_column_time * waves.zero_columns
        multicast_factor = np.where(self.cluster_m * self.cluster_n > 1, constants.multicast_latency_factor, 1)
        shared_factor = np.where(waves.tiles_m > 1, constants.shared_latency_factor, 1)
        wait = constants.latency / self.steps_in_flight * multicast_factor * shared_factor
        of_a, of_b = (1 if x else constants.turned_row_factor for x in (self.kind.a_k_major, self.kind.b_k_major))
        narrow_factor = np.where(self.boxes - 1 > np.ceil(self.block_n / 64), constants.narrow_box_factor, 1)
        rows = of_a * waves.live_m / self.cluster_n + of_b * narrow_factor * waves.live_n / self.cluster_m
        from_l2 = constants.l2_row_time * rows * waves.busy
        return per_stage / self.stage_steps + zeros, wait, constants.box_time * self.boxes, from_l2

    def _epilogue_time(self, waves: Waves, main_loop: Values, constants: Constants) -> Values:
        elements = waves.live_m * self.block_n
        ragged_factor = np.where(self.block_n % 64, constants.ragged_store_factor, 1)
        store = elements * self.out_bytes / constants.store_rate * ragged_factor
        store *= 1 + constants.panel_wait / self.out_panels
        reduction = constants.reduction_time + elements * 4 / constants.reduction_rate
        crowding = constants.crowding * np.maximum(waves.busy - 0.6, 0) * main_loop
        return np.where(self.cluster_split_k, reduction + crowding, store)

    def _memory_bytes(self, m: Size, n: Size, k_bytes: Size) -> Values:
        """Of a group: its operands and its result, and the operands again where L2 has lost them."""
        b_factor = np.where(self.kind.b_k_major & (self.stage_steps == 1), _SHORT_READ_FACTOR, 1)
        high = np.minimum(m, RASTER_M)  # these two are the sides of a wave
        wide = np.minimum(self.sms * self.block_m * self.block_n / high, n)
        a_again = m * (n / wide - 1) * _evicted((high + wide) * k_bytes)
        b_again = n * (m / high - 1) * _evicted((high + n) * k_bytes)
        return (m + n * b_factor + _REREAD_FACTOR * (a_again + b_again)) * k_bytes + m * n * self.out_bytes
