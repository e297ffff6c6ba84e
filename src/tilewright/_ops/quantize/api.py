"""The public cast to FP8."""

from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright._ops.quantize.call import Call
from tilewright._ops.quantize.torch_ops import quantize_op


def quantize(x: Tensor, *, block: tuple[int, int] = (1, 128), power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """float8_e4m3fn values, and a float32 scale for each block of the last two axes. Their products approximate `x`.

    `block` is (1, 128), (128, 128) or (128, 1); those at the edges may be smaller. A scale is its block's largest
    magnitude over 448, and at least 2^-126. With `power_of_two` it is rounded up to one. NaN stays in its own element.
    """
    if not (isinstance(block, tuple | list) and len(block) == 2 and type(block[0]) is type(block[1]) is int):
        raise ArgumentError("block", f"must be a pair of integers, not {block!r}")
    return quantize_op.call(Call(x, block[0], block[1], bool(power_of_two)))
