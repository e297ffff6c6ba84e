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
    padded_factor: float  # for a tile whose b is loaded wider than it is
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
    small_boxes_time: float  # more for a stage whose a comes in small boxes
    box_time: float  # to issue a TMA load
    latency: float  # of memory, which the stages in flight must cover
    multicast_latency_factor: float
    shared_latency_factor: float  # where other blocks read the same b
    l2_row_time: float  # for L2 to deliver a row to each multiprocessor
    turned_row_factor: float  # for one of an operand whose k is not contiguous
    narrow_box_factor: float  # and again, if its boxes are half a line wide and 8 tiles or more read them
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
    stream_reread: float  # and read this part of their operands again
    # The whole launch
    launch_time: float
    fill_steps: float  # that are multiplied after the last load has landed
    step_norm: float  # the p-norms in which limits add: 1 if they do not overlap at all
    memory_norm: float
    # More `l2_row_drag` in a long launch, which pays for its own power. Tilings that are timed in turns share one
    # clock, so this is set by hand.
    sustained_drag: float = 0.25
    # FP8 alone
    promotion_time: float = 0  # for each column of a partial accumulator
    column_promotion_time: float = 0  # the same, where each column has its own scale
    strip_time: float = 0  # to read and multiply the scale of a strip of columns
    promotion_latency: float = 0  # to wait for a partial accumulator, and to start the next


# Fitted to the times in `tools/gemm_cost`. They are effective values: only the order of a problem's tilings was fitted.
HOPPER = Constants(
    smem_row_time=1.25,
    three_consumer_factor=1,
    tall_accumulator_factor=1.01,
    ping_pong_factor=0.983,
    lone_tile_factor=1.03,
    padded_factor=1.07,
    multicast_a_factor=1.04,
    multicast_b_factor=1.02,
    l2_row_drag=0.215,
    idle_sm_gain=0.186,
    idle_tail_gain=0.0285,
    ragged_blur=0.567,
    stage_time=287,
    zero_row_time=0.0487,
    zero_column_time=1.24,
    zero_row_limit=11.9,
    small_boxes_time=93.4,
    box_time=83.9,
    latency=2350,
    multicast_latency_factor=0.92,
    shared_latency_factor=0.872,
    l2_row_time=1.87,
    turned_row_factor=0.749,
    narrow_box_factor=2.86,
    memory_rate=2180,
    store_rate=57.3,
    ragged_store_factor=1.15,
    panel_wait=0.147,
    ping_pong_exposure=0.0503,
    split_drain_time=409,
    reduction_time=1020,
    reduction_rate=6.16,
    crowding=0.321,
    stream_factor=1.01,
    handover_time=4060,
    handover_rate=30.9,
    stream_drag=0.082,
    stream_reread=0.299,
    launch_time=8800,
    fill_steps=2.77,
    step_norm=7.63,
    memory_norm=5.51,
)
HOPPER_FP8 = Constants(
    smem_row_time=1.3,
    three_consumer_factor=1.05,
    tall_accumulator_factor=1.3,
    ping_pong_factor=0.988,
    lone_tile_factor=1,
    padded_factor=1.03,
    multicast_a_factor=0.984,
    multicast_b_factor=0.984,
    l2_row_drag=0.0115,
    idle_sm_gain=0.0345,
    idle_tail_gain=0.00184,
    ragged_blur=0.932,
    stage_time=386,
    zero_row_time=0.346,
    zero_column_time=0.443,
    zero_row_limit=11.3,
    small_boxes_time=0.972,
    box_time=15.3,
    latency=1270,
    multicast_latency_factor=1.12,
    shared_latency_factor=1.16,
    l2_row_time=0.13,
    turned_row_factor=0.8,
    narrow_box_factor=2.3,
    memory_rate=2340,
    store_rate=76.2,
    ragged_store_factor=1.36,
    panel_wait=0.0141,
    ping_pong_exposure=0.297,
    split_drain_time=20.3,
    reduction_time=1220,
    reduction_rate=7.13,
    crowding=0.677,
    stream_factor=1.03,
    handover_time=88.3,
    handover_rate=10.8,
    stream_drag=0.004,
    stream_reread=0.0905,
    launch_time=10800,
    fill_steps=1.16,
    step_norm=3.26,
    memory_norm=4.52,
    promotion_time=1.01,
    column_promotion_time=0.0048,
    strip_time=11,
    promotion_latency=1.54,
)
