"""The arguments of a GEMM, and its result's shape."""

from typing import NamedTuple

import torch
from torch import Tensor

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

    @property
    def grouping(self) -> Grouping:
        return GROUPINGS[self.form]


def result_shape(call: Call) -> tuple[int, ...]:
    if call.groups is not None and call.grouping.axis == "k":
        return call.groups.shape[0], call.a.shape[0], call.b.shape[1]
    return *call.a.shape[:-1], call.b.shape[-1]


def shapes(call: Call) -> tuple[Tensor]:
    return (call.a.new_empty(result_shape(call), dtype=call.out_dtype) if call.out is None else call.out,)
