"""Dense products by cuBLASLt, never by our kernels: they are the baseline that DeepGEMM's users measure against."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilewright._ops.errors import ArgumentError
from tilewright.compat.deep_gemm._operands import BF16, E4M3, dense
from tilewright.compat.deep_gemm._settings import get_num_sms

_WORKSPACE_BYTES = 32 << 20
_CUDA_TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28}  # cudaDataType
_COMPUTE_32F = 68  # cublasComputeType_t
_FULL_ALIGNMENT = 256  # what the heuristic assumes of an address unless told


def cublaslt_gemm_nt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """d[m, n] = a[m, k] @ b[n, k].T + c. It also takes E4M3 operands, without scales."""
    cublaslt_product(*dense("nt", a, b, d, c, BF16 + E4M3))


def cublaslt_gemm_nn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """d[m, n] = a[m, k] @ b[k, n] + c"""
    cublaslt_product(*dense("nn", a, b, d, c))


def cublaslt_gemm_tn(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """d[m, n] = a[k, m].T @ b[k, n] + c"""
    cublaslt_product(*dense("tn", a, b, d, c))


def cublaslt_gemm_tt(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None) -> None:
    """d[m, n] = a[k, m].T @ b[n, k].T + c"""
    cublaslt_product(*dense("tt", a, b, d, c))


def cublaslt_product(a: Tensor, b: Tensor, d: Tensor, c: Tensor | None) -> None:
    """d = a @ b + c, for matrices or equal stacks of them."""
    for name, tensor in ("b", b), ("d", d), ("c", c):
        if tensor is not None and tensor.device != a.device:
            raise ArgumentError(name, f"must be on {a.device} as a is, not on {tensor.device}")
    if not a.is_cuda or a.numel() == 0 or d.numel() == 0:
        d.copy_(a.float() @ b.float() + (0 if c is None else c))
        return
    if c is not None and (c.data_ptr(), c.stride()) != (d.data_ptr(), d.stride()):
        d.copy_(c)
    with torch.cuda.device(a.device):
        # cuBLASLt's matrices are column-major, so it computes d.T = b.T @ a.T.
        _multiply(b.mT, a.mT, d.mT, accumulate=c is not None)


@cache
def _bindings() -> Any:
    try:
        from nvmath.bindings import cublasLt
    except ImportError as error:
        raise RuntimeError("cublaslt_gemm_* needs NVIDIA's bindings of cuBLASLt: pip install nvmath-python") from error
    return cublasLt


@cache
def _handle(device: torch.device) -> int:
    return _bindings().create()


def _is_column_major(matrix: Tensor) -> bool:
    rows = matrix.size(-2)
    return (matrix.stride(-2) == 1 or rows == 1) and (matrix.stride(-1) >= rows or matrix.size(-1) == 1)


def _layout(stored: Tensor, cleanup: ExitStack) -> int:
    lt = _bindings()
    rows, columns = stored.shape[-2:]
    layout = lt.matrix_layout_create(_CUDA_TYPES[stored.dtype], rows, columns, max(stored.stride(-1), rows))
    cleanup.callback(lt.matrix_layout_destroy, layout)
    if stored.dim() == 3:
        values = {"BATCH_COUNT": ctypes.c_int32(len(stored)), "STRIDED_BATCH_OFFSET": ctypes.c_int64(stored.stride(0))}
        for name, value in values.items():
            _set(lt.matrix_layout_set_attribute, layout, lt.MatrixLayoutAttribute[name], value)
    return layout


def _set(setter: Callable[..., None], target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _operation(transposed: list[bool], cleanup: ExitStack) -> int:
    lt = _bindings()
    operation = lt.matmul_desc_create(_COMPUTE_32F, _CUDA_TYPES[torch.float32])
    cleanup.callback(lt.matmul_desc_destroy, operation)
    for name, value in {"TRANSA": transposed[0], "TRANSB": transposed[1], "SM_COUNT_TARGET": get_num_sms()}.items():
        _set(lt.matmul_desc_set_attribute, operation, lt.MatmulDescAttribute[name], ctypes.c_int32(value))
    return operation


def _preference(matrices: list[Tensor], cleanup: ExitStack) -> int:
    lt = _bindings()
    preference = lt.matmul_preference_create()
    cleanup.callback(lt.matmul_preference_destroy, preference)
    values: dict[str, Any] = {
        "MAX_WORKSPACE_BYTES": ctypes.c_uint64(_WORKSPACE_BYTES),
        "REDUCTION_SCHEME_MASK": ctypes.c_uint32(lt.ReductionScheme.COMPUTE_TYPE),  # split-K sums stay in FP32
    }
    for letter, matrix in zip("ABCD", matrices, strict=True):
        address = matrix.data_ptr() | _FULL_ALIGNMENT
        values[f"MIN_ALIGNMENT_{letter}_BYTES"] = ctypes.c_uint32(address & -address)
    for name, value in values.items():
        _set(lt.matmul_preference_set_attribute, preference, lt.MatmulPreferenceAttribute[name], value)
    return preference


def _multiply(left: Tensor, right: Tensor, out: Tensor, accumulate: bool) -> None:
    lt, handle = _bindings(), _handle(out.device)
    left, right = (x if _is_column_major(x) or _is_column_major(x.mT) else x.contiguous() for x in (left, right))
    transposed = [not _is_column_major(x) for x in (left, right)]
    stored = [left.mT if transposed[0] else left, right.mT if transposed[1] else right, out, out]
    with ExitStack() as cleanup:
        operation, preference = _operation(transposed, cleanup), _preference(stored, cleanup)
        layouts = [_layout(matrix, cleanup) for matrix in stored]
        # A cublasLtMatmulHeuristicResult_t, whose first field is the algorithm.
        choice, found = (ctypes.c_uint64 * 12)(), ctypes.c_int32()
        lt.matmul_algo_get_heuristic(
            handle, operation, *layouts, preference, 1, ctypes.addressof(choice), ctypes.addressof(found)
        )
        if not found.value:
            raise RuntimeError("cuBLASLt has no kernel for these sizes and strides")
        workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=out.device)
        alpha, beta = ctypes.c_float(1), ctypes.c_float(accumulate)
        a, b, c, d = ((matrix.data_ptr(), layout) for matrix, layout in zip(stored, layouts, strict=True))
        lt.matmul(
            handle,
            operation,
            ctypes.addressof(alpha),
            *a,
            *b,
            ctypes.addressof(beta),
            *c,
            *d,
            ctypes.addressof(choice),
            workspace.data_ptr(),
            _WORKSPACE_BYTES,
            torch.cuda.current_stream().cuda_stream,
        )
