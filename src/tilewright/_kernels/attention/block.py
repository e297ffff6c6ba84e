"""What the warpgroups of a persistent block share, and how much shared memory that takes."""

import math

import tilewright.language as T
from tilewright._kernels.attention.arguments import Arguments
from tilewright._kernels.attention.batch_plan import RUNS, Budget
from tilewright._kernels.attention.config import Config
from tilewright._kernels.attention.epilogue import Output
from tilewright._kernels.attention.kv_tiles import kv_shapes
from tilewright._kernels.attention.producer import Producer
from tilewright._kernels.attention.promotion import Promotion
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention.tile_scheduler import Division
from tilewright._kernels.common.epilogue import PANEL_BYTES
from tilewright._kernels.common.pipeline import PingPong, SchedulingBarrier
from tilewright._kernels.common.tma import tile_width

_SMALL_THINGS = 1024  # barriers, the work queue and a few words


class Block:
    def __init__(self, config: Config, arguments: Arguments, schedule: Budget | Division) -> None:
        self.config, self.arguments = config, arguments
        self.producer = Producer(config, arguments, schedule)
        self.output = Output(config, arguments.results, arguments.scratch)
        self.promotion = Promotion(config, arguments.scratch.promoted) if config.promotion else None
        self.ping_pong = PingPong(config.consumers)
        self.scheduling_barrier = SchedulingBarrier()


def shared_bytes(config: Config) -> int:
    """At most."""
    item = T.dtype(config.dtype).bytes
    total = _SMALL_THINGS + config.q_stages * config.block_m * tile_width(config.block_k, config.dtype) * item
    total += config.out_stages * config.block_m * PANEL_BYTES
    for name, shape in kv_shapes(config).items():
        total += math.prod(shape) * (T.dtype(config.kv_dtype).bytes if name.endswith("loaded") else item)
    if config.promotion == "shared":
        total += 4 * math.prod(config.strips_shape)
    if config.pack_gqa:
        total += 3 * RUNS * 4 + WARPGROUP_M * 8
    if config.gathers_kv:
        total += 2 * config.block_n * 8
    return int(total)
