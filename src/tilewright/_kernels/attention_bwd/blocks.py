"""Numbers the blocks of tokens of all sequences, so that scratch and work tiles can be laid out without a scan."""

from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.seqlen import Tables
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import Parameter, is_given, table
from tilewright._kernels.common.scan import warp_reduce

_SORTED_TOGETHER = 1024  # sequences. Each is compared with all of them.


class Blocks(NamedTuple):
    """Each packed sequence has a spare block, which may be empty."""

    starts: T.GlobalTensor | None
    batch: T.Expr
    tokens: T.Expr  # of a sequence, or of all of them if they are packed
    size: int

    @T.macro
    def first(self, sequence: T.Int) -> T.Expr:
        if self.starts is None:
            return sequence * self._each()
        packed = natural(T.clamp(self.starts[sequence], 0, self.tokens)) // self.size + sequence
        return packed if is_given(self.starts) else sequence * self._each()

    def owned_by(self, sequence: T.Int) -> T.Expr:
        return self.first(sequence + 1) - self.first(sequence)

    @T.macro
    def owner(self, block: T.Expr) -> T.Expr:
        """The last sequence that starts at this block or before it, or else the first."""
        sequence = T.alloc_var(T.int32)
        if is_given(self.starts):
            sequence = _last_up_to(block, self.first, self.batch)
        else:
            sequence = natural(block) // positive(self._each())
        return natural(sequence)

    def _each(self) -> T.Expr:
        return T.ceildiv(natural(self.tokens), self.size)


@T.macro
def _last_up_to(block: T.Expr, first_block: Callable[[T.Expr], T.Expr], count: T.Int) -> T.Expr:
    found, beyond = T.alloc_var(T.int32), T.alloc_var(T.int32, count)
    while beyond - found > 1:
        middle = (found + beyond) >> 1
        if first_block(middle) <= block:
            found = middle
        else:
            beyond = middle
    return natural(found)


def order_parameter(tables: Tables) -> Parameter:
    """[sequences, 2], longest first, so that the work ends with short tiles: each one, and the blocks before it."""
    return table("order", 2, T.int32, tables != "none")


@T.macro
def place_in_order(order: T.GlobalTensor, blocks: Blocks, sequence: T.Expr) -> None:
    """Run by a warp."""
    start, own = sequence // _SORTED_TOGETHER * _SORTED_TOGETHER, blocks.owned_by(sequence)
    ahead, blocks_ahead = T.alloc_var(T.int32), T.alloc_var(T.int32)
    for other in T.serial(start + T.thread_in_role() % 32, T.min(start + _SORTED_TOGETHER, blocks.batch), 32):
        count = blocks.owned_by(other)
        if count > own or (count == own and other < sequence):
            ahead, blocks_ahead = ahead + 1, blocks_ahead + T.max(count, 0)
    rank, first = (warp_reduce(x) for x in (ahead, blocks_ahead))
    if T.shuffle_elect(32):
        order[start + rank, 0], order[start + rank, 1] = sequence, blocks.first(start) + first


def find_in_order(order: T.GlobalTensor, block: T.Expr) -> tuple[T.Expr, T.Expr]:
    """The sequence that has this block in that order, and the blocks before it."""
    rank = _last_up_to(block, lambda rank: order[rank, 1], order.shape[0])
    return order[rank, 0], order[rank, 1]
