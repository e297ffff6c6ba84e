"""The warp-specialised frame of every GEMM: a producer fills a pipeline, and consumer warpgroups multiply and store."""

from typing import Any, Protocol

import tilewright.language as T
from tilewright._kernels.common.pipeline import PingPong, Pipeline, PipelineState, Registers
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile
from tilewright._kernels.gemm.stream_k import Handover


class MainLoop(Protocol):
    """The operands' pipeline, with its producer's and its consumers' side."""

    pipeline: Pipeline
    ping_pong: PingPong
    handover: Handover  # only under stream-K

    def iterations(self, k_begin: T.Int, k_end: T.Int) -> T.Int:
        """The stages that this range of k takes."""

    def load(self, state: PipelineState, tile: WorkTile) -> None:
        """Fills a tile's stages. One thread runs it, or all of the producer's if the configuration has many loaders."""

    def load_beside(self, scheduler: Scheduler) -> None:
        """Run by the whole producer warpgroup, for what its other warps add to the stages."""

    def release(self, stage: T.Int) -> None:
        """A consumer has done with a stage."""

    def mma(self, state: PipelineState, tile: WorkTile, consumer: T.Int, first_row: T.Int) -> Any:
        """The sums of one consumer's rows of the tile, as its epilogue takes them."""


class Epilogue(Protocol):
    def store(self, consumer: T.Int, tile: WorkTile, first_row: T.Int, acc: Any) -> None:
        """A consumer has the sums of its rows of a tile."""

    def consumer_tail(self) -> None:
        """A consumer has stored its last tile."""

    def block_tail(self, scheduler: Scheduler) -> None:
        """Run by the whole block, last."""


def threads(config: Config) -> int:
    return 128 * (1 + config.tiling.consumers)


def _registers(config: Config) -> Registers | None:
    """None where the registers stay evenly shared."""
    consumers = config.tiling.consumers
    if consumers == 1 or config.tiling.cluster_split_k:
        return None
    if consumers == 3:
        return Registers.split(consumers, 152 if config.is_scaled else 160)  # the scales' loader needs some
    if config.has_many_loaders:
        return Registers.split(consumers, 224 if config.swap_ab else 216)
    return Registers.split(consumers, 240 if config.accumulator_registers > 192 and not config.is_scaled else 232)


@T.macro
def run(config: Config, scheduler: Scheduler, loop: MainLoop, epilogue: Epilogue) -> None:
    tiling, registers = config.tiling, _registers(config)
    T.wait_for_prior_grid()
    T.allow_next_grid()

    with T.ws(0, auto_sync=False):
        if registers:
            T.dec_max_nreg(registers.producer)
        if config.has_many_loaders or (T.thread_in_role() < 32 and T.elect_lane()):
            state = PipelineState(loop.pipeline)
            for tile in scheduler.tiles():
                loop.load(state, tile)
            if config.has_many_loaders:
                state.drain()
            else:
                state.producer_tail()
        loop.load_beside(scheduler)

    with T.replicated(*range(1, tiling.consumers + 1), auto_sync=False) as consumer:
        if registers:
            T.inc_max_nreg(registers.consumer)
        state = PipelineState(loop.pipeline)
        first_row = 0 if tiling.ping_pong else consumer * tiling.warpgroup_m
        may_lack_rows = not (config.grouping.is_dense or tiling.ping_pong or config.swap_ab)
        is_own_tile = T.alloc_var("bool", consumer == 0)
        loop.ping_pong.open(consumer)
        for tile in scheduler.tiles():
            if tiling.ping_pong and not is_own_tile:
                state.skip(loop.iterations(tile.k_begin, tile.k_end))
            elif may_lack_rows and tile.row + first_row >= tile.row_end:
                _sit_out(loop, state, tile)
            else:
                acc = loop.mma(state, tile, consumer, first_row)
                if tile.suspends:
                    loop.handover.give(tile.row_end - tile.row, first_row, acc)
                else:
                    epilogue.store(consumer, tile, first_row, acc)
            is_own_tile = not is_own_tile
        epilogue.consumer_tail()

    epilogue.block_tail(scheduler)


@T.macro
def _sit_out(loop: MainLoop, state: PipelineState, tile: WorkTile) -> None:
    """A consumer whose rows all lie past the group's end leaves the tensor cores to the others."""
    for _ in T.serial(loop.iterations(tile.k_begin, tile.k_end), unroll=False):
        stage = state.consumer_wait()
        T.sync_threads()  # no warp may fall a whole round of the pipeline behind
        loop.release(stage)
