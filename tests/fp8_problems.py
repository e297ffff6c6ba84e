"""FP8 operands with scales of any size, and their products in float64. Nothing here uses the package."""

import torch

E4M3 = torch.float8_e4m3fn
# Of the sum of the terms' magnitudes. Hopper's 8-bit tensor cores keep 14 bits of a sum, and the simulator's keep all.
SUM_ERROR = {"cuda": 2.0**-10, "cpu": 2.0**-20}


def blocks(size):
    return -(-size // 128)


def values(*shape, device="cpu", transposed=False):
    """Any finite E4M3 code, the subnormal ones too, in a view whose surroundings are NaN."""
    *outer, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    codes = torch.randint(0, 127, (*outer, rows, columns)) + 128 * torch.randint(0, 2, (*outer, rows, columns))
    whole = torch.full((*outer, rows, columns + 16 + -columns % 16), 127, dtype=torch.uint8, device=device)
    view = whole[..., :columns].copy_(codes).view(E4M3)
    return view.mT if transposed else view


def scales(*shape, device="cpu", exponent=0, transposed=False):
    """Within a factor of 4 of 2^exponent, in a view that starts on 4 bytes and whose surroundings are NaN."""
    *outer, rows, columns = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    whole = torch.full((*outer, rows + 1, columns + 2), torch.nan, device=device)
    view = whole[..., :rows, 1 : columns + 1].copy_(torch.exp2(exponent - 2 + 4 * torch.rand(*outer, rows, columns)))
    return view.mT if transposed else view


def dequantized(x, scale):
    """An axis of the scales that is neither 1 nor whole covers blocks of 128."""
    each = scale.double()
    for axis in (-2, -1) if scale.dim() > 1 else ():
        if scale.shape[axis] not in (1, x.shape[axis]):
            each = each.index_select(axis, torch.arange(x.shape[axis], device=x.device) // 128)
    return x.double() * each


def assert_product(result, left, right, add=0.0):
    """`left` and `right` are dequantized."""
    exact, size = left @ right + add, left.abs() @ right.abs() + abs(add)
    assert result.shape == exact.shape
    kind = torch.finfo(result.dtype)
    bound = SUM_ERROR[result.device.type] * size * (1 + kind.eps) + kind.eps / 2 * (exact.abs() + kind.tiny)
    error = (result.double() - exact).abs()
    assert (error <= bound).all(), f"the error is up to {(error / bound).max():.3g} times its bound"
