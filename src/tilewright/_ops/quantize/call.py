"""The arguments of a cast to FP8, their checks, and its results' shapes."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.quantize.blockwise import LEAST_AMAX
from tilewright._ops.checks import check_tensor
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.checks import LONGEST

BLOCKS = (1, 128), (128, 1), (128, 128)
DTYPES = torch.bfloat16, torch.float16, torch.float32


class Call(NamedTuple):
    x: Tensor
    block_rows: int = 1
    block_columns: int = 128
    power_of_two: bool = False
    least_amax: float = LEAST_AMAX  # a block's largest magnitude counts as at least this
    packed_scales: bool = False  # row-major, even where each row has its own


def check(call: Call) -> None:
    x, block = check_tensor("x", call.x, DTYPES), (call.block_rows, call.block_columns)
    if x.dim() < 2 or any(size > LONGEST for size in x.shape):
        raise ArgumentError("x", f"must have 2 axes or more, of at most {LONGEST}, not shape {tuple(x.shape)}")
    if block not in BLOCKS:
        raise ArgumentError("block", f"must be one of {', '.join(map(str, BLOCKS))}, not {block}")


def shapes(call: Call) -> tuple[Tensor, Tensor]:
    """Rows' scales lie column by column, on 16 bytes: a GEMM loads those of many rows and one run of k together."""
    *outer, m, k = call.x.shape
    values = call.x.new_empty(call.x.shape, dtype=torch.float8_e4m3fn)
    shape = *outer, cdiv(m, call.block_rows), cdiv(k, call.block_columns)
    if call.block_rows > 1 or call.packed_scales:
        return values, call.x.new_empty(shape, dtype=torch.float32)
    pitch = round_up(m, 4)
    strides, step = [1, pitch], pitch * shape[-1]
    for size in reversed(outer):
        strides, step = [step, *strides], step * size
    return values, call.x.new_empty_strided(shape, strides, dtype=torch.float32)
