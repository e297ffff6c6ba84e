"""A model of a GEMM kernel's time, in cycles, for many configurations at once. Only their order counts.

A *step* is 128 bytes of k, and a *row* is one row of an operand's tile over a step. `tools/gemm_cost` measures the
kernels and fits the constants.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import LINE_COLUMNS, TINY_M, Config
from tilewright._kernels.gemm.operand import box_extent
from tilewright._kernels.gemm.stream_k import LEAST_SAVED_BYTES
from tilewright._ops.gemm.cost_constants import HOPPER, HOPPER_FP8, Constants

Values = NDArray[np.float64]  # the last axis has one for each configuration
Flags = NDArray[np.bool_]
Size = float | Values

STEP_BYTES = 128
RASTER_M = 2048
# These two fit an H100's times. An H200's would have reading again cost next to nothing, but lose little by them.
_HALF_EVICTED_BYTES = 24e6  # of a wave's operands, at which half have left L2 by the next
_REREAD_FACTOR = 3  # for those that do not, against their first reading
# For reading only one step of each row of b at a time. It counts where 512 divides k, which no fitted problem has.
_SHORT_READ_FACTOR = 1.04
_LEAST_GAP = 500  # an estimate, between two main loops. It counts on a k shorter than any that was fitted.
# A batch of products with a short k is bound by its stores. These three are from an H200, at k=128.
_RUN_BYTES = 128  # that each row of a tile wastes
_CLUSTER_WRITES = 0.1  # more, since a cluster's blocks wait for each other's stores
_CACHED_WRITES = 85e6  # bytes. Beyond them, two blocks side by side write as one wide tile does.
_GROUP_TIME = 100  # an estimate, to count a group's tiles before stream-K can start
_FEW_ROWS = 512  # up to here, memory holds a product up before L2 does
_RAGGED_SPREAD = np.linspace(0.7, 1.3, 13)  # of ragged groups' rows, around their mean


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
    strain: Values  # on L2, from 0 in a lone wave or on few rows to 1 from two waves on


class Estimate(NamedTuple):
    times: Values
    streams: Flags  # whether stream-K pays. Where it does not, its kernel is told to leave the tiles whole.


def _norm(power: float, *limits: Values) -> Values:
    """Between the limits' sum and their maximum."""
    return np.asarray(sum(limit**power for limit in limits)) ** (1 / power)


def _blurred_ceil(mean: Values, deviation: Values) -> Values:
    """What to expect of the ceiling of a number that strays so far. With much straying, a half more than its mean."""
    nearest, sharpness = np.round(mean), 1 / np.maximum(deviation, 1e-6)
    return np.maximum(nearest + (1 + np.tanh((mean - nearest) * sharpness) / np.tanh(sharpness / 2)) / 2, 1)


def _evicted(size: Size) -> Values:
    """The part of so many bytes that has left L2 before it is read again."""
    return np.square(size, dtype=float) / (np.square(size, dtype=float) + _HALF_EVICTED_BYTES**2)


