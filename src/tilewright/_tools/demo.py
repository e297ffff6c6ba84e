"""The examples of `tilewright demo`: one call of each kind, beside what plain PyTorch does for it."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright._tools.bench.moe import layer_in_float32, sorted_experts
from tilewright._tools.bench.rig import OURS, Calls, Rig
from tilewright._tools.bench.timing import device_times
from tilewright._tools.bench.workload import worst_row_error
from tilewright._tools.examples import example
from tilewright._tools.testbed import pytorch_attention

_HEAD_DIM, _HEAD_DIM_V = 576, 512  # of MLA
_PAGE = 64


class Example(NamedTuple):
    flops: int
    inputs: list[Tensor]
    ours: Callable[..., Tensor]
    pytorch: Callable[..., Tensor]
    reference: Callable[..., Tensor] | None = None  # where `pytorch` takes no float32

    def error(self, result: Tensor) -> float:
        wide = (x.float() if x.is_floating_point() else x for x in self.inputs)
        return worst_row_error(result, (self.reference or self.pytorch)(*wide))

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
    return Example(2 * m * n * k, [rig.randn(m, k), rig.randn(n, k).T], tw.matmul, torch.mm)


def _fp8_matmul(rig: Rig, m: int, n: int, k: int) -> Example:
    """PyTorch multiplies the same numbers in bfloat16, which holds them exactly since the scales are powers of two."""
    a, a_scale = tw.quantize(rig.randn(m, k), power_of_two=True)
    b, b_scale = tw.quantize(rig.randn(n, k), block=(128, 128), power_of_two=True)
    left = a.float() * a_scale.repeat_interleave(128, 1)
    right = b.float() * b_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)

    def ours(*_: Tensor) -> Tensor:
        return tw.matmul(a, b.T, a_scale=a_scale, b_scale=b_scale.T)

    return Example(2 * m * n * k, [left.bfloat16(), right.bfloat16().T], ours, torch.mm)


def _attention(rig: Rig, heads: int, length: int, size: int) -> Example:
    inputs = [rig.randn(1, length, heads, size) for _ in range(3)]
    return Example(4 * heads * length**2 * size, inputs, tw.attention, pytorch_attention)


def _gradient(rig: Rig, heads: int, length: int, size: int) -> Example:
    """Both passes. The result is the gradient of q."""

    def through(attend: Callable[..., Tensor], dout: Tensor, *operands: Tensor) -> Tensor:
        leaves = [x.detach().requires_grad_() for x in operands]
        with torch.autograd.set_multithreading_enabled(False):  # kernels are collected for one thread
            return torch.autograd.grad(attend(*leaves), leaves, dout)[0]

    inputs = [rig.randn(1, length, heads, size) for _ in range(4)]
    functions = partial(through, tw.attention), partial(through, pytorch_attention)
    return Example(14 * heads * length**2 * size, inputs, *functions)


def _paged_step(rig: Rig, batch: int, kv_heads: int, keys: int) -> Example:
    """One new token for each sequence, with four query heads to a key head. PyTorch must gather the pages."""
    size, table = 128, rig.page_table([keys // _PAGE] * batch)

    def pytorch(q: Tensor, *caches: Tensor) -> Tensor:
        by_key_head = q.view(batch, kv_heads, 4, size).transpose(1, 2)
        return (
            pytorch_attention(by_key_head, *(x[table].flatten(1, 2) for x in caches)).transpose(1, 2).reshape(q.shape)
        )

    inputs = [rig.randn(batch, 1, 4 * kv_heads, size), *rig.randn(2, table.numel(), _PAGE, kv_heads, size)]
    return Example(16 * batch * kv_heads * keys * size, inputs, partial(tw.attention, page_table=table), pytorch)


def _over_rows(q: Tensor, rows: Tensor) -> Tensor:
    """This is timed, so unlike the benchmark's reference it stays in the type of its inputs."""
    return (q @ rows.mT * _HEAD_DIM**-0.5).softmax(-1) @ rows[..., :_HEAD_DIM_V]


def _latent_attention(rig: Rig, batch: int, heads: int, keys: int) -> Example:
    table = rig.page_table([keys // _PAGE] * batch)

    def pytorch(q: Tensor, cache: Tensor) -> Tensor:
        return _over_rows(q[:, 0], cache[table].flatten(1, 3))[:, None]

    inputs = [rig.randn(batch, 1, heads, _HEAD_DIM), rig.randn(table.numel(), _PAGE, 1, _HEAD_DIM)]
    flops = 2 * batch * heads * keys * (_HEAD_DIM + _HEAD_DIM_V)
    return Example(flops, inputs, partial(tw.latent_attention, page_table=table), pytorch)


def _sparse_attention(rig: Rig, queries: int, heads: int, topk: int) -> Example:
    indices = torch.randint(4 * topk, (queries, 1, topk), dtype=torch.int32, device=rig.device)
    return Example(
        2 * queries * heads * topk * (_HEAD_DIM + _HEAD_DIM_V),
        [rig.randn(queries, heads, _HEAD_DIM), rig.randn(4 * topk, 1, _HEAD_DIM)],
        lambda q, kv: tw.sparse_attention(q, kv, indices, scale=_HEAD_DIM**-0.5)[0],
        lambda q, kv: _over_rows(q, kv[indices[:, 0], 0]),
    )


def _experts(rig: Rig, tokens: int, experts: int, d: int, f: int) -> Example:
    weights, ids = rig.randn(tokens, experts, dtype=torch.float32).softmax(1).topk(2)
    inputs = [rig.randn(tokens, d), rig.randn(experts, 2 * f, d) / d**0.5, rig.randn(experts, d, f) / f**0.5]
    return Example(12 * tokens * d * f, [*inputs, ids, weights], tw.moe, sorted_experts, layer_in_float32)


def _own_kernel(rig: Rig, rows: int, columns: int) -> Example:
    x = rig.randn(rows, columns, dtype=torch.float16)
    return Example(5 * x.numel(), [x], example("2_softmax")["softmax"], partial(torch.softmax, dim=1))


class Recipe(NamedTuple):
    build: Callable[..., Example]
    names: str  # of the sizes
    on_gpu: tuple[int, ...]
    in_simulator: tuple[int, ...]
    is_library: bool = True

    def rehearse(self, device: torch.device) -> None:
        """On meta tensors, this lists the kernels that the GPU will need."""
        made = self.build(Rig(device), *self.on_gpu)
        made.ours(*made.inputs)


EXAMPLES = {
    "tw.matmul": Recipe(_matmul, "m n k", (4096, 7168, 4096), (128, 128, 256)),
    "tw.matmul in FP8": Recipe(_fp8_matmul, "m n k", (4096, 7168, 4096), (64, 128, 256)),
    "tw.attention": Recipe(_attention, "heads length size", (16, 8192, 128), (1, 128, 64)),
    "its gradient": Recipe(_gradient, "heads length size", (16, 8192, 128), (1, 128, 64)),
    "a paged step": Recipe(_paged_step, "batch kv_heads keys", (64, 8, 4096), (2, 1, 128)),
    "tw.latent_attention": Recipe(_latent_attention, "batch heads keys", (64, 128, 4096), (1, 16, 128)),
    "tw.sparse_attention": Recipe(_sparse_attention, "queries heads topk", (1056, 128, 2048), (1, 16, 64)),
    "tw.moe": Recipe(_experts, "tokens experts d f", (8192, 32, 2048, 1024), (8, 3, 64, 64)),
    "a user's softmax": Recipe(_own_kernel, "rows columns", (4096, 8192), (4, 512), is_library=False),
}
