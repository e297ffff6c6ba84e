"""GEMM on FP8 operands with block scales, for Hopper.

The tensor cores sum each run of 128 k into a partial accumulator. *Promotion* then multiplies that by its scales and
adds it to the sums in true float32, which the 8-bit tensor cores do not keep. Runs are promoted in the order of k
whatever the tiling, so a row's bits never depend on m.
"""

from itertools import product

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState, SchedulingBarrier
from tilewright._kernels.gemm import roles, sm90
from tilewright._kernels.gemm.arguments import Arguments
from tilewright._kernels.gemm.config import SCALE_BLOCK, Config
from tilewright._kernels.gemm.epilogue import chained, make_epilogue
from tilewright._kernels.gemm.scales import LOADERS, Partial, ScaleArguments, Scales
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile


def fp8_gemm(config: Config) -> T.Program:
    @T.prim_func
    def program(arguments: Arguments.parameters(config), scales: ScaleArguments.parameters()) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = arguments.scheduler(config)
            loop = (ReadAheadLoop if config.reads_scales_ahead else MainLoop)(config, arguments, scales)
            fused = chained(scales.in_epilogue(config), arguments.adding(config))
            epilogue = make_epilogue(config, arguments.out, fused)
            roles.run(config, scheduler, loop, epilogue)

    program.name = f"fp8_gemm_{config.b_scales}"
    return program


