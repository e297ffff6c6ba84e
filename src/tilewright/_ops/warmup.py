"""Fills the kernel cache ahead of time, on all cores and without a GPU.

Each public function is called on meta tensors, for which the runtime only collects the kernels of its plan. So the
choice of kernels is the very code that a real call runs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch

from tilewright._ir.integers import cdiv
from tilewright._kernels.mla_decode.config import PACKED
from tilewright._ops.attention import api as attention_api
from tilewright._ops.gemm import api as gemm_api
from tilewright._ops.indexer import api as indexer_api
from tilewright._ops.mla import api as mla_api
from tilewright._ops.mla_decode import api as mla_decode_api
from tilewright._ops.moe import api as moe_api
from tilewright._ops.moe.call import Layer, LayerBackward
from tilewright._ops.moe.torch_ops import layer_backward_op, layer_op
from tilewright._ops.quantize import api as quantize_api
from tilewright._runtime import cache
from tilewright._runtime.kernel import Kernel, collecting, compiled, is_cached
from tilewright._runtime.processes import cores, process_pool

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
_empty = partial(torch.empty, device="meta")

# The host sees only these three of a step. Each runs from its least to far beyond what fills the GPU.
_STEP_BATCHES = 1, 2, 16, 1024
_STEP_TOKENS = 1, 2, 4, 8, 16, 32, 64, 128, 8192
_STEP_CAPACITIES = 1, 8192, 1 << 20  # of a row of the page table, in tokens
_LAYER_TOKENS = sorted({round(2 ** (step / 4)) for step in range(65)})  # closer than any two changes of a tiling


def _matrices(*shape: int, dtype: torch.dtype, transposed: bool = False) -> torch.Tensor:
    *stack, rows, columns = shape
    return _empty(*stack, columns, rows, dtype=dtype).mT if transposed else _empty(shape, dtype=dtype)


def _ints(*shape: int) -> torch.Tensor:
    return _empty(shape, dtype=torch.int32)


def _scales(a: torch.Tensor, b: torch.Tensor, b_scales: str) -> dict[str, Any]:
    """Those of FP8 operands. Neither a's shape nor any stride chooses a kernel."""
    (*stack, _, n), runs = b.shape, cdiv(b.shape[-2], 128)
    shapes = {"block": (runs, cdiv(n, 128)), "column": (runs, n), "channel": (1, n)}
    return {"a_scale": _empty(1), "b_scale": _empty(*stack, *shapes[b_scales])} if a.dtype == E4M3 else {}


def matmul(
    m: int = 4096,
    n: int = 4096,
    k: int = 4096,
    layout: str = "nt",
    dtype: torch.dtype = BF16,
    fp32_out: bool = False,
    add: bool = False,
    batch: int = 0,
    b_scales: str = "block",
) -> None:
    stack = (batch,) if batch else ()
    a = _matrices(*stack, m, k, dtype=dtype, transposed=layout[0] == "t")
    b = _matrices(*stack, k, n, dtype=dtype, transposed=layout[1] == "t")
    out = _matrices(*stack, m, n, dtype=torch.float32 if fp32_out else BF16 if dtype == E4M3 else dtype)
    gemm_api.matmul(a, b, add=out if add else None, out=out, **_scales(a, b, b_scales))


def grouped_matmul(
    groups: int = 8,
    m: int = 16384,
    n: int = 4096,
    k: int = 4096,
    layout: str = "nt",
    dtype: torch.dtype = BF16,
    b_scales: str = "block",
) -> None:
    a = _matrices(m, k, dtype=dtype, transposed=layout[0] == "t")
    b = _matrices(groups, k, n, dtype=dtype, transposed=layout[1] == "t")
    gemm_api.grouped_matmul(a, b, _ints(groups), **_scales(a, b, b_scales))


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
    groups: int = 8,
    m: int = 4096,
    rows: int = 128,
    n: int = 4096,
    k: int = 4096,
    dtype: torch.dtype = BF16,
    b_scales: str = "block",
) -> None:
    a, b = _matrices(groups, m, k, dtype=dtype), _matrices(groups, k, n, dtype=dtype, transposed=True)
    gemm_api.masked_matmul(a, b, _ints(groups), expected_rows=rows, **_scales(a, b, b_scales))


