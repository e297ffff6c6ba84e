"""What turns q . k into a score: the scale, the functions that a kernel may take, and the masks."""

from typing import Any, NamedTuple, Protocol

import tilewright.language as T
from tilewright._kernels.attention.block_lists import BlockLists, KeyWalk
from tilewright._kernels.attention.dropout import Dropout
from tilewright._kernels.attention.mask import MaskMod, Place, WindowMask
from tilewright._kernels.attention.seqlen import Rows
from tilewright._kernels.attention.traced import Traced
from tilewright._kernels.attention.window import LocalWindow
from tilewright._kernels.common.parameters import FLOAT, table
from tilewright._kernels.common.softmax import Keeps

FOLDABLE_SCALES = 1e-30, 1e30  # what the softmax can take into its exponent


class ScoreMod(Protocol):
    """A named tuple of kernel parameters, which changes a scaled score."""

    @staticmethod
    def parameters() -> "ScoreMod": ...
    def __call__(self, score: T.Expr, at: Place) -> T.Expr: ...
    def slope(self, score: T.Expr, at: Place) -> T.Float:
        """The result's derivative by the score."""


class Softcap(NamedTuple):
    softcap: T.Expr

    @staticmethod
    def parameters() -> "Softcap":
        return Softcap(FLOAT)

    def __call__(self, score: T.Expr, at: Place) -> T.Expr:
        return self.softcap * self._tanh(score)

    def slope(self, score: T.Expr, at: Place) -> T.Float:
        return T.fma(-self._tanh(score), self._tanh(score), 1.0)

    def _tanh(self, score: T.Expr) -> T.Expr:
        return T.fast_tanh(score * T.fast_rcp(self.softcap))


class Alibi(NamedTuple):
    alibi_slopes: T.GlobalTensor  # [batch, heads]

    @staticmethod
    def parameters() -> "Alibi":
        return Alibi(table("alibi_slopes", 2, T.float32))

    def __call__(self, score: T.Expr, at: Place) -> T.Expr:
        return score - self.alibi_slopes[at.sequence, at.head] * T.abs(T.float32(at.position - at.key))

    def slope(self, score: T.Expr, at: Place) -> T.Float:
        return 1.0


class Functions(NamedTuple):
    """What a kernel is compiled to do to its scores. Each function is a type of named tuple, or a `Traced`."""

    score_mods: tuple[Any, ...] = ()
    mask_mods: tuple[Any, ...] = ()
    listed_mask: Any = None  # with this, the kernel walks `BlockLists`
    dropout: bool = False  # only without `pack_gqa`, as are lists

    @property
    def learns(self) -> bool:
        """Whether tensors that a score function reads get gradients."""
        return any(isinstance(mod, Traced) and mod.learns for mod in self.score_mods)


class Scoring(NamedTuple):
    scale: T.Expr
    out_scale: T.Expr
    q_scale: T.GlobalTensor | None  # these three are [batch, kv_heads]
    k_scale: T.GlobalTensor | None
    v_scale: T.GlobalTensor | None
    score_mods: tuple[ScoreMod, ...]
    mask_mods: tuple[MaskMod, ...]
    lists: BlockLists | None
    dropout: Dropout | None

    @staticmethod
    def parameters(descale: bool, functions: Functions, is_backward: bool = False) -> "Scoring":
        q_scale, k_scale, v_scale = (table(f"{name}_scale", 2, T.float32, descale) for name in "qkv")
        changes, masks = (tuple(mod.parameters() for mod in mods) for mods in functions[:2])
        lists = functions.listed_mask and BlockLists.parameters(functions.listed_mask, priors=is_backward)
        dropout = Dropout.parameters() if functions.dropout else None
        return Scoring(FLOAT, FLOAT, q_scale, k_scale, v_scale, changes, masks, lists, dropout)


