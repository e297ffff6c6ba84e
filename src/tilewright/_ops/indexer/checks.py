"""What the indexer asks of its arguments. Nothing here reads an address."""

import torch
from torch import Tensor

from tilewright._kernels.indexer.config import BLOCK_N
from tilewright._ops.checks import check_optional, check_required, check_shape, check_tensor, check_writable
from tilewright._ops.errors import ArgumentError
from tilewright._ops.indexer.call import SCALE_BYTES, ScoresCall, TopKCall
from tilewright._runtime.tensors import VECTOR_BYTES

HEAD_DIMS = 32, 64, 128
MOST_HEADS = 256  # the columns of one `wgmma`
MOST_KEYS = 1 << 30  # so that no sum of two places overflows
MOST_PAIRS = 1 << 36  # of a query and a key. The scheduler counts their blocks in 32 bits.
SCORE_DTYPES = torch.float32, torch.bfloat16, torch.float16
INDEX = (torch.int32,)


def _check_size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt) or not 0 <= value <= MOST_KEYS:
        raise ArgumentError(name, f"must be an integer from 0 to {MOST_KEYS}, not {value!r}")


def _check_out(out: Tensor | None) -> None:
    if out is not None:
        check_writable("out", out)
        if out.stride(1) != 1 and out.shape[1] > 1 and out.numel():
            raise ArgumentError("out", f"must have a last stride of 1, not {out.stride(1)}")


def _check_cache(call: ScoresCall, token_bytes: int) -> None:
    check_required("k", call.k, (torch.uint8,), call.q.device, "pages", "page_size", 1, token_bytes)
    check_optional("page_table", call.page_table, INDEX, call.q.device, call.q.shape[0], "pages")
    pages, page_size = call.k.shape[:2]
    if page_size != BLOCK_N // 2 and (page_size % BLOCK_N or not page_size):
        raise ArgumentError("k", f"must have pages of 32 tokens or of a multiple of 64, not {page_size}")
    if pages and (call.k.stride(1) != token_bytes or call.k.stride(3) != 1):
        raise ArgumentError("k", f"must have contiguous pages, but its strides are {call.k.stride()}")
    if pages > 1 and call.k.stride(0) % VECTOR_BYTES:
        raise ArgumentError("k", f"must have pages on 16-byte boundaries, but they are {call.k.stride(0)} bytes apart")
    if call.k_scale is not None:
        raise ArgumentError("k_scale", "cannot be given with a page table: the cache holds its own scales")


def check_scores(call: ScoresCall) -> None:
    q = check_tensor("q", call.q, (torch.float8_e4m3fn,))
    check_shape("q", q, ("batch", "queries", "heads", "head_dim")[call.page_table is None :])
    *queries, heads, head_dim = q.shape
    if head_dim not in HEAD_DIMS or not 0 < heads <= MOST_HEADS:
        raise ArgumentError("q", f"must have 1 to {MOST_HEADS} heads of size 32, 64 or 128, not {heads} of {head_dim}")
    if call.page_table is None:
        check_required("k", call.k, (q.dtype,), q.device, "keys", head_dim)
        check_optional("k_scale", call.k_scale, (torch.float32,), q.device, call.keys)
    else:
        _check_cache(call, head_dim + SCALE_BYTES)
    check_required("weights", call.weights, (torch.float32,), q.device, call.rows, heads)
    check_required("ends", call.ends, INDEX, q.device, *queries)
    check_optional("starts", call.starts, INDEX, q.device, *queries)
    if call.keys > MOST_KEYS or call.rows * call.keys > MOST_PAIRS:
        problem = f"must give at most 2**30 keys, and 2**36 for all queries, not {call.keys} for each of {call.rows}"
        raise ArgumentError("k" if call.page_table is None else "page_table", problem)
    if call.width is not None:
        _check_size("width", call.width)
    if call.out_dtype not in (None, *SCORE_DTYPES):
        raise ArgumentError("out_dtype", f"must be float32, bfloat16 or float16, not {call.out_dtype}")
    dtypes = SCORE_DTYPES if call.out_dtype is None else (call.out_dtype,)
    check_optional("out", call.out, dtypes, q.device, call.rows, "width" if call.width is None else call.width)
    _check_out(call.out)


def check_topk(call: TopKCall) -> None:
    scores = check_tensor("scores", call.scores, SCORE_DTYPES)
    check_shape("scores", scores, ("rows", "width"))
    rows, width = scores.shape
    if width > MOST_KEYS:
        raise ArgumentError("scores", f"must have at most {MOST_KEYS} columns, not {width}")
    _check_size("count", call.topk)
    check_optional("starts", call.starts, INDEX, scores.device, rows)
    check_optional("ends", call.ends, INDEX, scores.device, rows)
    check_optional("page_table", call.page_table, INDEX, scores.device, "batch", "pages")
    if (call.page_table is None) != (call.page_size is None):
        raise ArgumentError("page_size", "must be given with `page_table`, and only with it")
    if call.page_table is not None:
        _check_size("page_size", call.page_size)
        if call.page_size == 0:
            raise ArgumentError("page_size", "must be positive, not 0")
        if rows and (not call.page_table.shape[0] or rows % call.page_table.shape[0]):
            raise ArgumentError("page_table", f"must have rows that divide {rows}, not {call.page_table.shape[0]}")
    check_optional("out", call.out, INDEX, scores.device, rows, call.topk)
    _check_out(call.out)