def _boxes_per_step(config: Config) -> int:
    b_boxes = 1 if config.b_k_major else cdiv(config.tiling.block_n, LINE_COLUMNS)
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
        self.strips = each(lambda c: c.b_scales_per_tile if c.b_scales == "block" else 0)
        self.is_tall = each(lambda c: c.tiling.warpgroup_m) > 64
        self.consumers = each(lambda c: c.tiling.consumers)
        self.partials = each(lambda c: c.tiling.block_n / c.partial_n)
        self.ping_pong = np.array([config.tiling.ping_pong for config in configs])
        self.cluster_split_k = np.array([config.tiling.cluster_split_k for config in configs])
        self.staged_panels = each(lambda c: c.staged_panels)
        self.stream_k = np.array([config.tiling.stream_k for config in configs])
        self.tiny_m = np.array([config.tiling.tiny_m for config in configs])
        passes = 2 if self.kind.add else 1
        self.out_bytes = passes * (4 if self.kind.out_dtype == "float32" else 2)  # moved for each element

    def times(self, m: Size, n: Size, k: Size, groups: Size = 1) -> Values:
        return self.estimate(m, n, k, groups).times

    def estimate(self, m: Size, n: Size, k: Size, groups: Size = 1, fitted: Constants | None = None) -> Estimate:
        """For `groups` GEMMs of this size. `m` may be a column of sizes, each of which gives a row of times.

        With constants that are being `fitted`, stream-K streams wherever it can, as it does when it is measured.
        """
        constants = fitted or (HOPPER_FP8 if self.kind.is_scaled else HOPPER)
        waves, k_bytes = self._waves(m, n, groups, constants), k * self.kind.operand_bytes
        mma = self._mma_time(waves, constants)
        step = _norm(constants.step_norm, mma, *self._load_times(waves, constants))
        if self.kind.b_scales == "column":
            step = step * constants.column_step_factor
        steps = np.ceil(k_bytes / STEP_BYTES * self.serial_k_splits / self.kind.k_splits)
        main_loop = steps * step + constants.split_drain_time * (self.serial_k_splits - 1)
        epilogue = self._epilogue_time(waves, main_loop, constants)
        moved = self._memory_bytes(m, n, k_bytes, groups)

        exposure = np.where(self.ping_pong, constants.ping_pong_exposure, 1)
        loops = self._main_loops(waves, waves.most, constants) * main_loop
        streams = np.zeros(loops.shape, bool)
        if self.stream_k.any():
            spans, streams = self._spans(waves, k_bytes)
            handover = constants.handover_time + exposure * 4 * waves.live_m * self.block_n / constants.handover_rate
            handover += _GROUP_TIME * groups * self.kind.grouping.restarts_tiles
            streamed = self._main_loops(waves, spans + constants.stream_drag * np.minimum(spans, 2), constants)
            streamed = streamed * main_loop + handover + self._starved_time(waves, moved, k_bytes, main_loop, constants)
            if fitted is None:
                streams &= streamed < loops
            loops = np.where(streams, streamed, loops)
        compute = loops + (waves.most - 1) * exposure * np.maximum(epilogue, _LEAST_GAP)
        head_and_tail = constants.launch_time + constants.fill_steps * self.stage_steps * mma + epilogue
        total = head_and_tail + _norm(constants.memory_norm, compute, moved / constants.memory_rate)
        return Estimate(np.where(self.tiny_m & (m > TINY_M), np.inf, total), streams)

    def _waves(self, m: Size, n: Size, groups: Size, constants: Constants) -> Waves:
        is_ragged = self.kind.grouping.is_ragged
        heights = np.multiply.outer(_RAGGED_SPREAD if is_ragged else [1], np.atleast_1d(m))
        each_tiles_m = np.ceil(heights / (self.block_m * self.cluster_m))
        if self.kind.grouping.labels_rows:  # tiles run on from group to group
            each_tiles_m = np.ceil(heights * groups / (self.block_m * self.cluster_m) - 1e-6) / groups
        tiles_m, tiles_n = each_tiles_m.mean(0), np.ceil(n / (self.block_n * self.cluster_n))
        # A cluster lies within one GPC, and large ones leave a few multiprocessors of each over.
        usable_sms = np.where(self.cluster > 2, self.sms * 10 // 11, self.sms)
        mean = groups * tiles_m * tiles_n / np.maximum(usable_sms // self.cluster, 1)
        most = np.ceil(mean)
        if is_ragged:
            most = _blurred_ceil(mean, constants.ragged_blur * mean * each_tiles_m.std(0) / tiles_m / np.sqrt(groups))
        missing = -heights % self.block_m * (not self.kind.grouping.labels_rows)
        zero_rows = (missing % self.box_m).mean(0)
        zero_columns = np.minimum(-n % (self.block_n * self.cluster_n), self.block_n)
        live = m / (tiles_m * self.cluster_m), n / (tiles_n * self.cluster_n)
        zeros = zero_rows / np.minimum(tiles_m, most), zero_columns / np.minimum(tiles_n, most)
        strain = np.clip(mean - 1, 0, 1) * (m > _FEW_ROWS)
        return Waves(tiles_m, tiles_n, mean, most, np.minimum(mean, 1), *live, *zeros, strain)

    def _spans(self, waves: Waves, k_bytes: Size) -> tuple[Values, Flags]:
        """The tiles of each cluster under stream-K, and whether its kernel would share them out so."""
        parts = self.serial_k_splits
        spans = np.where(parts > 1, np.ceil(waves.mean * parts) / parts, waves.mean)
        return spans, self.stream_k & (waves.mean > 1) & ((waves.most - spans) * k_bytes >= LEAST_SAVED_BYTES)

    def _main_loops(self, waves: Waves, most: Values, constants: Constants) -> Values:
        """How many whole main loops the launch lasts, if the cluster that ends last has the `most` tiles."""
        idle_gain = np.where(waves.mean > 1, constants.idle_tail_gain, constants.idle_sm_gain)
        lone_factor = np.where(self.ping_pong & (waves.mean <= 1), constants.lone_tile_factor, 1)
        stream_factor = constants.column_stream_factor if self.kind.b_scales == "column" else constants.stream_factor
        kernel_factor = lone_factor * np.where(self.stream_k, stream_factor, 1)
        return (most - idle_gain * (most - waves.mean)) * kernel_factor

    def _starved_time(
        self, waves: Waves, moved: Values, k_bytes: Size, main_loop: Values, constants: Constants
    ) -> Values:
        """How much longer stream-K's spans take for want of operands.

        Their first and last pieces are in step along k. A whole tile between those is not, and so shares little in L2.
        """
        span = np.maximum(waves.mean - waves.most + 2, 1)
        shared = moved * np.minimum(2 / waves.mean, 1)
        own = self.sms * (waves.live_m / self.cluster_n + waves.live_n / self.cluster_m) * k_bytes
        read = shared + constants.stream_reread * (span - 1) * own * _evicted(shared)
        reading = read / (constants.memory_rate * constants.stream_bandwidth)
        return _norm(constants.memory_norm, span * main_loop, reading) - span * main_loop

    def _mma_time(self, waves: Waves, constants: Constants) -> Values:
        """The tensor cores' time for a step: their arithmetic, unless reading shared memory takes longer."""
        per_64_rows = np.maximum(2 * self.block_n, constants.smem_row_time * (64 + self.block_n))
        schedule_factor = np.select(
            [self.ping_pong, self.is_tall, self.consumers == 3],
            [constants.ping_pong_factor, constants.tall_accumulator_factor, constants.three_consumer_factor],
            1,
        )
        multicast_a_factor = constants.multicast_a_factor * np.where(self.partials > 1, constants.wide_a_factor, 1)
        multicast_factor = np.where(self.cluster_n > 1, multicast_a_factor, 1)
        multicast_factor = np.where(self.cluster_m > 1, constants.multicast_b_factor, multicast_factor)
        rows_from_l2 = (waves.live_m / self.cluster_n + waves.live_n / self.cluster_m) * waves.busy
        undragged = self.block_m / 64 * per_64_rows * schedule_factor * multicast_factor
        if self.kind.is_scaled:
            undragged = _norm(constants.step_norm, undragged, per_64_rows + self._promotion_time(constants))
        drag = constants.l2_row_drag + constants.sustained_drag * np.clip((waves.mean - 1) / 3, 0, 1)
        return undragged + drag * rows_from_l2

    def _promotion_time(self, constants: Constants) -> Values:
        """For which a consumer leaves the tensor cores to the others, in each step."""
        per_column = constants.column_promotion_time if self.kind.b_scales == "column" else constants.promotion_time
        latency = constants.promotion_latency * self.partials / self.stage_steps
        return per_column * self.block_n + constants.strip_time * self.strips + latency

    def _load_times(self, waves: Waves, constants: Constants) -> tuple[Values, ...]:
        """The producer's limits on a step: filling it, its zeros, memory's latency, issuing loads, and L2."""
        zeros = constants.zero_row_time * waves.zero_rows + constants.zero_column_time * waves.zero_columns
        multicast_factor = np.where(self.cluster_m * self.cluster_n > 1, constants.multicast_latency_factor, 1)
        shared_factor = np.where(waves.tiles_m > 1, constants.shared_latency_factor, 1)
        wait = constants.latency / self.steps_in_flight * multicast_factor * shared_factor
        of_a, of_b = (1 if x else constants.turned_row_factor for x in (self.kind.a_k_major, self.kind.b_k_major))
        padding = 1 if self.kind.b_k_major else (self.boxes - 1) * LINE_COLUMNS / self.block_n  # a tail takes a line
        rows = of_a * waves.live_m / self.cluster_n + of_b * padding * waves.live_n / self.cluster_m
        from_l2 = constants.l2_row_time * rows * waves.busy * constants.h100_l2_factor**waves.strain
        all_zeros = constants.zero_row_limit * waves.zero_rows * waves.busy * np.minimum(waves.most / waves.tiles_m, 1)
        filling = constants.stage_time / self.stage_steps + zeros
        return filling, all_zeros, wait, constants.box_time * self.boxes, from_l2

    def _epilogue_time(self, waves: Waves, main_loop: Values, constants: Constants) -> Values:
        elements = waves.live_m * self.block_n
        ragged_factor = np.where(self.block_n % 64, constants.ragged_store_factor, 1)
        store = elements * self.out_bytes / constants.store_rate * ragged_factor
        store *= 1 + constants.panel_wait / self.staged_panels
        reduction = constants.reduction_time + elements * 4 / constants.reduction_rate
        crowding = constants.crowding * np.maximum(waves.busy - 0.6, 0) * main_loop
        return np.where(self.cluster_split_k, reduction + crowding, store)

    def _memory_bytes(self, m: Size, n: Size, k_bytes: Size, groups: Size) -> Values:
        """The operands and the results, and the operands again where L2 has lost them."""
        b_factor = np.where(self.kind.b_k_major & (self.stage_steps == 1), _SHORT_READ_FACTOR, 1)
        high = np.minimum(m, RASTER_M)  # these two are the sides of a wave
        wide = np.minimum(self.sms * self.block_m * self.block_n / high, n)
        a_again = m * (n / wide - 1) * _evicted((high + wide) * k_bytes)
        b_again = n * (m / high - 1) * _evicted((high + n) * k_bytes)
        written = m * n * self.out_bytes
        if self.kind.grouping.is_batched:
            joined = np.where(groups * written > _CACHED_WRITES, self.cluster_n, 1)
            run = joined * self.block_n * self.out_bytes
            written = written * (1 + _RUN_BYTES / run + _CLUSTER_WRITES * (self.cluster / joined - 1))
        return groups * ((m + n * b_factor + _REREAD_FACTOR * (a_again + b_again)) * k_bytes + written)
