"""Numbers the blocks of tokens of all sequences, so that scratch and work tiles can be laid out without a scan."""

from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.integers import natural, positive
from tilewright._kernels.common.parameters import is_given


class Blocks(NamedTuple):
    """Each packed sequence has a spare block, which may be empty."""

    starts: T.GlobalTensor | None
    batch: T.Expr
    tokens: T.Expr  # of a sequence, or of all of them if they are packed
    size: int

    @staticmethod
    def total(is_packed: bool, batch: int, tokens: int, size: int) -> int:
        return tokens // size + batch if is_packed else batch * int(T.ceildiv(tokens, size))

    @T.macro
    def first(self, sequence: T.Int) -> T.Expr:
        if self.starts is None:
            return sequence * self._each()
        packed = natural(T.clamp(self.starts[sequence], 0, self.tokens)) // self.size + sequence
        return packed if is_given(self.starts) else sequence * self._each()

    @T.macro
    def owner(self, block: T.Expr) -> T.Expr:
        """The last sequence that starts at this block or before it, or else the first."""
        sequence = T.alloc_var(T.int32)
        if is_given(self.starts):
            beyond = T.alloc_var(T.int32, self.batch)
            while beyond - sequence > 1:
                middle = (sequence + beyond) >> 1
                if self.first(middle) <= block:
                    sequence = middle
                else:
                    beyond = middle
        else:
            sequence = natural(block) // positive(self._each())
        return natural(sequence)

    def _each(self) -> T.Expr:
        return T.ceildiv(natural(self.tokens), self.size)
