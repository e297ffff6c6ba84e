"""The shared memory through which keys, queries, weights and outputs all pass.

With rows of 576, these tiles and the end of q leave 1,024 bytes for all else.
"""

import tilewright.language as T
from tilewright._kernels.common.pipeline import PipelineState
from tilewright._kernels.mla.config import BLOCK_N
from tilewright._kernels.mla.halves import ROTARY, STAGES, Halves, stage_of
from tilewright._kernels.mla_decode.config import BLOCK_M, PANEL, Config


class Stages:
    @T.macro
    def __init__(self, config: Config) -> None:
        self.tiles = T.alloc_shared((STAGES, BLOCK_N, ROTARY.stop), config.dtype)
        self.alphas = T.alloc_shared((2, BLOCK_M), T.float32, swizzle=0)
        if config.is_sparse:
            self.dead = T.alloc_shared((STAGES, BLOCK_N // 16), T.uint16, swizzle=0)  # a bit for each key
        self.halves = Halves()
        self.p_read = T.alloc_named_barrier(256, STAGES)

    def alpha(self, state: PipelineState) -> T.Region:
        """What multiplies the output before a step is added. `state` is an even number of stages past that step.

        Two take turns. One may be written once the stage after its own is full, since PV is then done with the last.
        """
        return self.alphas[(stage_of(state.stage) + state.phase) & 1]

    def last_factors(self, stage: T.Int) -> T.SharedTile:
        """What turns the sums into the output. In a turnover stage, it takes the place of P."""
        return T.overlay(self.tiles[stage, :, ROTARY.stop - PANEL :], BLOCK_M, T.float32, swizzle=0)
