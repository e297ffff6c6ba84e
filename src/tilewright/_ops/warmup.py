"""Fills the kernel cache ahead of time, on all cores and without a GPU.

Each public function is called on meta tensors, for which the runtime only collects the kernels of its plan. So the
choice of kernels is the very code that a real call runs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch

from tilewright._ops.attention import api as attention_api
from tilewright._ops.gemm import api as gemm_api
from tilewright._ops.mla import api as mla_api
from tilewright._runtime import cache
from tilewright._runtime.kernel import Kernel, collecting, compiled, is_cached
from tilewright._runtime.processes import cores, process_pool

BF16 = torch.bfloat16
_empty = partial(torch.empty, device="meta")


def _matrices(*shape: int, dtype: torch.dtype, transposed: bool = False) -> torch.Tensor:
    *stack, rows, columns = shape
    return _empty(*stack, columns, rows, dtype=dtype).mT if transposed else _empty(shape, dtype=dtype)


def _ints(*shape: int) -> torch.Tensor:
    return _empty(shape, dtype=torch.int32)


def matmul(
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    layout: str = "nt",
    dtype: torch.dtype = BF16,
    fp32_out: bool = False,
    add: bool = False,
) -> None:
    a = _matrices(m, k, dtype=dtype, transposed=layout[0] == "t")
    b = _matrices(k, n, dtype=dtype, transposed=layout[1] == "t")
    out = _matrices(m, n, dtype=torch.float32 if fp32_out else dtype)
    gemm_api.matmul(a, b, add=out if add else None, out=out)


def grouped_matmul(
    groups: int = 8, m: int = 16384, n: int = 4096, k: int = 4096, layout: str = "nt", dtype: torch.dtype = BF16
) -> None:
    a = _matrices(m, k, dtype=dtype, transposed=layout[0] == "t")
    gemm_api.grouped_matmul(a, _matrices(groups, k, n, dtype=dtype, transposed=layout[1] == "t"), _ints(groups))


def k_grouped_matmul(
    groups: int = 8,
    m: int = 4096,
    n: int = 4096,
    k: int = 16384,
    dtype: torch.dtype = BF16,
    fp32_out: bool = True,
    add: bool = True,
) -> None:
    a, b = _matrices(m, k, dtype=dtype, transposed=True), _matrices(k, n, dtype=dtype)
    out = _matrices(groups, m, n, dtype=torch.float32 if fp32_out else dtype)
    gemm_api.grouped_matmul(a, b, _ints(groups), add=out if add else None, out=out)


def masked_matmul(
    groups: int = 8, m: int = 4096, rows: int = 128, n: int = 4096, k: int = 4096, dtype: torch.dtype = BF16
) -> None:
    a, b = _matrices(groups, m, k, dtype=dtype), _matrices(groups, k, n, dtype=dtype, transposed=True)
    gemm_api.masked_matmul(a, b, _ints(groups), expected_rows=rows)


def attention(
    b: int = 2,
    h: int = 16,
    h_kv: int = 0,
    s_q: int = 4096,
    s_kv: int = 0,
    d: int = 128,
    causal: bool = False,
    varlen: bool = False,
    lse: bool = False,
    dtype: torch.dtype = BF16,
) -> None:
    q, kv = _empty(b, s_q, h, d, dtype=dtype), _empty(b, s_kv or s_q, h_kv or h, d, dtype=dtype)
    if varlen:
        q, kv = q.flatten(0, 1), kv.flatten(0, 1)
    starts = _ints(b + 1) if varlen else None
    attention_api.attention(q, kv, kv, causal=causal, q_starts=starts, k_starts=starts, return_lse=lse)


def sparse_attention(s_q: int = 4096, h: int = 128, d: int = 576, topk: int = 2048) -> None:
    q, kv = _empty(s_q, h, d, dtype=BF16), _empty(topk, 1, d, dtype=BF16)
    mla_api.sparse_attention(q, kv, _ints(s_q, 1, topk), scale=1.0)


# A new operation is one more function here. Its parameters, with their defaults, are what `tilewright warm` takes.
OPERATORS: dict[str, Callable[..., None]] = {
    operator.__name__: operator
    for operator in (matmul, grouped_matmul, k_grouped_matmul, masked_matmul, attention, sparse_attention)
}


def kernels_for(calls: Iterable[Callable[[], object]]) -> list[Kernel]:
    """Each kernel that these calls, of public functions on meta tensors, would launch on an H100."""
    with collecting() as kernels:
        for call in calls:
            call()
    return list(dict.fromkeys(kernels))


def _compile(kernel: Kernel) -> None:
    compiled(kernel)


def compile_kernels(kernels: Sequence[Kernel], jobs: int | None = None) -> Iterator[None]:
    """Yields as each one is done, for a progress bar. By default there is a process for each core."""
    if len(kernels) <= 1 or jobs == 1:
        yield from map(_compile, kernels)
        return
    with process_pool(min(jobs or cores(), len(kernels))) as pool:
        yield from pool.map(_compile, kernels)


def require_cached(kernels: Sequence[Kernel]) -> None:
    """A call that cannot store its kernel only warns, but for warming that is failure."""
    if missing := [kernel for kernel in kernels if not is_cached(kernel)]:
        problem = f"{len(missing)} of {len(kernels)} kernels could not be stored in {cache.folder()}"
        raise RuntimeError(f"{problem}; is the disk full? {cache.CACHE_VARIABLE} chooses another folder")
