"""The pipeline of the schedules with 64 rows a block. A stage has two halves, one for each PV warpgroup to fill."""

import tilewright.language as T
from tilewright._kernels.common.pipeline import Pipeline, PipelineState, Slot
from tilewright._kernels.mla.config import BLOCK_N, HEAD_DIM_V

STAGES = 3
HALF = HEAD_DIM_V // 2
Q_IN_REGS = 496  # the columns of q that fit in the QK warpgroup's registers; the rest stays in shared memory
ROTARY = slice(HEAD_DIM_V, HEAD_DIM_V + BLOCK_N)  # holds the keys' last columns, if they have 576, and then P


def stage_of(half: T.Int) -> T.Expr:
    return T.assume_within(half, 0, 2 * STAGES - 1) // 2


@T.macro
def take_half(state: PipelineState) -> Slot:
    """A PV warpgroup waits for its half of the next stage."""
    half = state.producer_acquire()
    state.advance()  # past the other PV warpgroup's
    return half


class Halves(Pipeline):
    """The QK warpgroup's warps read a half, and a PV warpgroup fills it."""

    def __init__(self) -> None:
        super().__init__(2 * STAGES, consumers=4, producers=128 + 1)

    @T.macro
    def publish(self, stage: T.Int) -> None:
        """A warp of the QK warpgroup hands both halves of a stage to PV."""
        lane = T.thread_in_role() % 32
        T.sync_warp()
        if lane < 2:
            T.mbarrier_arrive(self.empty[2 * stage + lane])
