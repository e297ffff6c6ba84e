"""What sparse attention asks of its arguments. Nothing here reads an address, so fake tensors pass too."""

from numbers import Real

import torch
from torch import Tensor

from tilewright._kernels.sparse import VALUES
from tilewright._ops.errors import ArgumentError

KEY_SIZES = (512, 576)
ROW_ALIGNMENT = 16  # bytes: rows move in 16-byte pieces
SCALES = (1e-30, 1e30)  # well inside float32, which the kernels compute in


def check_arguments(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
    out: Tensor | None,
) -> None:
    _check("q", q, q, torch.bfloat16, ("queries", "heads", "size"))
    queries, heads, size = q.shape
    if size not in KEY_SIZES:
        raise ArgumentError("q", f"must have a last dimension of 512 or 576, not {size}")
    _check("kv", kv, q, torch.bfloat16, ("rows", 1, size))
    _check("indices", indices, q, torch.int32, (queries, 1, "topk"))
    if lengths is not None:
        _check("lengths", lengths, q, torch.int32, (queries,))
    if sink is not None:
        _check("sink", sink, q, torch.float32, (heads,))
    if not isinstance(scale, Real | torch.SymFloat) or not SCALES[0] <= scale <= SCALES[1]:
        raise ArgumentError("scale", f"must be a positive number, from {SCALES[0]} to {SCALES[1]}, not {scale!r}")
    _check_row_strides("q", q)
    _check_row_strides("kv", kv)
    if out is not None:
        _check("out", out, q, torch.bfloat16, (queries, heads, VALUES))
        _check_row_strides("out", out)
        _check_rows_apart("out", out)


def _check(name: str, tensor: Tensor, q: Tensor, dtype: torch.dtype, shape: tuple[int | str, ...]) -> None:
    """A word in `shape` stands for any extent."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(name, f"must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype != dtype:
        raise ArgumentError(name, f"must have dtype {dtype}, not {tensor.dtype}")
    if tensor.device != q.device:
        raise ArgumentError(name, f"must be on {q.device} like q, not on {tensor.device}")
    pairs = zip(shape, tensor.shape, strict=False)
    if tensor.ndim != len(shape) or any(not isinstance(wanted, str) and wanted != found for wanted, found in pairs):
        raise ArgumentError(name, f"must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel():
        raise ArgumentError(name, f"must have a last stride of 1, not {tensor.stride(-1)}")


def _outer_axes(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride and extent of each axis that leads from one row to another."""
    axes = zip(tensor.stride()[:-1], tensor.shape[:-1], strict=True)
    return [(stride, extent) for stride, extent in axes if extent > 1 and tensor.numel()]


def _check_row_strides(name: str, tensor: Tensor) -> None:
    if any(stride * tensor.itemsize % ROW_ALIGNMENT for stride, _ in _outer_axes(tensor)):
        raise ArgumentError(name, f"must have rows on 16-byte boundaries, but its strides are {tensor.stride()}")


def _check_rows_apart(name: str, tensor: Tensor) -> None:
    span = tensor.shape[-1]
    for stride, extent in sorted(_outer_axes(tensor)):
        if stride < span:
            raise ArgumentError(name, f"must not overlap itself, but its strides are {tensor.stride()}")
        span += stride * (extent - 1)
