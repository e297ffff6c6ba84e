"""An operand whose rows lie anywhere in a matrix. TMA cannot follow a list, so the producer uses `cp.async`."""

from collections.abc import Iterator
from contextlib import contextmanager

import tilewright.language as T
from tilewright._kernels.common.epilogue import PANEL_BYTES
from tilewright._kernels.common.parameters import Parameter
from tilewright._kernels.common.pipeline import PipelineState, Slot

LOADERS = 128
LARGEST = 16 * (2**31 - 1)
ROWS_AT_ONCE = 16  # eight threads copy a panel of a row, so each thread needs one of these rows' numbers


def row_list() -> Parameter:
    return T.Tensor(T.dynamic("listed"), "int32", aligned=False)


class GatheredRows:
    """The numbers of a tile's rows, in the registers of the threads that copy them.

    A row's start is counted in chunks of 16 bytes and in 32 bits, so the stack's one matrix may span `LARGEST` bytes.
    """

    def __init__(self, matrices: T.GlobalTensor, count: int) -> None:
        self.matrices = matrices
        self.parts = [T.alloc_fragment(ROWS_AT_ONCE, "int32") for _ in range(count // ROWS_AT_ONCE)]

    @T.macro
    def read(self, listed: T.GlobalTensor, begin: T.Int, end: T.Int) -> None:
        """Nothing here waits for the loads. Rows from `end` on will arrive as zeros."""
        for number, rows in enumerate(self.parts):
            for i in T.Parallel(ROWS_AT_ONCE):
                place = begin + number * ROWS_AT_ONCE + i
                rows[i] = listed[place] if place < end else -1

    @T.macro
    def copy(self, left: T.Int, tiles: T.SharedTile, stage: T.Int, count: T.Int) -> None:
        """The first `count` rows, rounded up to a part, from the column `left` on. Our own list names no other rows."""
        matrices, dtype = self.matrices, self.matrices.dtype
        chunk, panel = 16 // dtype.bytes, PANEL_BYTES // dtype.bytes
        chunks = T.make_tensor(matrices.address, (LARGEST // 16, matrices.shape[2]), dtype, (chunk, 1))
        pitch = T.max(T.int32(matrices.strides[1] // chunk), 1)  # a single row may have none
        for number, rows in enumerate(self.parts):
            top = number * ROWS_AT_ONCE
            if top < count:
                starts = T.alloc_fragment(ROWS_AT_ONCE, "int32")
                for i in T.Parallel(ROWS_AT_ONCE):
                    starts[i] = rows[i] * pitch
                for first in T.static_range(0, tiles.shape[2], panel):
                    gathered = T.gather(chunks[:, left + first : left + first + panel], starts)
                    T.async_copy(gathered, tiles[stage, top : top + ROWS_AT_ONCE, first : first + panel], commit=False)


@contextmanager
def filling(state: PipelineState) -> Iterator[Slot]:
    """Every loader waits for an empty stage, and arrives when its copies have landed."""
    slot = state.producer_acquire()
    yield slot
    T.mbarrier_arrive_after_copies(slot.full)
