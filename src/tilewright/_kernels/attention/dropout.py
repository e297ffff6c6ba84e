"""Dropout's random numbers: a function of the seed and of a weight's place, so that both passes draw the same.

One Philox-2x32 draw serves the four weights at (query or query + 8, key or key + 8), with 16 bits for each. One thread
holds all four in a wgmma accumulator, also when that is transposed. The arithmetic here works on a kernel's uint32, and
on PyTorch's int64 if `Words` says how.
"""

from collections.abc import Callable
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import UINT, table

LEVELS = 1 << 16
MULTIPLIER, WEYL = 0xD256D193, 0x9E3779B9
ROUNDS = 7


class Words(NamedTuple):
    """Arithmetic on 32 bits."""

    wrap: Callable[[T.Int], T.Expr]
    multiply: Callable[[T.Expr], tuple[T.Expr, T.Expr]]  # by `MULTIPLIER`: the high word and the low


def _multiply(word: T.Expr) -> tuple[T.Expr, T.Expr]:
    product = T.uint64(word) * T.uint64(MULTIPLIER)
    return T.uint32(product >> T.uint64(32)), T.uint32(product)


_IN_KERNELS = Words(T.uint32, _multiply)


def _philox(words: Words, left: T.Expr, right: T.Expr, key: T.Expr) -> tuple[T.Expr, T.Expr]:
    for _ in range(ROUNDS):
        high, low = words.multiply(left)
        left, right, key = high ^ key ^ right, low, words.wrap(key + words.wrap(WEYL))
    return left, right


class Stream(NamedTuple):
    """The numbers of one head of one sequence."""

    words: Words
    key: T.Expr
    salt: T.Expr
    threshold: T.Int

    @staticmethod
    def of(words: Words, seed: T.Expr, offset: T.Expr, sequence: T.Int, head: T.Int, threshold: T.Int) -> "Stream":
        wrap = words.wrap
        key, salt = _philox(words, wrap(sequence) ^ wrap(seed >> 32), wrap(head) ^ wrap(offset), wrap(seed))
        return Stream(words, key, salt ^ wrap(offset >> 32), threshold)

    def keeps(self, query: T.Expr, key: T.Expr) -> T.Expr:
        wrap = self.words.wrap
        row, column = (wrap(at // 16 * 8 + at % 8) for at in (query, key))
        left, right = _philox(self.words, row ^ self.salt, column, self.key)
        word = left ^ ((left ^ right) & wrap(-(query // 8 % 2)))
        return wrap(word << wrap(key // 8 % 2 * 16)) >= self.threshold


class Dropout(NamedTuple):
    rng_state: T.GlobalTensor  # two random int64
    threshold: T.Expr  # a weight is dropped if its number, as the upper half of a word, is below this

    @staticmethod
    def parameters() -> "Dropout":
        return Dropout(table("rng_state", 1, T.int64), UINT)

    @T.macro
    def stream(self, sequence: T.Int, head: T.Int) -> Stream:
        """Worked out once, for a warpgroup."""
        seed, offset = [T.alloc_var(T.int64, self.rng_state[place]) for place in T.static_range(2)]
        stream = Stream.of(_IN_KERNELS, seed, offset, sequence, head, self.threshold)
        return stream._replace(key=T.uint32(T.uniform(stream.key)), salt=T.uint32(T.uniform(stream.salt)))
