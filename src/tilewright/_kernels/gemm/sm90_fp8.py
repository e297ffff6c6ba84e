"""GEMM on FP8 operands with block scales, for Hopper.

The tensor cores sum each run of 128 k into a partial accumulator. *Promotion* then multiplies that by its scales and
adds it to the sums in true float32, which the 8-bit tensor cores do not keep. Runs are promoted in the order of k
whatever the tiling, so a row's bits never depend on m.
"""

from itertools import product

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.gemm import roles, sm90
from tilewright._kernels.gemm.arguments import Arguments
from tilewright._kernels.gemm.config import SCALE_BLOCK, STRIP_N, Config
from tilewright._kernels.gemm.epilogue import chained, make_epilogue
from tilewright._kernels.gemm.scales import LOADERS, Partial, ScaleArguments, Scales
from tilewright._kernels.gemm.scheduler import Scheduler, WorkTile


def fp8_gemm(config: Config) -> T.Program:
    @T.prim_func
    def program(arguments: Arguments.of(config), scales: ScaleArguments.annotations()) -> None:
        with T.ClusterKernel(arguments.blocks, cluster_dims=config.cluster, threads=roles.threads(config)):
            scheduler = arguments.scheduler(config)
            loop = (StripLoop if config.sums_in_strips else MainLoop)(config, arguments, scales)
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
            for _ in T.serial(self.pipeline.stages, unroll=False):  # no thread may exit before its copies land
                state.producer_acquire()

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
        last_corner = acc.shape[0] - 64, acc.shape[1] - config.partial_n
        if clears:
            T.clear(acc)
        if iterations > 0:
            self._sum_stage(state.consumer_wait(), first_row, partials, acc)
            for _ in T.serial(iterations - 1, unroll=False):
                stage = state.consumer_wait()
                partials[-1].promote(acc, *last_corner)
                self._sum_stage(stage, first_row, partials, acc)
            partials[-1].promote(acc, *last_corner)

    @T.macro
    def _sum_stage(self, stage: T.Int, first_row: T.Int, partials: list[Partial], acc: T.RegisterTile) -> None:
        """All but the last promotion. The runs of k start together, so a narrow tile waits for their latency once."""
        tops, lefts = T.static_range(0, acc.shape[0], 64), T.static_range(0, acc.shape[1], self.config.partial_n)
        corners = list(product(tops, lefts))
        for top, left in corners:
            # On an H200, a tile of two turns is up to 7% faster with its scales read first, and others 2% slower.
            steps = [self._multiply, self.scales.read]
            for step in reversed(steps) if len(lefts) > 1 else steps:
                for block, partial in enumerate(partials):
                    step(stage, block, first_row + top, left, partial)
            for block, partial in enumerate(partials):
                T.wait_wgmma(len(partials) - 1 - block)
                if partial is partials[-1] and (top, left) == corners[-1]:
                    self.release(stage)
                else:
                    partial.promote(acc, top, left)

    def _multiply(self, stage: T.Int, block: int, top: T.Int, left: int, partial: Partial) -> None:
        run = slice(block * SCALE_BLOCK, (block + 1) * SCALE_BLOCK)
        a = self.a.tiles[stage, top : top + min(64, self.tiling.loaded_m), run]
        b = self.b.tiles[stage, left : left + partial.sums.shape[1], run]
        T.wgmma_gemm(a, b, partial.sums, transpose_B=True, clear_accum=True)


class StripLoop(MainLoop):
    """A consumer promotes one strip of its tile while the tensor cores sum the other.

    It holds a in registers, since a `wgmma` this narrow would else wait for shared memory.
    """

    def before_refill(self) -> None:
        T.fence_proxy_async()  # the consumers have read a with ordinary loads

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
        a, left, right = (
            T.alloc_fragment((64, SCALE_BLOCK), self.config.dtype),
            Partial(self.config),
            Partial(self.config),
        )

        @T.macro
        def sum_stage(is_first: bool) -> None:
            stage = state.consumer_wait()
            T.copy(self.a.tiles[stage, first_row : first_row + 64, :], a)
            T.wgmma_gemm(a, self.b.tiles[stage, :STRIP_N, :], left.sums, transpose_B=True, clear_accum=True)
            if not is_first:
                T.wait_wgmma(1)
                right.promote(acc, 0, STRIP_N)
            self.scales.read(stage, 0, first_row, 0, left)
            T.wgmma_gemm(a, self.b.tiles[stage, STRIP_N:, :], right.sums, transpose_B=True, clear_accum=True)
            T.wait_wgmma(1)
            left.promote(acc, 0, 0)
            self.scales.read(stage, 0, first_row, STRIP_N, right)
            T.wait_wgmma(0)
            self.release(stage)

        if clears:
            T.clear(acc)
        if iterations > 0:
            sum_stage(is_first=True)
            for _ in T.serial(iterations - 1, unroll=False):
                sum_stage(is_first=False)
            right.promote(acc, 0, STRIP_N)
