"""GEMM with a 2:4 sparse left operand. It is expanded in registers, so it takes as long as a dense one."""

from typing import Any

from tilewright import language as T
from tilewright._ir.source import KernelError

_CODE_BITS = 4  # for each group: the places of its two kept halves or elements, two bits each


def group_size(dtype: T.DType | str) -> int:
    """Of so many neighbours along k, half are kept."""
    return 2 if T.dtype(dtype).bits == 32 else 4


def elements_per_word(a_dtype: T.DType | str, meta_dtype: T.DType | str) -> int:
    return T.dtype(meta_dtype).bits // _CODE_BITS * group_size(a_dtype)


@T.macro
def gemm_sp(
    A_sparse: T.Tile,
    E: T.Tile,
    B: T.Tile,
    C: T.Tile,
    transpose_A: bool = False,
    transpose_E: bool = False,
    transpose_B: bool = False,
    policy: T.GemmWarpPolicy = T.GemmWarpPolicy.Square,
    clear_accum: Any = False,
    **hints: Any,
) -> None:
    """`A_sparse` has the kept half of each row, and `E` says where those elements belong."""
    rows, kept = A_sparse.shape[::-1] if transpose_A else A_sparse.shape
    group, per_word = group_size(A_sparse.dtype), elements_per_word(A_sparse.dtype, E.dtype)
    words = rows, 2 * kept // per_word
    if tuple(E.shape[::-1] if transpose_E else E.shape) != words or 2 * kept % per_word:
        raise KernelError(f"`E` must have one word for every {per_word} of {rows} x {2 * kept} elements, not {E.shape}")
    dense = T.alloc_fragment((rows, 2 * kept), A_sparse.dtype)
    for i, k in T.Parallel(*dense.shape):
        word = E[k // per_word, i] if transpose_E else E[i, k // per_word]
        code, place = T.int32(word >> k % per_word // group * _CODE_BITS), k % group * (4 // group)
        is_first, is_second = code & 3 == place, (code >> 2 & 3 == place) & (group == 4)
        column = k // group * (group // 2) + T.int32(is_second & ~is_first)
        value = A_sparse[column, i] if transpose_A else A_sparse[i, column]
        dense[i, k] = value if is_first | is_second else T.cast(0, A_sparse.dtype)
    T.gemm(dense, B, C, transpose_B=transpose_B, policy=policy, clear_accum=clear_accum, **hints)
