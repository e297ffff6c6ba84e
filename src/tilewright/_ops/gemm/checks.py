"""What a GEMM asks of its arguments. Nothing here reads an address."""

from typing import Any

import torch
from torch import Tensor

from tilewright._ir.integers import cdiv, round_up
from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._kernels.gemm.grouping import BATCHED, GROUPINGS, Grouping
from tilewright._ops.checks import check_broadcast, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.call import Call, result_shape

LONGEST = 2**31 - 2**16  # tile corners are 32-bit
FP8 = torch.float8_e4m3fn


def check_dense(name: str, value: Any, like: Any, rank: int | None = None) -> None:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        kind = f"one with layout {value.layout}" if isinstance(value, Tensor) else type(value).__name__
        raise ArgumentError(name, f"must be a dense tensor, not {kind}")
    if value.is_nested:
        raise ArgumentError(name, "must be a dense tensor, not a nested one")
    if value.device != like.device:
        raise ArgumentError(name, f"is on {value.device}, but a is on {like.device}")
    if rank is not None and value.dim() != rank:
        raise ArgumentError(name, f"must be {rank}-D, not of shape {tuple(value.shape)}")
    if any(size > LONGEST for size in value.shape):
        raise ArgumentError(name, f"has shape {tuple(value.shape)}, and no axis may be longer than {LONGEST}")


def _check_groups(grouping: Grouping, a: Tensor, b: Tensor, groups: Any) -> None:
    name = grouping.table
    check_dense(name, groups, a, 1)
    if groups.dtype != torch.int32:
        raise ArgumentError(name, f"must be int32, not {groups.dtype}")
    wanted, per = (a.shape[0], "row of a") if grouping.labels_rows else (b.shape[0], "matrix of b")
    if grouping.b_per_group and groups.shape[0] != wanted:
        raise ArgumentError(name, f"must have {wanted} entries, one for each {per}, not {groups.shape[0]}")


def is_scaled(name: str, scale: Any, operand: Tensor) -> bool:
    """An FP8 operand has a float32 scale, and no other has one."""
    if operand.dtype != FP8:
        if scale is not None:
            raise ArgumentError(name, f"is only for {FP8} operands, not for {operand.dtype}")
        return False
    if scale is None:
        raise ArgumentError(name, f"is needed with {FP8} operands")
    check_tensor(name, scale, (torch.float32,), operand.device)
    return True


def check_scale(name: str, scale: Any, operand: Tensor) -> None:
    """A scale has all of its operand's axes or only one element: a vector could mean either axis."""
    if not is_scaled(name, scale, operand):
        return
    *outer, rows, columns = operand.shape
    by_block = cdiv(columns, SCALE_BLOCK)
    last_two = [[rows], [by_block]] if name == "a_scale" else [[cdiv(rows, SCALE_BLOCK)], [by_block, columns]]
    allowed = [*([size] for size in outer), *last_two]
    if scale.numel() != 1 and (
        scale.dim() != operand.dim()
        or any(size != 1 and size not in sizes for size, sizes in zip(scale.shape, allowed, strict=True))
    ):
        wanted = ", ".join(" or ".join(map(str, sizes)) for sizes in allowed)
        raise ArgumentError(name, f"must have shape [{wanted}], or 1 on any of these axes, not {list(scale.shape)}")


def _check_scales(call: Call) -> None:
    if call.a.dtype == FP8 and call.grouping.axis == "k":
        raise ArgumentError("b", f"must be 3-D: groups along k are not offered in {FP8}")
    check_scale("a_scale", call.a_scale, call.a)
    check_scale("b_scale", call.b_scale, call.b)


def _check_hints(expected_rows: Any, alignment: Any) -> None:
    if expected_rows is not None and (not isinstance(expected_rows, int | torch.SymInt) or expected_rows < 0):
        raise ArgumentError("expected_rows", f"must be an integer that is not negative, not {expected_rows!r}")
    if alignment != 1 and (alignment % 64 or not 0 < alignment <= 2**15):
        raise ArgumentError("alignment", f"must be a multiple of 64, not {alignment}")


def check(call: Call) -> None:
    a, b, form, groups, add, out, _, out_dtype, expected_rows, alignment, _, _ = call
    if form not in GROUPINGS:
        raise ArgumentError("form", f"must be one of {', '.join(GROUPINGS)}, not {form!r}")
    grouping = call.grouping
    check_dense("a", a, a, 3 if grouping.a_per_group else 2)
    check_dense("b", b, a, 3 if grouping.b_per_group else 2)
    if a.dtype not in (torch.bfloat16, torch.float16, FP8):
        raise ArgumentError("a", f"must be bfloat16, float16 or float8_e4m3fn, not {a.dtype}")
    if b.dtype != a.dtype:
        raise ArgumentError("b", f"must have a's dtype, {a.dtype}, not {b.dtype}")
    if b.shape[-2] != a.shape[-1]:
        raise ArgumentError(
            "b", f"has shape {tuple(b.shape)}, but needs {a.shape[-1]} rows to match a {tuple(a.shape)}"
        )
    if not grouping.is_dense:
        _check_groups(grouping, a, b, groups)
    is_shared = form == BATCHED.name and a.shape[0] == 1 and a.dtype != FP8
    if grouping.a_per_group and a.shape[0] != b.shape[0] and not is_shared:
        raise ArgumentError("b", f"must hold as many matrices as a, {a.shape[0]}, not {b.shape[0]}")
    if grouping.sums_batches and (a.dtype == FP8 or 2 * a.shape[0] * round_up(a.shape[2], SCALE_BLOCK) > LONGEST):
        raise ArgumentError("a", f"must have 16-bit elements, and at most {LONGEST // 2} terms for each sum")
    _check_scales(call)
    shape = result_shape(call)
    allowed = (torch.bfloat16, torch.float16, torch.float32) if a.dtype == FP8 else (a.dtype, torch.float32)
    choices = " or ".join(map(str, allowed))
    if out_dtype is not None and out_dtype not in allowed:
        raise ArgumentError("out_dtype", f"must be {choices}, not {out_dtype}")
    if out is not None:
        check_dense("out", out, a)
        if out.shape != shape:
            raise ArgumentError("out", f"must have shape {shape}, not {tuple(out.shape)}")
        if out.dtype not in (allowed if out_dtype is None else (out_dtype,)):
            raise ArgumentError("out", f"must be {out_dtype or choices}, not {out.dtype}")
        check_writable("out", out)
    if add is not None:
        check_dense("add", add, a)
        if add.dtype not in allowed:
            raise ArgumentError("add", f"must be {choices}, not {add.dtype}")
        check_broadcast("add", add, shape)
    _check_hints(expected_rows, alignment)
