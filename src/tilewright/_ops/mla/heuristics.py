"""Chooses the schedule of a sparse attention call, by a model of its time."""

from tilewright._kernels.mla import STEP, Schedule

# Microseconds on an H100, by the heads of a block: one step of a block that runs alone, and the end of a tile.
STEP_TIME = {8: 1.05, 16: 1.17, 32: 1.37, 64: 1.5}
TILE_TIME = {8: 1.0, 16: 1.2, 32: 1.8, 64: 2.2}
MERGE_TIME = {8: 1.0, 16: 1.2, 32: 1.6, 64: 2.4}
START_TIME = 3.0  # until a new block's first rows arrive
GATHER_TIME = 0.0098  # of one step, when the whole GPU gathers

SCHEDULES = [Schedule(heads, splits) for splits in (1, 2, 4, 8) for heads in STEP_TIME] + [Schedule(64, 3)]


def resident_clusters(splits: int, sms: int) -> int:
    """A cluster lies within one group of multiprocessors, and an H100's groups leave a few of them over."""
    return (sms if splits <= 2 else sms - sms // 11) // splits


def estimated_time(schedule: Schedule, queries: int, heads: int, topk: int, sms: int) -> float:
    tiles, steps = queries * -(-heads // schedule.heads), max(-(-topk // (STEP * schedule.splits)), 1)
    waves = -(-tiles // resident_clusters(schedule.splits, sms))
    stepping = steps * max(waves * STEP_TIME[schedule.heads], tiles * schedule.splits * GATHER_TIME)
    splitting = waves * MERGE_TIME[schedule.heads] + (waves - 1) * START_TIME if schedule.splits > 1 else 0
    return stepping + waves * TILE_TIME[schedule.heads] + splitting


def choose_schedule(queries: int, heads: int, topk: int, sms: int) -> Schedule:
    fitting = [schedule for schedule in SCHEDULES if resident_clusters(schedule.splits, sms)]
    return min(fitting, key=lambda schedule: estimated_time(schedule, queries, heads, topk, sms))
