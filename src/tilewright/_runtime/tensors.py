"""What the host can tell of a tensor's memory from its sizes, its strides and its address."""

from itertools import pairwise

import torch
from torch import Tensor

from tilewright._ir.integers import round_up

VECTOR_BYTES = 16  # TMA and the widest accesses move this many at a time


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def reach(tensor: Tensor | None) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if tensor is None:
        return 0
    if tensor.is_contiguous():  # as every empty tensor is
        return tensor.numel() * tensor.itemsize
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlap(x: Tensor, y: Tensor) -> bool:
    """Whether one's memory lies among the other's."""
    x_reach, y_reach = reach(x), reach(y)
    return bool(x_reach and y_reach) and not x.is_meta and -x_reach < x.data_ptr() - y.data_ptr() < y_reach


def may_overlap_itself(tensor: Tensor) -> bool:
    last = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= last:
            return tensor.numel() > 0
        last += stride * (size - 1)
    return False


def merges_in_place(tensor: Tensor, count: int) -> bool:
    """Whether the first `count` axes can be viewed as one."""
    axes = [(size, step) for size, step in zip(tensor.shape[:count], tensor.stride(), strict=False) if size != 1]
    return all(outer == size * step for (_, outer), (size, step) in pairwise(axes))


def has_aligned_strides(tensor: Tensor) -> bool:
    """Whether rows lie whole vectors apart. An axis of one element has no stride to speak of."""
    outer = zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True)
    return all(size <= 1 or stride * tensor.itemsize % VECTOR_BYTES == 0 for size, stride in outer)


def has_aligned_rows(tensor: Tensor) -> bool:
    """Whether each row is contiguous and starts a vector, so that TMA can load it."""
    is_contiguous = tensor.stride(-1) == 1 or tensor.shape[-1] == 1
    return is_contiguous and tensor.data_ptr() % VECTOR_BYTES == 0 and has_aligned_strides(tensor)


def has_whole_rows(tensor: Tensor) -> bool:
    """Whether each row is also whole vectors, so that a store of those touches nothing else."""
    return tensor.shape[-1] * tensor.itemsize % VECTOR_BYTES == 0 and has_aligned_rows(tensor)


def padded_shape(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[int, ...]:
    """With rows of whole vectors."""
    vector = VECTOR_BYTES // dtype.itemsize
    return *shape[:-1], round_up(shape[-1], vector)