class MainLoop(sm90.MainLoop):
    """The operands come as 16-bit ones do. While one consumer promotes, the tensor cores serve the other."""

    @T.macro
    def __init__(self, config: Config, arguments: Arguments, scales: ScaleArguments) -> None:
        sm90.MainLoop.__init__(self, config, arguments)
        self.scales = Scales(config, scales)
        self.scheduling_barrier = SchedulingBarrier() if config.holds_all_scales else None

    def _arrivals(self) -> tuple[int, int]:
        return 4 * self.tiling.consumers, 1 + LOADERS

    def release(self, stage: T.Int) -> None:
        """Each warp reads its own scales, so none can answer for another."""
        self.pipeline.release_by_warp(stage)

    def iterations(self, k_begin: T.Int, k_end: T.Int) -> T.Int:
        """An empty range takes none: its zeros could meet a scale that is NaN."""
        return T.ceildiv(T.max(k_end - k_begin, 0), self.tiling.block_k)

    @T.macro
    def _blocks_of_strips(self, tile: WorkTile) -> T.RegisterTile | None:
        if self.config.b_scales != "block":
            return None
        blocks = T.alloc_fragment(self.config.b_scales_per_tile, "int32")
        for strip in T.Parallel(blocks.shape[0]):
            blocks[strip] = self._block_of_strip(tile, strip)
        return blocks

    def _block_of_strip(self, tile: WorkTile, strip: T.Int) -> T.Int:
        return (T.assume_within(tile.column, 0) + strip * self.config.columns_per_scale) // SCALE_BLOCK

    @T.macro
    def load_beside(self, scheduler: Scheduler) -> None:
        if 32 <= T.thread_in_role() < 32 + LOADERS:
            state = PipelineState(self.pipeline)
            for tile in scheduler.tiles():
                (k_begin, k_end), blocks = self._own_k(tile), self._blocks_of_strips(tile)
                for iteration in T.serial(self.iterations(k_begin, k_end), unroll=False):
                    self.scales.load(tile, blocks, k_begin + iteration * self.tiling.block_k, state.producer_acquire())
            state.drain()

    @T.macro
    def _accumulate(
        self,
        state: PipelineState,
        iterations: T.Int,
        consumer: T.Int,
        first_row: T.Int,
        acc: T.RegisterTile,
        clears: T.Bool = True,
    ) -> None:
        """A stage's last promotion waits for the next turn of the loop. There it hides the arithmetic that starts
        the next `wgmma`s, which would else stand between them and leave the tensor cores idle."""
        config = self.config
        partials = [Partial(config) for _ in T.static_range(config.scale_blocks)]
        last_corner = self._corners(acc)[-1]
        if clears:
            T.clear(acc)
        if iterations > 0:
            self._sum_stage(state.consumer_wait(), first_row, partials, acc)
            for _ in T.serial(iterations - 1, 0, -1, unroll=False):  # ptxas would load a bound between two `wgmma`s
                stage = state.consumer_wait()
                partials[-1].promote(acc, *last_corner)
                self._sum_stage(stage, first_row, partials, acc)
            partials[-1].promote(acc, *last_corner)

    @T.macro
    def _sum_stage(self, stage: T.Int, first_row: T.Int, partials: list[Partial], acc: T.RegisterTile) -> None:
        """All but the last promotion. The runs of k start together, so a narrow tile waits for their latency once."""
        corners = self._corners(acc)
        for top, left in corners:
            steps = [self._multiply, self.scales.read]
            for step in reversed(steps) if len(corners) > 1 or self.config.holds_all_scales else steps:
                for block, partial in enumerate(partials):
                    step(stage, block, first_row + top, left, partial)
            self._keep_order()
            for partial in partials:
                partial.multiply_scales()
            self._keep_order()
            for block, partial in enumerate(partials):
                T.wait_wgmma(len(partials) - 1 - block)
                if partial is partials[-1] and (top, left) == corners[-1]:
                    self.release(stage)
                else:
                    partial.promote(acc, top, left)

    def _corners(self, acc: T.RegisterTile) -> list[tuple[int, int]]:
        """Of the parts of a consumer's sums, which take turns on the tensor cores."""
        return list(product(range(0, acc.shape[0], 64), range(0, acc.shape[1], self.config.partial_n)))

    def _keep_order(self) -> None:
        """Many products of scales must run under the `wgmma`s, and neither between nor behind them."""
        if self.scheduling_barrier is not None:
            self.scheduling_barrier.cross()

    def _multiply(self, stage: T.Int, block: int, top: T.Int, left: int, partial: Partial) -> None:
        run = slice(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        a = self.a.tiles[stage, top : top + min(64, self.tiling.loaded_m), run]
        b = self.b.tiles[stage, left : left + partial.sums.shape[1], run]
        T.wgmma_gemm(a, b, partial.sums, transpose_B=True, clear_accum=True)


class ReadAheadLoop(MainLoop):
    """A stage's scales are read under the `wgmma`s of the stage before it. A stage is one run of k."""

    @T.macro
    def _accumulate(
        self,
        state: PipelineState,
        iterations: T.Int,
        consumer: T.Int,
        first_row: T.Int,
        acc: T.RegisterTile,
        clears: T.Bool = True,
    ) -> None:
        corners, next_stage = self._corners(acc), T.alloc_local(1, "int32")
        last = Partial(self.config)
        turns = [*[Partial(self.config, last.sums) for _ in corners[1:]], last]

        @T.macro
        def read_ahead() -> None:
            stage = state.consumer_wait()
            next_stage[0] = stage
            for (top, left), turn in zip(corners, turns, strict=True):
                self.scales.read(stage, 0, first_row + top, left, turn)

        @T.macro
        def sum_stage(has_next: T.Bool) -> None:
            stage = T.assume_within(next_stage[0], 0, self.pipeline.stages - 1)
            for turn in turns:
                turn.multiply_scales()
            for (top, left), turn in zip(corners, turns, strict=True):
                self._multiply(stage, 0, first_row + top, left, turn)
                if turn is last and has_next:
                    read_ahead()
                T.wait_wgmma(0)
                if turn is last:
                    self.release(stage)
                else:
                    turn.promote(acc, top, left)

        if clears:
            T.clear(acc)
        if iterations > 0:
            read_ahead()
            sum_stage(iterations > 1)
            for remaining in T.serial(iterations - 1, 0, -1, unroll=False):
                last.promote(acc, *corners[-1])
                sum_stage(remaining > 1)
            last.promote(acc, *corners[-1])
