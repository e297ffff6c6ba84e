"""What the operations ask of their arguments. Nothing here reads an address."""

from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from tilewright._kernels.mla.config import HEAD_DIM_V
from tilewright._kernels.mla_decode.config import PACKED, PANEL
from tilewright._ops.checks import check_optional, check_required, check_shape, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.mla_decode.call import E4M3, Dense, Sparse, Store, out_dtype
from tilewright._ops.mla_decode.packed import BYTE_DTYPES, format_of, scales_follow_page
from tilewright._runtime.tensors import VECTOR_BYTES, has_aligned_strides

HEAD_DIMS = (512, 576)
SCALES = (1e-30, 1e30)  # well inside float32, which the kernels compute in
MOST_ROWS = 1 << 30  # of a query tensor, or in one sequence: the kernels count them in int32
_BF16, _FP32, _INT32 = (torch.bfloat16,), (torch.float32,), (torch.int32,)


def check_rows(name: str, tensor: Tensor) -> None:
    if tensor.numel() and tensor.stride(-1) != 1:
        raise ArgumentError(name, f"must have a last stride of 1, not {tensor.stride(-1)}")
    if tensor.numel() and not has_aligned_strides(tensor):
        raise ArgumentError(name, f"must have rows on 16-byte boundaries, but its strides are {tensor.stride()}")


def check_cache_strides(name: str, cache: Tensor) -> None:
    if any(size > 1 and stride >= 1 << 31 for size, stride in zip(cache.shape, cache.stride(), strict=True)):
        raise ArgumentError(name, f"must have strides under 2**31, not {cache.stride()}")


def check_scale(scale: object) -> None:
    if not (isinstance(scale, Real | torch.SymFloat) and SCALES[0] <= scale <= SCALES[1]):  # type: ignore[operator]
        raise ArgumentError("scale", f"must be a positive number, from {SCALES[0]} to {SCALES[1]}, not {scale!r}")


def check_row_count(q: Tensor) -> None:
    if q.numel() // q.shape[-1] > MOST_ROWS:
        raise ArgumentError("q", f"must have at most {MOST_ROWS} rows, not the shape {list(q.shape)}")


class _Checker:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def rows(self, name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: int | str) -> Tensor:
        tensor = check_required(name, tensor, dtypes, self.device, *shape)
        check_rows(name, tensor)
        return tensor

    def cache(self, name: str, tensor: Tensor | None, dtypes: Sequence[torch.dtype], *shape: int | str) -> None:
        check_cache_strides(name, self.rows(name, tensor, dtypes, *shape))

    def packed(self, name: str, cache: Tensor | None, head_dim: int) -> None:
        cache = check_required(name, cache, BYTE_DTYPES, self.device, "pages", "page_size", 1, "bytes")
        pages, page_size, _, size = cache.shape
        sizes = [known for known, form in PACKED.items() if form.head_dim == head_dim]
        if size not in sizes:
            wanted = " or ".join(map(str, sizes))
            raise ArgumentError(name, f"must have {wanted} bytes a token for rows of {head_dim}, not {size}")
        if not page_size or pages * page_size >= 1 << 31:
            raise ArgumentError(name, f"must have 1 or more tokens a page and under 2**31 in all, not {cache.shape}")
        check_cache_strides(name, cache)
        if not scales_follow_page(format_of(cache)):
            self.rows(name, cache, BYTE_DTYPES, *cache.shape)
        elif pages and not cache[0].is_contiguous():
            raise ArgumentError(name, f"must have contiguous pages, but its strides are {cache.stride()}")
        elif pages > 1 and cache.stride(0) % VECTOR_BYTES:
            raise ArgumentError(name, f"must have pages on 16-byte boundaries, but its strides are {cache.stride()}")

    def results(self, call: Dense | Sparse) -> None:
        """And the arguments that shape them in both kinds of attention."""
        q = call.q
        check_row_count(q)
        check_optional("sink", call.sink, _FP32, self.device, q.shape[-2])
        if call.scale is not None or isinstance(call, Sparse):
            check_scale(call.scale)
        if call.out is not None:
            self.rows("out", call.out, (out_dtype(q),), *q.shape[:-1], HEAD_DIM_V)
            check_writable("out", call.out)


