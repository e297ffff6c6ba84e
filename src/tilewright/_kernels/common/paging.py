"""What kernels that read a page table share."""

import tilewright.language as T
from tilewright._kernels.common.integers import positive


@T.macro
def prefetch_table(page_table: T.GlobalTensor, block: T.Int) -> None:
    """A warp of each block asks for some of the rows' first lines, which then arrive while the lengths do."""
    line, rows = block * 32 + T.thread_in_role() % 32, positive(T.max(page_table.shape[0], 1))
    T.prefetch(page_table[line % rows, line // rows * 32])
