"""DeepGEMM's rules for its arguments, checked under DeepGEMM's names for them."""

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError

BF16 = (torch.bfloat16,)
BF16_OR_FP32 = (torch.bfloat16, torch.float32)
E4M3 = (torch.float8_e4m3fn,)
DEEPGEMM_NAMES = {
    "out": "d",
    "add": "c",
    "layout": "grouped_layout",
    "counts": "masked_m",
    "sizes": "ks_tensor",
    "expected_rows": "expected_m",
    "a_scale": "a[1]",
    "b_scale": "b[1]",
}


def operand(
    name: str, tensor: Tensor, rank: int, dtypes: tuple[torch.dtype, ...] = BF16, row_major: bool = False
) -> Tensor:
    """Check a matrix, or a stack of them. DeepGEMM records no gradients, so the result is outside autograd."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(name, f"must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise ArgumentError(name, f"must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")
    strides = tensor.stride()
    if len(strides) != rank:
        raise ArgumentError(name, f"must be {rank}-D, not of shape {tuple(tensor.shape)}")
    if strides[-1] != 1 and (row_major or 1 not in strides[-2:]) and tensor.size(-1) != 1 and tensor.numel():
        where = "its last dimension" if row_major else "one of its last two dimensions"
        raise ArgumentError(name, f"must have stride 1 in {where}, not strides {strides}")
    return tensor.detach() if tensor.requires_grad else tensor


def expect_shape(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    if tensor.shape != shape:
        raise ArgumentError(name, f"must have shape [{axes}] = {shape}, not {tuple(tensor.shape)}")


def outputs(d: Tensor, c: Tensor | None, shape: tuple[int, ...], axes: str) -> tuple[Tensor, Tensor | None]:
    """Check the result `d` and the addend `c`, which may be `d` itself."""
    out = operand("d", d, len(shape), BF16_OR_FP32, True)
    expect_shape("d", out, shape, axes)
    if c is None or c is d:
        return out, None if c is None else out
    c = operand("c", c, len(shape), (out.dtype,), True)
    expect_shape("c", c, shape, axes)
    return out, c


def dense(
    layout: str, a: Tensor, b: Tensor, d: Tensor, c: Tensor | None, dtypes: tuple[torch.dtype, ...] = BF16
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The checked arguments of a dense product, with `a` as [m, k] and `b` as [k, n]."""
    a = operand("a", a, 2, dtypes)
    b = operand("b", b, 2, (a.dtype,))
    if layout[0] == "t":
        a = a.t()
    m, k = a.shape
    if layout[1] == "t":
        n = b.shape[0]
        expect_shape("b", b, (n, k), "n, k")
        b = b.t()
    else:
        n = b.shape[1]
        expect_shape("b", b, (k, n), "k, n")
    return a, b, *outputs(d, c, (m, n), "m, n")


def indices(name: str, tensor: Tensor | None, length: int, axis: str) -> Tensor:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.int32:
        raise ArgumentError(name, f"must be an int32 tensor, not {getattr(tensor, 'dtype', type(tensor).__name__)}")
    expect_shape(name, tensor, (length,), axis)
    if not tensor.is_contiguous():
        raise ArgumentError(name, "must be contiguous")
    return tensor


def psum_hint(expected_m: int | None, later: tuple[int | None, ...]) -> int | None:
    """`expected_m_for_psum_layout`, from what was passed in its place and after it."""
    if isinstance(expected_m, bool):  # from 2.6.1 on, `ensure_zero_padding` stands there
        expected_m, later = later[0] if later else None, later[1:]
    if later:
        raise ArgumentError("expected_m_for_psum_layout", "is the last argument that can be given by position")
    return expected_m


def check_layout(layout: Tensor, groups: int, m: int, prefix_sums: bool, expected_m: int | None) -> None:
    indices("grouped_layout", layout, *((groups, "G") if prefix_sums else (m, "m")))
    if expected_m is not None and not prefix_sums:
        raise ArgumentError("expected_m_for_psum_layout", "needs use_psum_layout=True")


def check_counts(masked_m: Tensor, groups: int, expected_m: int | None) -> None:
    indices("masked_m", masked_m, groups, "G")
    if expected_m is None or expected_m <= 0:
        raise ArgumentError("expected_m", f"must be positive, not {expected_m}")
