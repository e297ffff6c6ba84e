"""`tilewright warm`: fill the kernel cache ahead of time, on all cores and without a GPU.

Each operator is called on meta tensors while the runtime only collects the kernels that it is asked for.
So the choice of kernels is the very code that a real call runs.
"""

import inspect
import math
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from tempfile import TemporaryFile
from typing import Annotated, Any

import torch
import typer

import tilewright as tw
from tilewright._cli.cache import describe_cache
from tilewright._cli.terminal import cores, counted, fail, progress, say
from tilewright._runtime import cache
from tilewright._runtime.kernel import Kernel, collecting, compiled

BF16 = torch.bfloat16
_DTYPES = {"bf16": BF16, "fp16": torch.float16, "fp32": torch.float32, "e4m3": torch.float8_e4m3fn}
_SWITCHES = {"false": False, "true": True}
_LAYOUTS = {name: name for name in ("nt", "nn", "tn", "tt")}
_MOST_CALLS = 1_000_000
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
    tw.matmul(a, b, add=out if add else None, out=out)


def grouped_matmul(
    groups: int = 8, m: int = 16384, n: int = 4096, k: int = 4096, layout: str = "nt", dtype: torch.dtype = BF16
) -> None:
    a = _matrices(m, k, dtype=dtype, transposed=layout[0] == "t")
    tw.grouped_matmul(a, _matrices(groups, k, n, dtype=dtype, transposed=layout[1] == "t"), _ints(groups))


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
    tw.grouped_matmul(a, b, _ints(groups), add=out if add else None, out=out)


def masked_matmul(
    groups: int = 8, m: int = 4096, rows: int = 128, n: int = 4096, k: int = 4096, dtype: torch.dtype = BF16
) -> None:
    a, b = _matrices(groups, m, k, dtype=dtype), _matrices(groups, k, n, dtype=dtype, transposed=True)
    tw.masked_matmul(a, b, _ints(groups), expected_rows=rows)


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
    tw.attention(q, kv, kv, causal=causal, q_starts=starts, k_starts=starts, return_lse=lse)


def sparse_attention(s_q: int = 4096, h: int = 128, d: int = 576, topk: int = 2048) -> None:
    q, kv = _empty(s_q, h, d, dtype=BF16), _empty(topk, 1, d, dtype=BF16)
    tw.sparse_attention(q, kv, _ints(s_q, 1, topk), scale=1.0)


OPERATORS: dict[str, Callable[..., None]] = {
    operator.__name__: operator
    for operator in (matmul, grouped_matmul, k_grouped_matmul, masked_matmul, attention, sparse_attention)
}

Request = tuple[str, dict[str, list[Any]]]  # an operator, and the values of those parameters that were given


def _defaults(operator: str) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(OPERATORS[operator]).parameters.items()}


def _choices(default: object) -> dict[str, Any] | None:
    """The words that a parameter takes, unless it is a size."""
    tables: dict[type, dict[str, Any]] = {bool: _SWITCHES, str: _LAYOUTS, torch.dtype: _DTYPES}
    return tables.get(type(default))


def _values(name: str, text: str, default: object) -> Sequence[Any]:
    if choices := _choices(default):
        if text.lower() not in choices:
            raise ValueError(f"{name} takes {', '.join(choices)}, not {text!r}")
        return [choices[text.lower()]]
    bounds = text.split(":")
    if len(bounds) <= 3 and all(bound.isdecimal() and 0 < int(bound) < 2**31 for bound in bounds):
        first, last, step = (*map(int, bounds if len(bounds) > 1 else bounds * 2), 1)[:3]
        if 0 < len(sizes := range(first, last + 1, step)) <= _MOST_CALLS:
            return sizes
    raise ValueError(
        f"{name} takes positive sizes, or rising ranges FIRST:LAST[:STEP] of up to a million, not {text!r}"
    )


def parse(words: Sequence[str]) -> list[Request]:
    requests: list[Request] = []
    for word in words or OPERATORS:
        name, equals, text = word.partition("=")
        if not equals or not requests:
            if word not in OPERATORS:
                raise ValueError(f"expected an operator, not {word!r}; choose from {', '.join(OPERATORS)}")
            requests.append((word, {}))
            continue
        operator, given = requests[-1]
        defaults = _defaults(operator)
        if name not in defaults:
            raise ValueError(f"{operator} has no parameter {name!r}; it takes {', '.join(defaults)}")
        given.setdefault(name, []).extend(x for part in text.split(",") for x in _values(name, part, defaults[name]))
        if math.prod(map(len, given.values())) > _MOST_CALLS:
            raise ValueError(
                f"{operator} has over {_MOST_CALLS:,} combinations; give a range a step, as in m=1:16384:16"
            )
    return requests


def _calls(requests: Sequence[Request]) -> Iterator[tuple[str, dict[str, Any]]]:
    for operator, given in requests:
        for values in product(*given.values()):
            yield operator, dict(zip(given, values, strict=True))


def kernels_for(requests: Sequence[Request]) -> list[Kernel]:
    with collecting() as kernels:
        for operator, sizes in progress(list(_calls(requests)), "Choosing kernels"):
            try:
                OPERATORS[operator](**sizes)
            except RuntimeError as error:
                spelled = " ".join(f"{name}={value}" for name, value in sizes.items())
                raise ValueError(f"{operator} {spelled}: {error}") from None
    return list(dict.fromkeys(kernels))


def _compile(kernel: Kernel) -> None:
    compiled(kernel)


def compile_kernels(kernels: Sequence[Kernel], jobs: int) -> None:
    if min(jobs, len(kernels)) <= 1:
        list(progress(map(_compile, kernels), "Compiling", len(kernels)))
        return
    with ProcessPoolExecutor(min(jobs, len(kernels)), multiprocessing.get_context("spawn")) as pool:
        list(progress(pool.map(_compile, kernels), "Compiling", len(kernels)))


def _require_writable_cache() -> None:
    try:
        cache.folder().mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=cache.folder()).close()
    except OSError as error:
        fail(f"cannot write to {cache.folder()} ({error.strerror}); set {cache.CACHE_VARIABLE} to another folder", 1)


def _usage(operator: str) -> str:
    def spelled(default: object) -> object:
        return next((word for word, value in (_choices(default) or {}).items() if value == default), default)

    return " ".join([operator, *(f"{name}={spelled(default)}" for name, default in _defaults(operator).items())])


def warm(
    words: Annotated[
        list[str] | None, typer.Argument(metavar="OPERATOR NAME=VALUES", help="Default: every operator.")
    ] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. Default: one for each core.")] = None,
) -> None:
    try:
        kernels = kernels_for(parse(words or []))
    except ValueError as error:
        fail(str(error))
    _require_writable_cache()
    before = set(cache.entries())
    try:
        compile_kernels(kernels, jobs or cores())
    except RuntimeError as error:
        fail(str(error), status=1)
    say(f"These calls use {counted(len(kernels), 'kernel')}, {len(set(cache.entries()) - before)} new to the cache.")
    say(describe_cache())


warm.__doc__ = "\n\n".join(
    [
        "Compile the kernels for chosen operators and sizes into the cache. It needs no GPU.",
        "Values are lists and ranges, and every combination is taken: "
        "tilewright warm matmul m=1:16384 n=4096,7168 attention d=64,128 causal=true,false",
        "The operators and their defaults, where h_kv=0 means h, and s_kv=0 means s_q:",
        *map(_usage, OPERATORS),
    ]
)
