"""DeepGEMM's FP8 operands: pairs of values and scales, and the recipes that say what a scale covers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._ops.errors import ArgumentError
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.deep_gemm._operands import E4M3, expect_shape, operand

Pair = Sequence[Tensor]
Recipe = Sequence[int] | None


class Scaled(NamedTuple):
    values: Tensor
    scales: Tensor

    def transposed(self) -> "Scaled":
        return Scaled(self.values.mT, self.scales.mT)


def columns_per_scale(recipe: Recipe, recipe_a: Recipe = None, recipe_b: Recipe = None) -> int:
    """How many of b's n share a scale: 1 or 128."""
    if (recipe_a is None) != (recipe_b is None) or (recipe is not None and recipe_a is not None):
        raise ArgumentError("recipe", "must be given alone, or be replaced by both recipe_a and recipe_b")
    if recipe_a is None or recipe_b is None:
        whole = (1, SCALE_BLOCK, SCALE_BLOCK) if recipe is None else tuple(recipe)
        if len(whole) != 3:
            raise ArgumentError("recipe", f"must have 3 entries, not {whole}")
        recipe_a, recipe_b = whole[::2], whole[1:]
    if tuple(recipe_a) != (1, SCALE_BLOCK) or tuple(recipe_b) not in ((1, SCALE_BLOCK), (SCALE_BLOCK, SCALE_BLOCK)):
        raise NotOffered(f"a recipe of {tuple(recipe_a)} for a and {tuple(recipe_b)} for b")
    return recipe_b[0]


def unpacked(name: str, pair: Pair, rank: int, scales_rank: int | None = None) -> Scaled:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ArgumentError(name, f"must be a pair of values and scales, not {type(pair).__name__}")
    values, scales = operand(name, pair[0], rank, E4M3), pair[1]
    if not isinstance(scales, Tensor) or scales.dtype != torch.float32 or scales.dim() != (scales_rank or rank):
        found = f"{scales.dim()}-D {scales.dtype}" if isinstance(scales, Tensor) else type(scales).__name__
        raise ArgumentError(f"{name}[1]", f"must be a {scales_rank or rank}-D torch.float32 tensor, not {found}")
    return Scaled(values, scales.detach() if scales.requires_grad else scales)


def scaled(name: str, pair: Pair, rank: int, rows_per_scale: int = 1, k_first: bool = False) -> Scaled:
    """The checked operand as `[..., m or n, k]`. With `k_first`, it comes with those two axes exchanged."""
    given = unpacked(name, pair, rank)
    *outer, rows, k = (given.values.mT if k_first else given.values).shape
    blocks = cdiv(rows, rows_per_scale), cdiv(k, SCALE_BLOCK)
    expect_shape(f"{name}[1]", given.scales, (*outer, *(blocks[::-1] if k_first else blocks)), "the recipe's blocks")
    return given.transposed() if k_first else given
