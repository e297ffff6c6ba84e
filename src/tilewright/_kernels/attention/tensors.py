"""The types of the attention kernels' tensors. All sizes and strides are run-time values."""

from typing import Any

import tilewright.language as T


def operand(name: str, dtype: str, aligned: bool = True) -> Any:
    """[batch, tokens, heads, size]. An aligned one is contiguous along `size`, and in whole 16-byte pieces."""
    piece = 16 // T.dtype(dtype).bytes if aligned else 1
    shape = *T.dynamic(f"{name}_batch, {name}_tokens, {name}_heads"), T.dynamic(f"{name}_size", multiple=piece)
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=piece) for axis in range(4)]
    return T.StridedTensor(shape, (*strides[:3], 1 if aligned else strides[3]), dtype, aligned=aligned)


def table(name: str, rank: int, dtype: Any, present: bool = True) -> Any:
    """A tensor with any strides, or no parameter at all unless `present`."""
    shape = [T.dynamic(f"{name}_size{axis}") for axis in range(rank)]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64) for axis in range(rank)]
    return T.StridedTensor(shape, strides, dtype, aligned=False) if present else None