def _gate_up(tokens: int, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """x, the matrices, and their scale if they are FP8. Then x is bfloat16."""
    scale = _empty((1,) * len(shape)) if dtype == E4M3 else None
    x = _empty(tokens, shape[-1], dtype=dtype if scale is None else BF16)
    return x, _empty(shape, dtype=dtype), scale


def _token_counts(tokens: int) -> Sequence[int]:
    return [tokens] if tokens else _LAYER_TOKENS


def moe(
    tokens: int = 0,
    experts: int = 128,
    topk: int = 8,
    d: int = 2048,
    f: int = 768,
    dtype: torch.dtype = BF16,
    gelu_tanh: bool = False,
    gpt_oss: bool = False,
    train: bool = False,
) -> None:
    """With no `tokens`, for any number of them. The activation is SiLU by default, and gpt-oss's has biases."""
    activation = "gpt_oss" if gpt_oss else "gelu_tanh" if gelu_tanh else "silu"
    for count, id_dtype in product(_token_counts(tokens), (torch.int32, torch.int64)):
        x, gate_up, scale = _gate_up(count, (experts, 2 * f, d), dtype)
        tensors = (
            x,
            gate_up,
            _empty(experts, d, f, dtype=dtype),
            _empty(count, topk, dtype=id_dtype),
            _empty(count, topk),
        )
        biases: dict[str, Any] = (
            {"gate_up_bias": x.new_empty(experts, 2 * f), "down_bias": x.new_empty(experts, d)} if gpt_oss else {}
        )
        call = Layer(*tensors, activation=activation, gate_up_scale=scale, down_scale=scale)._replace(**biases)
        kept = layer_op.call(call._replace(keeps_preactivation=train))[1]
        if train:
            layer_backward_op.call(LayerBackward(x, kept, *tensors, activation, None, False, True, True, True, gpt_oss))


def gated_linear(
    tokens: int = 0, d: int = 4096, f: int = 12288, dtype: torch.dtype = BF16, gelu_tanh: bool = False
) -> None:
    for count in _token_counts(tokens):
        x, gate_up, scale = _gate_up(count, (2 * f, d), dtype)
        moe_api.gated_linear(x, gate_up, activation="gelu_tanh" if gelu_tanh else "silu", gate_up_scale=scale)


def quantize(rows: int = 1, columns: int = 128, power_of_two: bool = False, dtype: torch.dtype = BF16) -> None:
    quantize_api.quantize(_empty(128, 128, dtype=dtype), block=(rows, columns), power_of_two=power_of_two)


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
    page: int = 0,
    window: int = 0,
    sink: bool = False,
    train: bool = False,
    dropout: bool = False,
    deterministic: bool = False,
) -> None:
    k_length = s_kv or s_q
    q, kv = _empty(b, s_q, h, d, dtype=dtype), _empty(b, page or k_length, h_kv or h, d, dtype=dtype)
    options = _window_and_sink(window, sink, h)
    if varlen:
        q, options["q_starts"] = q.flatten(0, 1), _ints(b + 1)
    if page:
        options |= {"page_table": _ints(b, cdiv(k_length, page)), "k_lengths": _ints(b)}
    elif varlen:
        kv, options["k_starts"] = kv.flatten(0, 1), _ints(b + 1)
    options |= {"causal": causal, "dropout": 0.5 * dropout, "deterministic": deterministic}
    attention_api.attention(q, kv, kv, return_lse=lse or train, **options)
    if train:
        _differentiate(attention_api.attention(q.requires_grad_(), kv, kv, **options), q)


def _differentiate(out: torch.Tensor, q: torch.Tensor) -> None:
    """The forward pass of `out` went through its operator, which collects no kernels on meta tensors."""
    with torch.autograd.set_multithreading_enabled(False):  # kernels are collected for one thread
        torch.autograd.grad(out, q, torch.empty_like(out))


