"""Annotations for kernels' parameters. All sizes and strides are run-time values.

Each part of a kernel names its own parameters, as a named tuple whose `parameters()` holds these annotations.
"""

from typing import Any, TypeAlias

import tilewright.language as T

Parameter: TypeAlias = Any  # an annotation, in the place of the value that the kernel's body will find there

INT: Parameter = T.int32
UINT: Parameter = T.uint32
FLOAT: Parameter = T.float32
BOOL: Parameter = T.bool


def operand(name: str, dtype: str, aligned: bool = True) -> Parameter:
    """[batch, tokens, heads, head_dim]. An aligned one is contiguous along `head_dim`, in whole 16-byte chunks."""
    chunk = 16 // T.dtype(dtype).bytes if aligned else 1
    shape = *T.dynamic(f"{name}_batch, {name}_tokens, {name}_heads"), T.dynamic(f"{name}_head_dim", multiple=chunk)
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64, multiple=chunk) for axis in range(4)]
    return T.StridedTensor(shape, (*strides[:3], 1 if aligned else strides[3]), dtype, aligned=aligned)


def table(name: str, rank: int, dtype: T.DType | str | None, present: bool = True) -> Parameter:
    """A tensor with any strides, or no parameter at all unless `present`. A call that lacks it passes an empty one."""
    shape = [T.dynamic(f"{name}_size{axis}") for axis in range(rank)]
    strides = [T.dynamic(f"{name}_stride{axis}", T.int64) for axis in range(rank)]
    return T.StridedTensor(shape, strides, dtype, aligned=False) if present else None


def is_given(tensor: T.GlobalTensor | None) -> T.Bool:
    return tensor is not None and tensor.shape[0] > 0
