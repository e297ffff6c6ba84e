"""`tilewright bench host`: what a small call costs on the host, and how long the first one takes."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import tilewright as tw
from tilewright._runtime.cache import CACHE_VARIABLE
from tilewright._tools.bench import attention, gemm, sparse
from tilewright._tools.bench.measure import working
from tilewright._tools.bench.rig import OURS, Calls, Rig
from tilewright._tools.bench.timing import HOST_BATCH, ROUNDS

_SIZE = 128
_STEP = 128  # elements between fresh addresses, which keeps them aligned as PyTorch's allocator does

_FIRST_CALL = """
import time, torch, tilewright as tw
a = torch.ones(1024, 1024, dtype=torch.bfloat16, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
tw.matmul(a, a.T)
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def _fixed_matmul(rig: Rig) -> Calls:
    a, b, out = (rig.randn(_SIZE, _SIZE) for _ in range(3))
    return {OURS: partial(tw.matmul, a, b, out=out), "torch": partial(torch.mm, a, b, out=out)}


def _fresh_matmul(rig: Rig, vary_rows: bool) -> Calls:
    """No call sees an address, or with `vary_rows` a size, that an earlier one saw."""
    count = ROUNDS * HOST_BATCH + 1
    pools = [rig.randn(count * (_STEP + _SIZE) + _SIZE**2) for _ in range(3)]

    def operands(i: int) -> list[torch.Tensor]:
        m = 1 + i * 7919 % count if vary_rows else _SIZE  # a prime stride mixes the sizes, and repeats none
        return [
            pool[i * _STEP :][: rows * _SIZE].view(rows, _SIZE) for pool, rows in zip(pools, (m, _SIZE, m), strict=True)
        ]

    def each_fresh(function: Callable[..., Any]) -> Callable[[], Any]:
        fresh = iter([operands(i) for i in range(count)])

        def call() -> None:
            a, b, out = next(fresh)
            function(a, b, out=out)

        return call

    return {OURS: each_fresh(tw.matmul), "torch": each_fresh(torch.mm)}


def _attention(rig: Rig) -> Calls:
    q = rig.randn(1, _SIZE, 8, 64)
    heads_first = q.transpose(1, 2)
    return {
        OURS: partial(tw.attention, q, q, q),
        "torch": partial(torch.nn.functional.scaled_dot_product_attention, heads_first, heads_first, heads_first),
    }


def _drop_in(peer: str, build: Callable[..., Any], *sizes: Any) -> Callable[[Rig], Calls]:
    def calls(rig: Rig) -> Calls:
        narrowed = replace(rig, peers=rig.peers & {peer})
        return {name: call for name, call in build(narrowed, *sizes).calls.items() if name in (OURS, peer)}

    return calls


CASES: dict[str, Callable[[Rig], Calls]] = {
    "tw.matmul(out=)": _fixed_matmul,
    "tw.matmul(out=), fresh addresses": partial(_fresh_matmul, vary_rows=False),
    "tw.matmul(out=), fresh addresses and sizes": partial(_fresh_matmul, vary_rows=True),
    "tw.attention": _attention,
    "bf16_gemm_nt": _drop_in("deepgemm", gemm.dense, _SIZE, _SIZE, _SIZE, "nt", torch.bfloat16, False),
    "m_grouped_bf16_gemm_nt_contiguous": _drop_in("deepgemm", gemm.m_contiguous, 2, _SIZE, _SIZE, _SIZE),
    "m_grouped_bf16_gemm_nt_masked": _drop_in("deepgemm", gemm.m_masked, 2, _SIZE, _SIZE, _SIZE),
    "k_grouped_bf16_gemm_tn_contiguous": _drop_in("deepgemm", gemm.k_grouped, 2, _SIZE, _SIZE, _SIZE),
    "flash_attn_func": _drop_in("fa3", attention.batched, 1, 8, _SIZE, _SIZE, 64),
    "flash_mla_sparse_fwd": _drop_in("flashmla", sparse.sparse, 4, 256, _SIZE, 64, 576),
}


def host_row(name: str, rig: Rig, timer: Callable[[Calls], dict[str, float]]) -> list[str]:
    """The call, our microseconds, the peer, its microseconds, and ours over its."""
    rig.left_out.clear()
    calls = {contender: call for contender, call in CASES[name](rig).items() if rig.admits(contender)}
    times = timer(working(calls, rig, lambda contender: calls[contender]()))
    ours = times.pop(OURS)
    beside = [cell for peer, us in times.items() for cell in (peer, f"{us:.1f}", f"{ours / us:.2f}")]
    return [name, f"{ours:.1f}", *beside]


def first_call_seconds() -> tuple[float, float]:
    """The first `tw.matmul` of a process, after its imports and CUDA's start: with an empty cache, and a filled one."""
    with tempfile.TemporaryDirectory() as cache:

        def seconds() -> float:
            environment = {**os.environ, CACHE_VARIABLE: cache}
            ended = subprocess.run([sys.executable, "-c", _FIRST_CALL], env=environment, capture_output=True, text=True)
            if ended.returncode:
                raise RuntimeError(ended.stderr.strip().rpartition("\n")[2])
            return float(ended.stdout.split()[-1])

        return seconds(), seconds()
