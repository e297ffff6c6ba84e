"""The arguments of a GEMM, and its result's shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.gemm.grouping import GROUPINGS, Grouping


class Call(NamedTuple):
    """The fields that `tw.matmul` and `tw.masked_matmul` also have mean the same here."""

    a: Tensor
    b: Tensor
    form: str = "dense"  # the name of its grouping, since an operator takes only plain values
    groups: Tensor | None = None  # the ends, sizes, counts or labels that the grouping asks for
    add: Tensor | None = None
    out: Tensor | None = None
    accumulate: bool = False  # `out` is also the tensor to add
    out_dtype: torch.dtype | None = None
    expected_rows: int | None = None
    alignment: int = 1  # of the groups' first rows
    a_scale: Tensor | None = None
    b_scale: Tensor | None = None

    @property
    def grouping(self) -> Grouping:
        return GROUPINGS[self.form]


def result_shape(call: Call) -> tuple[int, ...]:
    if call.groups is not None and call.grouping.axis == "k":
        return call.groups.shape[0], call.a.shape[0], call.b.shape[1]
    if call.grouping.sums_batches:
        return 1 if call.out is None else call.out.shape[0], call.a.shape[1], call.b.shape[2]
    if call.grouping.is_batched:
        return call.b.shape[0], call.a.shape[1], call.b.shape[2]
    return *call.a.shape[:-1], call.b.shape[-1]


def shapes(call: Call) -> tuple[Tensor]:
    if call.out is not None:
        return (call.out,)
    usual = call.a.dtype if call.a_scale is None else torch.bfloat16
    return (call.a.new_empty(result_shape(call), dtype=call.out_dtype or usual),)


def has_column_scales(b: Tensor, b_scale: Tensor) -> bool:
    """Whether each column of b has its own scales, and not each block of columns."""
    return b_scale.numel() != 1 and b_scale.shape[-1] == b.shape[-1] > 1


def whole_scales(call: Call) -> tuple[Tensor, Tensor]:
    """The scales of an FP8 call, broadcast to `[..., m, blocks of k]` and `[..., blocks of k, n or blocks of n]`."""
    a, b, a_scale, b_scale = call.a, call.b, call.a_scale, call.b_scale
    assert a_scale is not None
    assert b_scale is not None
    blocks, n = cdiv(a.shape[-1], SCALE_BLOCK), b.shape[-1]
    columns = n if has_column_scales(b, b_scale) else cdiv(n, SCALE_BLOCK)
    a_scale, b_scale = (x.view(()) if x.numel() == 1 else x for x in (a_scale, b_scale))
    return a_scale.expand(*a.shape[:-1], blocks), b_scale.expand(*b.shape[:-2], blocks, columns)
