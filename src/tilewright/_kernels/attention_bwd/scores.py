"""From a step's products to P and dS, all transposed: a row is a key, and a column is a query."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import tilewright.language as T
from tilewright._kernels.attention.dropout import Stream
from tilewright._kernels.attention.mask import MaskMod, Place
from tilewright._kernels.attention.score_mod import ScoreMod
from tilewright._kernels.attention.seqlen import WARPGROUP_M
from tilewright._kernels.attention.traced import Mod, both
from tilewright._kernels.attention_bwd.block import Block
from tilewright._kernels.attention_bwd.scheduler import KeyTile, Step, steps_left_in
from tilewright._kernels.common.scan import warp_reduce
from tilewright._kernels.common.softmax import LOG2_E

Mask = Callable[[T.Expr, T.Expr], T.Expr]  # whether a key and a query of a step count


class Weights(NamedTuple):
    p: T.RegisterTile  # dV's operand
    sloped: T.RegisterTile  # P in float32, times the score's derivative unless a function learns


class KeyScores:
    """Of one consumer's keys."""

    @T.macro
    def __init__(self, block: Block, tile: KeyTile, consumer: T.Expr) -> None:
        self.config, self.tile, self.stats = block.config, tile, block.stats
        self.scoring, self.window = block.arguments.scoring, block.arguments.sequences.window
        self.consumer, self.first_column, self.learns = consumer, block.first_column, block.config.functions.learns
        self.scale_log2 = block.arguments.scale_log2
        self.is_traced = any(isinstance(mod, Mod) for mod in self.scoring.score_mods)  # its slope may be no number
        first_key = self._first_key()
        last_key, lengths = first_key + WARPGROUP_M - 1, (tile.q_length, tile.k_length)
        # The blocks of queries between these two see all the keys.
        first = T.assume_within(T.max(self.window.first_query(last_key, *lengths), 0), 0)
        end = T.max(self.window.end_query(first_key, *lengths), 0) if last_key < tile.k_length else 0
        bounds: tuple[T.Int, T.Int] = (
            T.ceildiv(first, self.config.block_m),
            T.assume_within(end, 0) // self.config.block_m,
        )
        if self.scoring.lists is None:
            bounds = steps_left_in(tile, block.arguments.schedule, *bounds)
        else:
            bounds = bounds[0], T.max(*bounds)
        self.first_open, self.open_count = T.uniform(bounds[0]), T.uniform(bounds[1] - bounds[0])

    def _first_key(self) -> T.Expr:
        return (self.tile.first_key // WARPGROUP_M + self.consumer) * WARPGROUP_M

    @T.macro
    def stat(self, stage: T.Expr, which: int) -> T.RegisterTile:
        """0 is the queries' log-sum-exp, and 1 their D."""
        block_m = self.config.block_m
        values = T.alloc_fragment(block_m, T.float32)
        T.copy(self.stats[stage, which * block_m : (which + 1) * block_m], values)
        return values

    @T.macro
    def early_lse(self, stage: T.Expr) -> T.RegisterTile | None:
        """A warp's loads queue behind its GEMMs, so this comes before dP's."""
        return self.stat(stage, 0) if self.config.reads_lse_early else None

    @T.macro
    def weigh(
        self,
        step: Step,
        stage: T.Expr,
        lse: T.RegisterTile | None,
        acc_s: T.RegisterTile,
        acc_dp: T.RegisterTile | None,
    ) -> Weights:
        """Waits for `acc_s`. Dropout also waits for `acc_dp`, and clears elements of it."""
        stream = self.scoring.dropout and self.scoring.dropout.stream(self.tile.sequence, step.head())
        T.wait_wgmma(0 if acc_dp is None or self.config.functions.dropout else 1)
        weights = Weights(*[T.alloc_fragment(acc_s.shape, dtype) for dtype in (self.config.dtype, T.float32)])
        for mask in self._masks(step):  # all of it on each side: masking in place would cost copies and spills
            self._weigh(step, stage, lse, acc_s, acc_dp, weights, mask, stream)
        return weights

    @T.macro
    def _masks(self, step: Step) -> Iterator[Mask | None]:
        """Yields on each side of a branch, with None where all scores count."""
        lists, mods = self.scoring.lists, self.scoring.mask_mods
        at = step.left if lists is None else step.m()
        if lists is not None and step.is_partial():
            yield self._mask(step, self._seen_columns(step), (*mods, *lists.mask))
        elif T.uint32(at - self.first_open) >= T.uint32(self.open_count):  # a range that wraps has a negative count
            yield self._mask(step, self._seen_columns(step), mods)
        else:
            yield self._mask(step, None, mods) if mods else None

    @T.macro
    def _mask(self, step: Step, seen: tuple[T.RegisterTile, ...] | None, mods: tuple[MaskMod, ...]) -> Mask:
        corner = self._corner(step) if mods else None

        def counts(i: T.Expr, j: T.Expr) -> T.Expr:
            tests = [keeps(corner.moved(j, i)) for keeps in mods] if corner else []
            if seen is not None:
                tests.insert(0, T.column_is_below(j, seen[1][i]) & ~T.column_is_below(j, seen[0][i]))
            return reduce(both, tests)

        return counts

    @T.macro
    def _seen_columns(self, step: Step) -> tuple[T.RegisterTile, T.RegisterTile]:
        first, end = T.alloc_fragment(WARPGROUP_M, T.int32), T.alloc_fragment(WARPGROUP_M, T.int32)
        lengths, first_key = (self.tile.q_length, self.tile.k_length), self._first_key()
        first_query = step.m() * self.config.block_m
        for i in T.Parallel(WARPGROUP_M):
            key = first_key + i
            first[i] = T.max(self.window.first_query(key, *lengths), 0) - first_query
            end[i] = T.max(self.window.end_query(key, *lengths), 0) - first_query if key < lengths[1] else 0
        return first, end

    @T.macro
    def _weigh(
        self,
        step: Step,
        stage: T.Expr,
        early_lse: T.RegisterTile | None,
        acc_s: T.RegisterTile,
        acc_dp: T.RegisterTile | None,
        weights: Weights,
        mask: Mask | None,
        stream: Stream | None,
    ) -> None:
        scoring, corner = self.scoring, self._corner(step)
        lse = self.stat(stage, 0) if early_lse is None else early_lse
        for i, j in T.Parallel(*acc_s.shape):
            at, counts = corner.moved(j, i), True if mask is None else mask(i, j)
            if scoring.score_mods:  # a bias may be near the end of float32, so the difference comes first
                score, slope = self._changed(acc_s[i, j], at, scoring.score_mods)
                weight = T.exp2((score - lse[j]) * LOG2_E)
                sloped = weight if self.learns else 0.0 if self.is_traced and weight == 0 else weight * slope
            else:
                weight = sloped = T.exp2(T.fma(acc_s[i, j], self.scale_log2, -lse[j]))
            is_kept = True if stream is None else stream.keeps(corner.query + j, corner.key + i)
            if not self.config.rounds_p_late:
                weights.p[i, j] = weight if counts & is_kept else 0.0
            weights.sloped[i, j] = sloped if counts else 0.0
            if stream is not None and acc_dp is not None:
                acc_dp[i, j] = acc_dp[i, j] if is_kept else 0.0

    @T.macro
    def _changed(self, product: T.Expr, at: Place, score_mods: tuple[ScoreMod, ...]) -> tuple[T.Expr, T.Float]:
        """The score, and its derivative by the scaled product."""
        score = product * self.scoring.scale
        slope: T.Float = 1.0
        for change in score_mods:
            score, slope = change(score, at), slope * change.slope(score, at)
        return score, slope

    def _corner(self, step: Step) -> Place:
        tile, query = self.tile, step.m() * self.config.block_m
        position = query + tile.k_length - tile.q_length
        return Place(tile.sequence, step.head(), query, position, self._first_key(), tile.k_start)

    @T.macro
    def differentiate(
        self, step: Step, stage: T.Expr, acc_s: T.RegisterTile, weights: Weights, acc_dp: T.RegisterTile
    ) -> T.RegisterTile:
        """dS, without the scores' scale. With `rounds_p_late`, it also fills `weights.p`."""
        ds, delta = T.alloc_fragment(acc_dp.shape, self.config.dtype), self.stat(stage, 1)
        of_scores = T.alloc_fragment(acc_dp.shape, T.float32) if self.learns else ds
        for i, j in T.Parallel(*acc_dp.shape):
            of_scores[i, j] = weights.sloped[i, j] * T.fma(acc_dp[i, j], self.scoring.out_scale, -delta[j])
        if self.config.rounds_p_late:
            T.copy(weights.sloped, weights.p)
        if self.learns:
            self._learn(step, acc_s, of_scores, ds)
        return ds

    @T.macro
    def _learn(self, step: Step, acc_s: T.RegisterTile, of_scores: T.RegisterTile, ds: T.RegisterTile) -> None:
        """Adds to the gradients of the tensors that the last function reads. A whole head's sum is made here first."""
        *earlier, last = self.scoring.score_mods
        assert isinstance(last, Mod)
        corner, is_first_launch = self._corner(step), self.first_column == 0
        reads = list(last.gradients(T.float32(0), corner))
        totals = [T.alloc_var(T.float32) for _ in reads]
        for i, j in T.Parallel(*ds.shape):
            at, of_score = corner.moved(j, i), of_scores[i, j]
            score, slope = self._changed(acc_s[i, j], at, tuple(earlier))
            ds[i, j] = 0.0 if of_score == 0 else of_score * slope * last.slope(score, at)
            for read, (gradient, index, derivative, is_shared) in enumerate(last.gradients(score, at)):
                if is_shared:
                    totals[read] += 0.0 if of_score == 0 else of_score * derivative
                elif of_score != 0 and is_first_launch:
                    T.atomic_add(gradient[index], of_score * derivative)
        for total, (gradient, index, _, is_shared) in zip(totals, reads, strict=True):
            if is_shared:
                of_warp = warp_reduce(total)
                if T.shuffle_elect(32) and is_first_launch:
                    T.atomic_add(gradient[index], of_warp)