def serving(
    h: int = 32,
    h_kv: int = 0,
    d: int = 128,
    d_v: int = 0,
    page: int = 16,
    window: int = 0,
    chunk: int = 0,
    sink: bool = False,
    softcap: bool = False,
    alibi: bool = False,
    dtype: torch.dtype = BF16,
    kv_dtype: torch.dtype | None = None,
    scales: bool = True,
    batch_invariant: bool = False,
) -> None:
    """Steps of a serving engine that between them take every kernel which any of its steps can."""
    k, v = (_empty(1, page, h_kv or h, size, dtype=kv_dtype or dtype) for size in (d, d_v or d))
    options = _window_and_sink(window, sink, h)
    options |= {"causal": True, "chunk": chunk or None, "batch_invariant": batch_invariant}
    options |= {"softcap": 1.0 if softcap else None, "alibi_slopes": _empty(h) if alibi else None}
    if scales and k.dtype == E4M3:
        options |= {"k_scale": _empty(1, 1), "v_scale": _empty(1, 1)}
    for batch, tokens, capacity in product(_STEP_BATCHES, _STEP_TOKENS, _STEP_CAPACITIES):
        q, table = _empty(tokens, h, d, dtype=dtype), _ints(batch, cdiv(capacity, page))
        sequences: dict[str, Any] = {"q_starts": _ints(batch + 1), "k_lengths": _ints(batch), "page_table": table}
        for hint in None, 1:
            attention_api.attention(q, k, v, max_q_length=hint, **sequences, **options)


def _window_and_sink(window: int, sink: bool, heads: int) -> dict[str, Any]:
    """A window counts the query's own token, as a model's `sliding_window` does."""
    return {"window": (window - 1, 0) if window else None, "sink": _empty(heads) if sink else None}


def index_scores(s_q: int = 4096, h: int = 64, d: int = 128, page: int = 0, dtype: torch.dtype = torch.float32) -> None:
    """`s_q` is the queries of one sequence, and `dtype` is the result's."""
    q, weights = _empty(s_q, h, d, dtype=torch.float8_e4m3fn), _empty(s_q, h)
    if page:
        k = _empty(1, page, 1, d + 4, dtype=torch.uint8)
        indexer_api.index_scores(q[None], k, weights, ends=_ints(1, s_q), page_table=_ints(1, 1), out_dtype=dtype)
    else:
        indexer_api.index_scores(q, _empty(1, d, dtype=q.dtype), weights, ends=_ints(s_q), out_dtype=dtype)


def top_indices(rows: int = 4096, width: int = 163840, dtype: torch.dtype = torch.float32) -> None:
    indexer_api.top_indices(_empty(rows, width, dtype=dtype), 1)


def sparse_attention(s_q: int = 4096, h: int = 128, d: int = 576, topk: int = 2048, train: bool = False) -> None:
    q, kv = _empty(s_q, h, d, dtype=BF16), _empty(_STEP_CAPACITIES[-1], 1, d, dtype=BF16)
    attend = partial(mla_api.sparse_attention, kv=kv, indices=_ints(s_q, 1, topk), scale=1.0)
    attend(q)
    if train:
        _differentiate(attend(q.requires_grad_())[0], q)


def latent_attention(
    h: int = 128, d: int = 576, page: int = 64, dtype: torch.dtype = BF16, kv_dtype: torch.dtype | None = None
) -> None:
    """No other size chooses a kernel."""
    q, pages = _empty(1, 1, h, d, dtype=dtype), _empty(1, page, 1, d, dtype=kv_dtype or dtype)
    mla_decode_api.latent_attention(q, pages, k_lengths=_ints(1), page_table=_ints(1, _STEP_CAPACITIES[1]))


def packed_sparse_attention(token_bytes: int = 656, extra: bool = False) -> None:
    """With `store_latent`. No other size chooses a kernel."""
    size = PACKED[token_bytes].head_dim if token_bytes in PACKED else 576  # the call says which sizes there are
    kv, indices = _empty(1, 64, 1, token_bytes, dtype=torch.uint8), _ints(1, 1, 2048)
    second: dict[str, Any] = {"extra_kv": kv, "extra_indices": indices} if extra else {}
    mla_api.sparse_attention(_empty(1, 64, size, dtype=BF16), kv, indices, scale=1.0, **second)
    for slots in _ints(1), _empty(1, dtype=torch.int64):
        mla_decode_api.store_latent(_empty(1, size, dtype=BF16), kv, slots)


# A new operation is one more function here. Its parameters, with their defaults, are what `tilewright warm` takes.
_PRODUCTS = matmul, grouped_matmul, k_grouped_matmul, masked_matmul, moe, gated_linear
_MLA = sparse_attention, packed_sparse_attention, latent_attention, index_scores, top_indices
OPERATORS: dict[str, Callable[..., None]] = {
    operator.__name__: operator for operator in (*_PRODUCTS, quantize, attention, serving, *_MLA)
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
