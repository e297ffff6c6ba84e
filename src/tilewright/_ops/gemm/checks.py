"""What a GEMM asks of its arguments. Nothing here reads an address."""

from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.gemm.grouping import GROUPINGS, Grouping
from tilewright._ops.checks import check_broadcast, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.call import Call, result_shape

LONGEST = 2**31 - 2**16  # tile corners are 32-bit


def _tensor(name: str, value: Any, like: Any, rank: int | None = None) -> None:
    if not isinstance(value, Tensor) or value.layout is not torch.strided:
        kind = f"one with layout {value.layout}" if isinstance(value, Tensor) else type(value).__name__
        raise ArgumentError(name, f"must be a dense tensor, not {kind}")
    if value.device != like.device:
        raise ArgumentError(name, f"is on {value.device}, but a is on {like.device}")
    if rank is not None and value.dim() != rank:
        raise ArgumentError(name, f"must be {rank}-D, not of shape {tuple(value.shape)}")
    if any(size > LONGEST for size in value.shape):
        raise ArgumentError(name, f"has shape {tuple(value.shape)}, and no axis may be longer than {LONGEST}")


def _check_groups(grouping: Grouping, a: Tensor, b: Tensor, groups: Any) -> None:
    name = grouping.table
    _tensor(name, groups, a, 1)
    if groups.dtype != torch.int32:
        raise ArgumentError(name, f"must be int32, not {groups.dtype}")
    wanted, per = (a.shape[0], "row of a") if grouping.labels_rows else (b.shape[0], "matrix of b")
    if grouping.b_per_group and groups.shape[0] != wanted:
        raise ArgumentError(name, f"must have {wanted} entries, one for each {per}, not {groups.shape[0]}")
    if grouping.is_masked and a.shape[0] != b.shape[0]:
        raise ArgumentError("b", f"must hold as many matrices as a, {a.shape[0]}, not {b.shape[0]}")


def _check_hints(expected_rows: Any, alignment: Any) -> None:
    if expected_rows is not None and (not isinstance(expected_rows, int | torch.SymInt) or expected_rows < 0):
        raise ArgumentError("expected_rows", f"must be an integer that is not negative, not {expected_rows!r}")
    if alignment != 1 and (alignment % 64 or not 0 < alignment <= 2**15):
        raise ArgumentError("alignment", f"must be a multiple of 64, not {alignment}")


def check(call: Call) -> None:
    a, b, form, groups, add, out, _, out_dtype, expected_rows, alignment = call
    if form not in GROUPINGS:
        raise ArgumentError("form", f"must be one of {', '.join(GROUPINGS)}, not {form!r}")
    grouping = call.grouping
    _tensor("a", a, a, 3 if grouping.is_masked else 2)
    _tensor("b", b, a, 3 if grouping.b_per_group else 2)
    if a.dtype not in (torch.bfloat16, torch.float16):
        raise ArgumentError("a", f"must be bfloat16 or float16, not {a.dtype}")
    if b.dtype != a.dtype:
        raise ArgumentError("b", f"must have a's dtype, {a.dtype}, not {b.dtype}")
    if b.shape[-2] != a.shape[-1]:
        raise ArgumentError(
            "b", f"has shape {tuple(b.shape)}, but needs {a.shape[-1]} rows to match a {tuple(a.shape)}"
        )
    if not grouping.is_dense:
        _check_groups(grouping, a, b, groups)
    shape = result_shape(call)
    allowed = a.dtype, torch.float32
    if out_dtype is not None and out_dtype not in allowed:
        raise ArgumentError("out_dtype", f"must be {a.dtype} or torch.float32, not {out_dtype}")
    if out is not None:
        _tensor("out", out, a)
        if out.shape != shape:
            raise ArgumentError("out", f"must have shape {shape}, not {tuple(out.shape)}")
        if out.dtype not in (allowed if out_dtype is None else (out_dtype,)):
            raise ArgumentError("out", f"must be {out_dtype or f'{a.dtype} or torch.float32'}, not {out.dtype}")
        check_writable("out", out)
    if add is not None:
        _tensor("add", add, a)
        if add.dtype not in allowed:
            raise ArgumentError("add", f"must be {a.dtype} or torch.float32, not {add.dtype}")
        check_broadcast("add", add, shape)
    _check_hints(expected_rows, alignment)
