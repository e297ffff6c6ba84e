"""The shared tiles of int8 attention, and how they are filled.

An operand is [batch, tokens, heads, groups, 32 columns or fewer], so that the groups of a head may lie apart.
"""

from typing import Any, NamedTuple

import tilewright.language as T

ROWS = 128  # the queries of a block, 64 for each of its two warpgroups
KEYS = 128  # of one stage
GROUP = 32  # columns
_WORD = 4  # bytes


def key_in_slot(slot: Any) -> Any:
    """The order in which weights and values list a stage's keys.

    Of 16 columns, a thread holds 2t, 2t + 1, 2t + 8 and 2t + 9 of an accumulator, but 4t to 4t + 3 of an 8-bit
    operand. A sum over keys may take them in any order, and in this one no score has to leave its thread.
    """
    return slot // 16 * 16 + slot % 16 // 4 * 2 + slot % 4 // 2 * 8 + slot % 2


class Head(NamedTuple):
    """One head of one sequence, in a tensor that is bounded at the sequence's end."""

    tensor: Any
    batch: Any
    start: Any
    head: Any
    first_group: Any = 0

    def region(self, first: Any, rows: int, group: int) -> Any:
        token = self.start + first
        return self.tensor[self.batch, token : token + rows, self.head, self.first_group + group, 0:GROUP]


def start_load(source: Head, first: Any, tiles: Any, stage: Any) -> None:
    """Starts to copy the tokens from `first` on. What lies behind the sequence arrives as zeros."""
    _, rows, columns = tiles.shape
    for group in range(columns // GROUP):
        target = tiles[stage, :, group * GROUP : (group + 1) * GROUP]
        T.async_copy(source.region(first, rows, group), target, commit=(group + 1) * GROUP == columns)


class Values:
    """8-bit wgmma reads values only with their keys contiguous. So they pass through registers, where each thread
    transposes squares of four keys by four columns. Their tensor is given in words of four columns.
    """

    @T.macro
    def __init__(self, columns: int) -> None:
        self.tiles = T.alloc_shared((2, columns, KEYS), T.int8)
        self._squares = KEYS // _WORD, columns // GROUP, GROUP // _WORD

    @T.macro
    def fetch(self, source: Head, first: Any) -> list[Any]:
        """The rows of each square."""
        rows = [T.alloc_fragment(self._squares, T.uint32) for _ in range(_WORD)]
        for square, group, word in T.Parallel(*self._squares):
            for row in T.static_range(_WORD):
                token = source.start + first + key_in_slot(_WORD * square + row)
                rows[row][square, group, word] = source.tensor[
                    source.batch, token, source.head, source.first_group + group, word
                ]
        return rows

    @T.macro
    def store(self, rows: list[Any], stage: Any) -> None:
        words = T.overlay(self.tiles[stage], (self.tiles.shape[1], KEYS // _WORD), T.uint32)
        for square, group, word in T.Parallel(*self._squares):
            columns = _transposed(*[row[square, group, word] for row in rows])
            for column in T.static_range(_WORD):
                words[GROUP * group + _WORD * word + column, square] = columns[column]


def _transposed(a: Any, b: Any, c: Any, d: Any) -> tuple[Any, ...]:
    def exchange(upper: Any, lower: Any, bits: int, mask: int) -> tuple[Any, Any]:
        """Swaps the odd pieces of `upper` with the even ones of `lower`."""
        even, odd = T.uint32(mask), T.uint32(mask << bits)
        return upper & even | lower << bits & odd, upper >> bits & even | lower & odd

    (a, b), (c, d) = exchange(a, b, 8, 0x00FF00FF), exchange(c, d, 8, 0x00FF00FF)
    (a, c), (b, d) = exchange(a, c, 16, 0xFFFF), exchange(b, d, 16, 0xFFFF)
    return a, b, c, d
