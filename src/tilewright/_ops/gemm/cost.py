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

Values = NDArray[np.float64]  # the last axis has one for each configuration

STEP_BYTES = 128
_RAGGED_SPREAD = np.linspace(0.7, 1.3, 13)  # of ragged groups' rows, around their mean


class Constants(NamedTuple):
    """Times are in cycles, and rates in bytes a cycle."""

    # The tensor cores
    smem_row_time: float  # for `wgmma` to read a row from shared memory
    three_consumer_factor: float  # these three are against two consumers of 64 rows each
    tall_accumulator_factor: float
    ping_pong_factor: float
    multicast_a_factor: float
    l2_row_drag: float  # power is limited, so each row that the GPU reads from L2 slows the tensor cores
    idle_sm_gain: float  # and multiprocessors that idle in the last wave speed the others up
    # The producer
    stage_time: float  # to fill a stage
    zero_row_time: float  # for TMA to fill a row with zeros
    small_boxes_time: float  # more for a stage whose a comes in small boxes
    box_time: float  # to issue a TMA load
    latency: float  # of memory, which the stages in flight must cover
    multicast_latency_factor: float
    # Memory
    memory_rate: float
    short_read_factor: float  # for reading only one step of each row of b at a time
    # The epilogue
    store_rate: float
    ragged_store_factor: float  # for tiles that end within a line of the cache
    ping_pong_exposure: float  # the part of a store that the other consumer does not hide
    split_drain_time: float  # between two splits of k in one block
    reduction_time: float  # of a cluster split-K
    reduction_rate: float
    crowding: float  # of large clusters that fill more than half of the GPU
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
    smem_row_time=1.12,
    three_consumer_factor=1.02,
    tall_accumulator_factor=1.05,
    ping_pong_factor=0.987,
    multicast_a_factor=1.03,
    l2_row_drag=0.619,
    idle_sm_gain=0.14,
    stage_time=198,
    zero_row_time=0.895,
    small_boxes_time=133,
    box_time=86.7,
    latency=1700,
    multicast_latency_factor=1.11,
    memory_rate=1520,
    short_read_factor=1.02,  # not the fit's 0.996, which lost 5% on few rows when 512 divides k
    store_rate=39.9,
    ragged_store_factor=1.15,
    ping_pong_exposure=0.249,
    split_drain_time=1970,
    reduction_time=5570,
    reduction_rate=4.94,
    crowding=0.321,
    launch_time=9900,
    fill_steps=2.5,
    step_norm=2.88,
    memory_norm=3.75,
)
HOPPER_FP8 = Constants(
    smem_row_time=1.2,
    three_consumer_factor=1.02,
    tall_accumulator_factor=1.04,
    ping_pong_factor=0.988,
    multicast_a_factor=0.98,
    l2_row_drag=0.319,
    idle_sm_gain=0.0377,
    stage_time=273,
    zero_row_time=0.544,
    small_boxes_time=33.9,
    box_time=26.7,
    latency=774,
    multicast_latency_factor=1.23,
    memory_rate=1070,
    short_read_factor=0.988,
    store_rate=17.3,
    ragged_store_factor=1.29,
    ping_pong_exposure=0.297,
    split_drain_time=762,
    reduction_time=4160,
    reduction_rate=5,
    crowding=0.291,
    launch_time=12900,
    fill_steps=1.05,
    step_norm=1.36,
    memory_norm=2.58,
    promotion_time=0.187,
    column_promotion_time=0.394,
    promotion_latency=157,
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


def _norm(power: float, *limits: Values) -> Values:
    """Between the limits' sum and their maximum."""
    return np.asarray(sum(limit**power for limit in limits)) ** (1 / power)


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
            each(lambda c: 1 if c.sums_in_strips else c.tiling.block_n / c.partial_n),
        )
        self.ping_pong = np.array([config.tiling.ping_pong for config in configs])
        self.cluster_split_k = np.array([config.tiling.cluster_split_k for config in configs])
        self.tiny_m = np.array([config.tiling.tiny_m for config in configs])
        passes = 2 if self.kind.add else 1
        self.out_bytes = passes * (4 if self.kind.out_dtype == "float32" else 2)  # moved for each element

    def times(self, m: int | Values, n: int, k: int, groups: int = 1, constants: Constants | None = None) -> Values:
        """For `groups` GEMMs of this size. `m` may be a column of sizes, each of which gives a row of times."""
        constants = constants or (HOPPER_FP8 if self.kind.is_scaled else HOPPER)
        waves = self._waves(m, n, groups)
        mma = self._mma_time(waves, constants)
        step = _norm(constants.step_norm, mma, *self._load_times(m, waves, constants))
        steps = np.ceil(k * self.kind.operand_bytes / STEP_BYTES * self.serial_k_splits / self.kind.k_splits)
        main_loop = steps * step + constants.split_drain_time * (self.serial_k_splits - 1)
        epilogue = self._epilogue_time(waves, main_loop, constants)

        main_loops = waves.most - constants.idle_sm_gain * (waves.most - waves.mean)
        epilogues_between = (waves.most - 1) * np.where(self.ping_pong, constants.ping_pong_exposure, 1)
        compute = main_loops * main_loop + epilogues_between * epilogue
        memory = groups * self._memory_time(m, n, k, constants)
        head_and_tail = constants.launch_time + constants.fill_steps * self.stage_steps * mma + epilogue
        total = head_and_tail + _norm(constants.memory_norm, compute, memory)
        return np.where(self.tiny_m & (m > TINY_M), np.inf, total)

    def _waves(self, m: int | Values, n: int, groups: int) -> Waves:
        is_ragged = self.kind.grouping.is_ragged
        heights = np.multiply.outer(_RAGGED_SPREAD if is_ragged else [1], np.atleast_1d(m))
        tiles_m = np.ceil(heights / (self.block_m * self.cluster_m)).mean(0)
        tiles_n = np.ceil(n / (self.block_n * self.cluster_n))
        # A cluster lies within one GPC, and large ones leave a few multiprocessors of each over.
        usable_sms = np.where(self.cluster > 2, self.sms * 10 // 11, self.sms)
        mean = groups * tiles_m * tiles_n / np.maximum(usable_sms // self.cluster, 1)
        most = np.where(is_ragged & (tiles_m > 1), np.maximum(mean + 0.5, 1), np.ceil(mean))
        zeros_of_a = (-heights % self.box_m).mean(0) / np.minimum(tiles_m, most)
        zeros_of_b = np.minimum(-n % (self.block_n * self.cluster_n), self.block_n) / np.minimum(tiles_n, most)
        live_m, live_n = m / (tiles_m * self.cluster_m), n / (tiles_n * self.cluster_n)
        return Waves(tiles_m, tiles_n, mean, most, np.minimum(mean, 1), live_m, live_n, zeros_of_a + zeros_of_b)

    def _mma_time(self, waves: Waves, constants: Constants) -> Values:
        """The tensor cores' time for a step: their arithmetic, unless reading shared memory takes longer."""
        per_64_rows = np.maximum(2 * self.block_n, constants.smem_row_time * (64 + self.block_n))
        schedule_factor = np.select(
            [self.ping_pong, self.is_tall, self.consumers == 3],
            [constants.ping_pong_factor, constants.tall_accumulator_factor, constants.three_consumer_factor],
            1,
        )
        multicast_factor = np.where(self.cluster_n > 1, constants.multicast_a_factor, 1)
        rows_from_l2 = (waves.live_m / self.cluster_n + waves.live_n / self.cluster_m) * waves.busy
        undragged = self.block_m / 64 * per_64_rows * schedule_factor * multicast_factor
        if self.kind.is_scaled:
            undragged = _norm(constants.step_norm, undragged, per_64_rows + self._promotion_time(constants))
        return undragged + constants.l2_row_drag * rows_from_l2

    def _promotion_time(self, constants: Constants) -> Values:
        """For which a consumer leaves the tensor cores to the others, in each step."""
        per_column = constants.column_promotion_time if self.kind.b_scales == "column" else constants.promotion_time
        return per_column * self.block_n + constants.promotion_latency * self.partials / self.stage_steps

    def _load_times(self, m: int | Values, waves: Waves, constants: Constants) -> tuple[Values, Values, Values]:
        """The producer's three limits on a step: filling it, waiting for memory, and issuing its loads."""
        has_small_boxes = (2 * m <= self.block_m) & ~self.tiny_m
        per_stage = constants.stage_time + np.where(has_small_boxes, constants.small_boxes_time, 0)
        fill = per_stage / self.stage_steps + constants.zero_row_time * waves.zero_rows
        multicast_factor = np.where(self.cluster_m * self.cluster_n > 1, constants.multicast_latency_factor, 1)
        wait = constants.latency / self.steps_in_flight * multicast_factor
        return fill, wait, constants.box_time * self.boxes

    def _epilogue_time(self, waves: Waves, main_loop: Values, constants: Constants) -> Values:
        elements = waves.live_m * self.block_n
        ragged_factor = np.where(self.block_n % 64, constants.ragged_store_factor, 1)
        store = elements * self.out_bytes / constants.store_rate * ragged_factor
        reduction = constants.reduction_time + elements * 4 / constants.reduction_rate
        crowding = constants.crowding * np.maximum(waves.busy - 0.6, 0) * main_loop
        return np.where(self.cluster_split_k, reduction + crowding, store)

    def _memory_time(self, m: int | Values, n: int, k: int, constants: Constants) -> Values:
        """To read a group's operands and write its result, each once."""
        b_factor = np.where(self.kind.b_k_major & (self.stage_steps == 1), constants.short_read_factor, 1)
        operands = (m + n * b_factor) * k * self.kind.operand_bytes
        return (operands + m * n * self.out_bytes) / constants.memory_rate
