"""Reading the tables that describe a batch's sequences. They may hold anything, so all that is read is clamped."""

import tilewright.language as T
from tilewright._kernels.common.integers import positive
from tilewright._kernels.common.parameters import is_given


@T.macro
def cut(starts: T.GlobalTensor | None, sequence: T.Expr, most: T.Expr) -> tuple[T.Int, T.Int]:
    """A sequence's first token and its count of tokens: the `most` if there are no `starts`."""
    if starts is None:
        return 0, most
    start = T.clamp(starts[sequence], 0, most)
    return start, T.clamp(starts[sequence + 1], start, most) - start if is_given(starts) else most


@T.macro
def at_most(lengths: T.GlobalTensor | None, sequence: T.Expr, most: T.Int) -> T.Int:
    if lengths is None:
        return most
    return T.clamp(lengths[sequence], 0, most) if is_given(lengths) else most


@T.macro
def prefetch_table(page_table: T.GlobalTensor, block: T.Int) -> None:
    """A warp of each block asks for some of the rows' first lines, which then arrive while the lengths do."""
    line, rows = block * 32 + T.thread_in_role() % 32, positive(T.max(page_table.shape[0], 1))
    T.prefetch(page_table[line % rows, line // rows * 32])
