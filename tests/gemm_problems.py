"""Operands whose products are exact in float32, so that a result is either right to the bit or wrong."""

from contextlib import contextmanager
from unittest import mock

import torch

from tilewright._ops import op
from tilewright._ops.gemm import launch
from tilewright._ops.gemm.call import Call
from tilewright._ops.gemm.heuristics import Choice
from tilewright._ops.gemm.reference import reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
GUARD = 12345.0


def integers(*shape, dtype=BF16, device="cpu", transposed=False, padding=0, offset=0):
    """Small whole numbers in a view whose surroundings are NaN."""
    *outer, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    whole = torch.full((*outer, rows, offset + columns + padding), torch.nan, dtype=dtype, device=device)
    view = whole[..., offset : offset + columns].copy_(torch.randint(-3, 4, (*outer, rows, columns)))
    return view.mT if transposed else view


class Guarded:
    """An output of NaN, with bands around it that must stay as they are."""

    def __init__(self, shape, dtype, device, margin=8):
        *outer, rows, columns = shape
        self.whole = torch.full((*outer, rows + 2, columns + 2 * margin), GUARD, dtype=dtype, device=device)
        self.view = self.whole[..., 1 : rows + 1, margin : margin + columns].fill_(torch.nan)

    def check(self, expected):
        torch.testing.assert_close(self.view, expected, rtol=0, atol=0, equal_nan=True)
        self.view.fill_(GUARD)
        assert (self.whole == GUARD).all(), "a guard band was written"


def expected(form, a, b, groups, add, like, alignment=1):
    """Rows that a form does not write stay NaN."""
    result = torch.full(like.shape, torch.nan, dtype=torch.float64, device=like.device)
    reference(Call(a, b, form, groups, add, alignment=alignment), result)
    return result.to(like.dtype)


@contextmanager
def tiled(tiling):
    """Makes every product use this tiling."""
    with mock.patch.object(launch, "choose", return_value=Choice(tiling)), mock.patch.object(op, "_plans", {}):
        yield
