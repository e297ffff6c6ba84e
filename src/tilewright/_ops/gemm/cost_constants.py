"""The constants of the model in `cost.py`, which says what a step and a row are."""

from typing import NamedTuple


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
    zero_row_limit: float  # the least time for each row of zeros, where all multiprocessors fill them at once
    box_time: float  # to issue a TMA load
    latency: float  # of memory, which the stages in flight must cover
    multicast_latency_factor: float
    shared_latency_factor: float  # where other blocks read the same b
    l2_row_time: float  # for L2 to deliver a row to each multiprocessor
    turned_row_factor: float  # for one of an operand whose k is not contiguous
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
    stream_factor: float  # such a kernel is a little slower in every step
    handover_time: float
    handover_rate: float
    stream_drag: float  # blocks that are out of step share less in L2
    stream_reread: float  # and read this part of their operands from memory by themselves
    # The whole launch
    launch_time: float
    fill_steps: float  # that are multiplied after the last load has landed
    step_norm: float  # the p-norms in which limits add: 1 if they do not overlap at all
    memory_norm: float
    # More `l2_row_drag` in a long launch, which pays for its own power. Tilings that are timed in turns share one
    # clock, so this is set by hand.
    sustained_drag: float = 0.25
    # Stream-K was fitted on an H200. An H100 has this part of its bandwidth, and must not starve.
    stream_bandwidth: float = 0.7
    # An H100's L2 takes so much longer for a row under strain. An H200 chooses by it too: `warm` sees no card.
    h100_l2_factor: float = 1.3
    # FP8 alone
    promotion_time: float = 0  # for each column of a partial accumulator
    column_promotion_time: float = 0  # the same, where each column has its own scale
    column_stream_factor: float = 1  # in place of `stream_factor` there
    # A step takes so much longer there. That changes no order but stream-K's, so it is read off the times themselves.
    column_step_factor: float = 1.4
    wide_a_factor: float = 1  # on top of `multicast_a_factor`, where a tile takes two partial accumulators
    strip_time: float = 0  # to read and multiply the scale of a strip of columns
    promotion_latency: float = 0  # to wait for a partial accumulator, and to start the next


# Fitted to the times in `tools/gemm_cost`. They are effective values: only the order of a problem's tilings was fitted.
HOPPER = Constants(
    smem_row_time=1.26,
    three_consumer_factor=1,
    tall_accumulator_factor=1.01,
    ping_pong_factor=0.987,
    lone_tile_factor=1.03,
    multicast_a_factor=1.04,
    multicast_b_factor=1.02,
    l2_row_drag=0.197,
    idle_sm_gain=0.208,
    idle_tail_gain=0.0608,
    ragged_blur=0.4,
    stage_time=258,
    zero_row_time=0.0506,
    zero_column_time=1.04,
    zero_row_limit=12.7,
    box_time=65.1,
    latency=2290,
    multicast_latency_factor=0.951,
    shared_latency_factor=0.885,
    l2_row_time=1.86,
    turned_row_factor=0.762,
    memory_rate=2350,
    store_rate=51.7,
    ragged_store_factor=1.16,
    panel_wait=0.14,
    ping_pong_exposure=0.102,
    split_drain_time=353,
    reduction_time=885,
    reduction_rate=6.7,
    crowding=0.315,
    stream_factor=1,
    handover_time=3710,
    handover_rate=22.7,
    stream_drag=0.0335,
    stream_reread=0.448,
    launch_time=8760,
    fill_steps=2.41,
    step_norm=8.66,
    memory_norm=6.14,
)
HOPPER_FP8 = Constants(
    smem_row_time=1.3,
    three_consumer_factor=1.05,
    tall_accumulator_factor=1.3,
    ping_pong_factor=0.988,
    lone_tile_factor=1,
    multicast_a_factor=0.984,
    multicast_b_factor=0.984,
    l2_row_drag=0.0109,
    idle_sm_gain=0.0265,
    idle_tail_gain=0.00164,
    ragged_blur=0.962,
    stage_time=407,
    zero_row_time=0.264,
    zero_column_time=0.5,
    zero_row_limit=12,
    box_time=13,
    latency=1280,
    multicast_latency_factor=1.13,
    shared_latency_factor=1.14,
    l2_row_time=0.127,
    turned_row_factor=0.8,
    memory_rate=2420,
    store_rate=76.9,
    ragged_store_factor=1.36,
    panel_wait=0.0126,
    ping_pong_exposure=0.297,
    split_drain_time=17.6,
    reduction_time=1130,
    reduction_rate=6.51,
    crowding=0.67,
    stream_factor=1.04,
    handover_time=74.8,
    handover_rate=12.2,
    stream_drag=0.00823,
    stream_reread=HOPPER.stream_reread,  # which FP8's times on an H200 leave open
    launch_time=11700,
    fill_steps=1.3,
    step_norm=3.43,
    memory_norm=6.95,
    promotion_time=0.996,
    column_promotion_time=0.00386,
    column_stream_factor=0.98,
    strip_time=12,
    promotion_latency=1.24,
    wide_a_factor=0.97,  # by hand: on an H200, such tiles take 2 to 3% less time if they share a than if they share b
)