def _first(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype], *axes: str) -> _Checker:
    """The argument that sets the device and the size of a row."""
    expect = _Checker(check_tensor(name, tensor, dtypes).device)
    expect.rows(name, tensor, dtypes, *axes, "size")
    if tensor.shape[-1] not in HEAD_DIMS:
        raise ArgumentError(name, f"must have a last dimension of 512 or 576, not {tensor.shape[-1]}")
    return expect


def check_dense(call: Dense) -> None:
    q, cache, axes = call.q, call.cache, ("batch", "queries") if call.q_starts is None else ("total",)
    expect = _first("q", q, (torch.bfloat16, torch.float16, E4M3), *axes, "heads")
    heads, size = q.shape[-2:]
    cache_dtypes = (torch.bfloat16, E4M3) if q.dtype == torch.bfloat16 else (q.dtype,)
    expect.cache("cache", cache, cache_dtypes, "pages", "page_size", "kv_heads", size)
    if not cache.shape[2] or heads % cache.shape[2]:
        raise ArgumentError("cache", f"must have a number of heads that divides q's {heads}, not {cache.shape[2]}")
    if call.q_rotary is not None or call.cache_rotary is not None:
        check_shape("q", q, (*axes, "heads", HEAD_DIM_V))
        expect.rows("q_rotary", call.q_rotary, (q.dtype,), *q.shape[:-1], PANEL)
        expect.cache("cache_rotary", call.cache_rotary, (cache.dtype,), *cache.shape[:-1], PANEL)

    check_optional("q_starts", call.q_starts, _INT32, expect.device, "batch + 1")
    batch = q.shape[0] if call.q_starts is None else call.q_starts.shape[0] - 1
    if batch < 0:
        raise ArgumentError("q_starts", "must not be empty")
    check_optional("k_lengths", call.k_lengths, _INT32, expect.device, batch)
    check_optional("page_table", call.page_table, _INT32, expect.device, batch, "pages of a sequence")
    if call.page_table is None and cache.shape[0] < batch:
        raise ArgumentError("cache", f"must have a page for each of {batch} sequences, if there is no page table")
    for name, scale in ("q_scale", call.q_scale), ("cache_scale", call.cache_scale):
        if scale is not None and check_tensor(name, scale, _FP32, q.device).numel() != 1:
            raise ArgumentError(name, f"must have one element, not the shape {list(scale.shape)}")
        if scale is not None and cache.dtype != E4M3:
            raise ArgumentError(name, f"must be None unless the cache is {E4M3}")
    expect.results(call)


def check_sparse(call: Sparse) -> None:
    q = call.q
    expect = _first("q", q, _BF16, *(("batch", "queries") if call.batched else ("queries",)), "heads")
    parts = [("", call.kv, call.indices, call.lengths)]
    if any(x is not None for x in (call.extra_kv, call.extra_indices, call.extra_lengths)):
        parts.append(("extra_", call.extra_kv, call.extra_indices, call.extra_lengths))  # type: ignore[arg-type]
    for prefix, cache, indices, lengths in parts:
        expect.packed(f"{prefix}kv", cache, q.shape[-1])
        check_shape(f"{prefix}kv", cache, ("pages", "page_size", 1, call.kv.shape[-1]))
        check_required(
            f"{prefix}indices", indices, _INT32, expect.device, q.shape[0], q.shape[1] if call.batched else 1, "topk"
        )
        if indices.shape[-1] >= MOST_ROWS:
            raise ArgumentError(f"{prefix}indices", f"must have under {MOST_ROWS} slots a query")
        check_optional(f"{prefix}lengths", lengths, _INT32, expect.device, q.shape[0])
    expect.results(call)


def check_store(call: Store) -> None:
    expect = _first("rows", call.rows, _BF16, "tokens")
    expect.packed("cache", call.cache, call.rows.shape[-1])
    check_writable("cache", call.cache)
    check_required("slots", call.slots, (torch.int32, torch.int64), expect.device, call.rows.shape[0])
