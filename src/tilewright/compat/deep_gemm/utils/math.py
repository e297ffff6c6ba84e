"""DeepGEMM's rounding, and its casts to FP8 and FP4."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright._ir.integers import cdiv
from tilewright._ops.errors import ArgumentError
from tilewright._ops.quantize import call as cast
from tilewright._ops.quantize.torch_ops import quantize_op
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
]

_E4M3_MAX = 448.0
_LEAST_AMAX = 1e-4
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # in the order of their codes; bit 3 is the sign


def ceil_div(x: Any, y: Any) -> Any:
    """x / y rounded up, for integers or integer tensors."""
    return cdiv(x, y)


def align(x: Any, y: Any) -> Any:
    """x rounded up to a multiple of y."""
    return y * ceil_div(x, y)


def _scales(amax: Tensor, largest: float, use_ue8m0: bool) -> Tensor:
    scales = amax.clamp_min(_LEAST_AMAX) / largest
    if use_ue8m0:  # any bit of the mantissa carries into the exponent
        return ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    return scales


def _scaled(x: Tensor, block: tuple[int, int], largest: float, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Each block of `x` over a scale that brings it within `largest`, and those scales."""
    if x.dim() != 2:
        raise ArgumentError("x", f"must be 2-D, not of shape {tuple(x.shape)}")
    (rows, columns), (height, width) = x.shape, block
    padded = pad(x.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.reshape(ceil_div(rows, height), height, ceil_div(columns, width), width)
    magnitudes = blocks.abs()
    if largest == _E4M3_MAX:  # as in our kernel: E4M3 can keep a NaN in its own element
        magnitudes = magnitudes.nan_to_num(0, torch.inf)
    scales = _scales(magnitudes.amax((1, 3)), largest, use_ue8m0)
    inverses = scales.reciprocal()  # as upstream does: a division would round some values otherwise
    return (blocks * inverses[:, None, :, None]).reshape(padded.shape)[:rows, :columns].contiguous(), scales


def _to_fp8(x: Tensor, block: tuple[int, int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """By our kernel, where it has the block and the type, and no gradient is wanted."""
    if block in cast.BLOCKS and x.dtype in cast.DTYPES and x.dim() == 2 and not x.requires_grad:
        return quantize_op.call(cast.Call(x, *block, bool(use_ue8m0), _LEAST_AMAX, packed_scales=True))
    values, scales = _scaled(x, block, _E4M3_MAX, use_ue8m0)
    return values.to(torch.float8_e4m3fn), scales


def _token_scales(scales: Tensor, use_ue8m0: bool, packed: bool) -> Tensor:
    if not packed:
        return scales
    if not use_ue8m0:
        raise ArgumentError("use_packed_ue8m0", "needs use_ue8m0=True")
    exponents = pad(scales, (0, -scales.size(1) % 4), value=1.0).view(torch.int32) >> 23
    return exponents.to(torch.uint8).view(torch.int32)


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each `gran_k` values of a row."""
    values, scales = _to_fp8(x, (1, gran_k), use_ue8m0)
    return values, _token_scales(scales, use_ue8m0, use_packed_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each `gran_k` values of a column."""
    return _to_fp8(x, (gran_k, 1), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each square of `gran_k` by `gran_k`."""
    return _to_fp8(x, (gran_k, gran_k), use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """E4M3 values, and a scale for each index of `dims`, squeezed."""
    others = [axis for axis in range(x.dim()) if axis not in dims and axis - x.dim() not in dims]
    magnitudes = x.float().abs()
    scales = _scales(magnitudes.amax(others, keepdim=True) if others else magnitudes, _E4M3_MAX, use_ue8m0)
    return (x * scales.reciprocal()).to(torch.float8_e4m3fn), scales.squeeze()


def _pack_codes(name: str, codes: Tensor, counted: str) -> Tensor:
    if codes.size(1) % 2:
        raise ArgumentError(name, f"must have an even number of {counted}, not {codes.size(1)}")
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int8)


def per_token_cast_to_fp4(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    """E2M1 codes, two to an int8 with the even column in the low half, and a scale for each `gran_k` of a row."""
    values, scales = _scaled(x, (1, gran_k), _E2M1_MAGNITUDES[-1], use_ue8m0)
    magnitudes = values.new_tensor(_E2M1_MAGNITUDES)
    nearest = torch.bucketize(values.abs(), (magnitudes[:-1] + magnitudes[1:]) / 2)
    codes = torch.where((values < 0) & (nearest > 0), nearest + 8, nearest).to(torch.uint8)
    return _pack_codes("x", codes, "columns"), _token_scales(scales, use_ue8m0, use_packed_ue8m0)


def _codes(name: str, packed: Tensor) -> Tensor:
    if packed.dtype != torch.int8 or packed.dim() != 2:
        raise ArgumentError(name, f"must be 2-D int8, not {packed.dtype} of shape {tuple(packed.shape)}")
    pairs = packed.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)


def transpose_packed_fp4(a: Tensor) -> Tensor:
    """The transpose of a matrix of packed E2M1 codes: [m, n / 2] becomes [n, m / 2]."""
    return _pack_codes("a", _codes("a", a).t(), "rows")


def cast_back_from_fp4(packed: Tensor, sf: Tensor, gran_k: int = 128, use_packed_ue8m0: bool = False) -> Tensor:
    """What the results of `per_token_cast_to_fp4` stand for, in float32."""
    codes = _codes("packed", packed)
    scales = (sf.view(torch.uint8).int() << 23).view(torch.float32) if use_packed_ue8m0 else sf
    values = scales.new_tensor([*_E2M1_MAGNITUDES, *(0 - x for x in _E2M1_MAGNITUDES)])[codes.long()]
    return values * scales.repeat_interleave(gran_k, 1)[:, : codes.size(1)]
