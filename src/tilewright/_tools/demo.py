"""The examples of `tilewright demo`: each of the three kernels beside PyTorch."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright._tools.bench.rig import OURS, Calls, Rig
from tilewright._tools.bench.timing import device_times
from tilewright._tools.bench.workload import worst_row_error
from tilewright._tools.testbed import pytorch_attention

_HEAD_DIM, _HEAD_DIM_V = 576, 512


class Example(NamedTuple):
    sizes: str
    flops: int
    inputs: list[Tensor]
    ours: Callable[..., Tensor]
    pytorch: Callable[..., Tensor]

    def error(self, result: Tensor) -> float:
        return worst_row_error(result, self.pytorch(*(x.float() if x.is_floating_point() else x for x in self.inputs)))

    def on_gpu(self) -> tuple[Tensor, float, float]:
        """Our result, our microseconds, and PyTorch's."""
        calls: Calls = {OURS: partial(self.ours, *self.inputs), "pytorch": partial(self.pytorch, *self.inputs)}
        result, _ = (call() for call in calls.values())
        times = device_times(calls)
        return result, times[OURS], times["pytorch"]

    def in_simulator(self) -> tuple[Tensor, list[str], float]:
        """Our result, the kernels that ran, and the seconds that it took."""
        start = time.perf_counter()
        with tw.simulate() as simulation:
            result = self.ours(*self.inputs)
        return result, simulation.launches, time.perf_counter() - start


def _matmul(rig: Rig, m: int, n: int, k: int) -> Example:
    return Example(f"m={m} n={n} k={k}", 2 * m * n * k, [rig.randn(m, k), rig.randn(n, k).T], tw.matmul, torch.mm)


def _attention(rig: Rig, heads: int, length: int, head_dim: int) -> Example:
    inputs = [rig.randn(1, length, heads, head_dim) for _ in range(3)]
    return Example(
        f"{heads=} {length=} {head_dim=}", 4 * heads * length**2 * head_dim, inputs, tw.attention, pytorch_attention
    )


def _sparse_attention(rig: Rig, queries: int, heads: int, topk: int) -> Example:
    scale = _HEAD_DIM**-0.5

    def ours(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        return tw.sparse_attention(q, kv, indices, scale=scale)[0]

    def pytorch(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        rows = kv[indices[:, 0], 0]
        return (q @ rows.mT * scale).softmax(-1) @ rows[..., :_HEAD_DIM_V]

    indices = torch.randint(4 * topk, (queries, 1, topk), dtype=torch.int32, device=rig.device)
    inputs = [rig.randn(queries, heads, _HEAD_DIM), rig.randn(4 * topk, 1, _HEAD_DIM), indices]
    flops = 2 * queries * heads * topk * (_HEAD_DIM + _HEAD_DIM_V)
    return Example(f"{queries=} {heads=} {topk=}", flops, inputs, ours, pytorch)


# Each function's example, with its sizes on a GPU and in the simulator.
EXAMPLES = {
    "tw.matmul": (_matmul, (4096, 7168, 4096), (256, 256, 256)),
    "tw.attention": (_attention, (16, 8192, 128), (2, 256, 64)),
    "tw.sparse_attention": (_sparse_attention, (1056, 128, 2048), (4, 64, 128)),
}
