"""Which of a stage's rows a thread of a PV warpgroup looks up and converts.

They are the 16 rows that its own warp copies, so shuffles can stand in for shared memory and barriers. A copy gives 8
lanes to a row, and a warp the rows 4 * warp + 16 * i + j, for i and j below 4. Two lanes own each of those.
"""

import tilewright.language as T
from tilewright._kernels.mla.config import BLOCK_N


def own_row() -> T.Expr:
    thread = T.thread_in_role()
    return thread // 32 * 4 + thread // 8 % 4 * 16 + thread % 4


def own_block(side: T.Int) -> T.Expr:
    """Which 128 columns of its row this thread converts."""
    return 2 * side + T.thread_in_role() // 4 % 2


@T.macro
def listed(value: T.Int) -> T.RegisterTile:
    """The value of each row's owner, as a list for `T.gather`."""
    values = T.alloc_fragment(BLOCK_N, T.int32)
    found = [T.shfl_sync(value, T.thread_in_role() // 8 % 4 + 8 * i) for i in T.static_range(4)]
    for row in T.Parallel(BLOCK_N):
        values[row] = found[0] if row < 16 else found[1] if row < 32 else found[2] if row < 48 else found[3]
    return values


def row_bits(test: T.Bool) -> T.Expr:
    """16 bits for the warp's rows, from their owners."""
    lane = T.thread_in_role() % 32
    return T.uint16(T.ballot(T.shfl_sync(T.int32(test), lane // 4 % 4 * 8 + lane % 4) != 0))


def row_bit(row: T.Int) -> T.Int:
    """A row's place among the bits of all four warps."""
    return row // 4 % 4 * 16 + row // 16 * 4 + row % 4