class TileScores:
    """The scoring of one warpgroup's rows. Where it can, it leaves the scale to the softmax, as `softmax_scale`.

    With lists, a `key` in these methods is a place in the tile's list, times `block_n`.
    """

    @T.macro
    def __init__(
        self, scoring: Scoring, window: LocalWindow, rows: Rows, block_n: int, walk: KeyWalk | None = None
    ) -> None:
        self.scoring, self.rows, self.window, self.walk = scoring, rows, WindowMask(window, rows, block_n), walk
        self.scale = scoring.scale * self._factor(scoring.q_scale) * self._factor(scoring.k_scale)
        self.out_scale = scoring.out_scale * self._factor(scoring.v_scale)
        is_foldable = scoring.q_scale is None or FOLDABLE_SCALES[0] < self.scale < FOLDABLE_SCALES[1]
        self.scales_first = bool(scoring.score_mods) or not is_foldable
        self.stream = scoring.dropout and scoring.dropout.stream(rows.work.sequence, rows.work.head)
        self.softmax_scale = 1.0 if self.scales_first else self.scale

    @T.macro
    def _factor(self, factors: T.GlobalTensor | None) -> T.Float:
        if factors is None:
            return 1.0
        return factors[self.rows.work.sequence, self.rows.work.kv_head] if factors.shape[0] > 0 else 1.0

    @T.macro
    def next_change(self, key: T.Expr) -> T.Int:
        """From `key` downwards, `apply` changes no block above the result."""
        if self.scoring.score_mods or self.scoring.mask_mods:
            return key
        if self.walk is not None:
            return key if self.scales_first else -1
        return key if (key > self.window.last_open) | self.scales_first else self.window.first_open - 1

    @T.macro
    def is_listed_as_masked(self) -> T.Bool:
        """Whether `apply` changes the present block, beyond what `next_change` says."""
        return self.walk is not None and self.walk.is_partial() | self.window.is_needed(self.walk.first_key())

    @T.macro
    def apply(self, acc_s: T.RegisterTile, key: T.Expr) -> None:
        first_key = key if self.walk is None else self.walk.first_key()
        if self.scales_first:
            for i, j in T.Parallel(*acc_s.shape):
                acc_s[i, j] *= self.scale
        if self.scoring.score_mods or self.scoring.mask_mods:
            self._apply_functions(acc_s, first_key, self.scoring.score_mods, self.scoring.mask_mods)
        if self.walk is not None and self.walk.is_partial():
            self._apply_functions(acc_s, first_key, (), self.walk.lists.mask)
        self.window.apply(acc_s, first_key)

    @T.macro
    def dropout(self, key: T.Expr) -> Keeps | None:
        """Says which of a block's weights are kept. Its tiles have one head, and start at multiples of 16."""
        if self.stream is None:
            return None
        first_key = T.assume_within(key if self.walk is None else self.walk.first_key(), 0) // 16 * 16
        first_query = self.rows.token(0) // 16 * 16
        stream = self.stream
        return lambda i, j: stream.keeps(first_query + i, first_key + j)

    @T.macro
    def _apply_functions(
        self, acc_s: T.RegisterTile, first_key: T.Expr, score_mods: tuple[ScoreMod, ...], mask_mods: tuple[MaskMod, ...]
    ) -> None:
        rows, sequence, k_start = self.rows, self.rows.work.sequence, self.rows.work.k_start
        head, query, position = [T.alloc_fragment(acc_s.shape[0], T.int32) for _ in T.static_range(3)]
        for i in T.Parallel(acc_s.shape[0]):
            head[i], query[i], position[i] = rows.head(i), rows.token(i), rows.position(i)
        for i, j in T.Parallel(*acc_s.shape):
            at, score = Place(sequence, head[i], query[i], position[i], first_key + j, k_start), acc_s[i, j]
            for change in score_mods:
                score = change(score, at)
            for keeps in mask_mods:
                score = score if keeps(at) else -T.infinity(T.float32)
            acc_s[i, j] = score
