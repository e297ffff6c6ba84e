"""The layouts in which DeepGEMM's kernels want their scales. Ours take any, so these only serve callers that ask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.quantize.ue8m0 import PER_WORD
from tilewright._ops.errors import ArgumentError
from tilewright._ops.quantize.ue8m0 import pack_exponents
from tilewright._runtime.tensors import VECTOR_BYTES
from tilewright.compat._hooks.drop_in import NotOffered, not_offered
from tilewright.compat.deep_gemm._operands import expect_shape
from tilewright.compat.deep_gemm._settings import (
    get_mk_alignment_for_contiguous_layout,
    get_theoretical_mk_alignment_for_contiguous_layout,
    set_mk_alignment_for_contiguous_layout,
)

__getattr__ = not_offered(__name__)
__all__ = [
    "get_k_alignment_for_contiguous_layout",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_m_alignment_for_contiguous_layout",
    "get_mk_alignment_for_contiguous_layout",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor",
    "get_mn_major_tma_aligned_tensor",
    "get_theoretical_mk_alignment_for_contiguous_layout",
    "get_tma_aligned_size",
    "set_mk_alignment_for_contiguous_layout",
]

get_m_alignment_for_contiguous_layout = get_k_alignment_for_contiguous_layout = get_mk_alignment_for_contiguous_layout


def get_tma_aligned_size(x: int, element_size: int) -> int:
    """x elements, rounded up to 16 bytes."""
    if element_size <= 0 or VECTOR_BYTES % element_size:
        raise ArgumentError("element_size", f"must divide {VECTOR_BYTES}, not {element_size}")
    return round_up(x, VECTOR_BYTES // element_size)


def _check(sf: Tensor, ranks: tuple[int, ...] = (2, 3)) -> None:
    if not isinstance(sf, Tensor) or sf.dtype != torch.float32 or sf.dim() not in ranks:
        found = f"{sf.dim()}-D {sf.dtype}" if isinstance(sf, Tensor) else type(sf).__name__
        raise ArgumentError("sf", f"must be a torch.float32 tensor of {' or '.join(map(str, ranks))} axes, not {found}")


def _column_strides(shape: Sequence[int]) -> tuple[int, ...]:
    pitch = get_tma_aligned_size(shape[-2], 4)
    return (pitch * shape[-1], 1, pitch)[-len(shape) :]


def _by_column(x: Tensor) -> Tensor:
    strides = _column_strides(x.shape)
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def get_mn_major_tma_aligned_tensor(sf: Tensor) -> Tensor:
    """The same scales, column by column, with each column on 16 bytes."""
    _check(sf)
    return _by_column(sf)


def get_mn_major_tma_aligned_packed_ue8m0_tensor(sf: Tensor) -> Tensor:
    """The same for scales that are powers of two, with four exponents to an int32."""
    _check(sf)
    shape = *sf.shape[:-1], cdiv(sf.shape[-1], PER_WORD)
    packed = sf.new_empty_strided(shape, _column_strides(shape), dtype=torch.int32)
    pack_exponents(*(x if x.dim() == 3 else x[None] for x in (sf, packed)))
    return packed


def get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(
    sf: Tensor, ks_tensor: Tensor, ks: Sequence[int], gran_k: int = 128
) -> Tensor:
    """For `sf[blocks of k, mn]`: each group's exponents packed along k, from a word of their own."""
    _check(sf, (2,))
    counts = [cdiv(k, gran_k) for k in ks]
    expect_shape("sf", sf, (sum(counts), sf.shape[1]), "blocks of k, mn")
    words = [cdiv(count, PER_WORD) for count in counts]
    packed = sf.new_empty(sum(words), sf.shape[1], dtype=torch.int32)
    for source, target in zip(sf.split(counts), packed.split(words), strict=True):
        pack_exponents(source.T[None], target.T[None])
    return packed


def transform_sf_into_required_layout(
    sf: Tensor,
    mn: int,
    k: int,
    recipe: Sequence[int],
    num_groups: int | None = None,
    is_sfa: bool | None = None,
    disable_ue8m0_cast: bool = False,
) -> Tensor:
    """Rows' scales as `get_mn_major_tma_aligned_tensor` gives them, and blocks' scales as they are."""
    if len(recipe) not in (2, 3) or (len(recipe) == 3 and is_sfa is None):
        raise ArgumentError("recipe", f"must have 2 entries, or 3 together with is_sfa, not {recipe}")
    rows, run = recipe[1 if len(recipe) == 3 and not is_sfa else 0], recipe[-1]
    if rows not in (1, 128) or run != 128:
        raise NotOffered(f"a scale for each {rows} by {run} values")
    _check(sf)
    groups = () if num_groups is None else (num_groups,)
    expect_shape("sf", sf, (*groups, cdiv(mn, rows), cdiv(k, run)), "the recipe's blocks")
    return _by_column(sf) if rows == 1 else sf
