"""`tilewright demo`: the three kernels beside PyTorch, on a Hopper GPU or else in the simulator."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from rich import box
from rich.table import Column, Table
from torch import Tensor

import tilewright as tw
from tilewright._cli.terminal import fail, hopper, progress, say
from tilewright._ir.source import SimulationError
from tilewright._tools.bench.rig import OURS, Rig
from tilewright._tools.bench.timing import device_times
from tilewright._tools.bench.workload import TOLERANCES, worst_row_error
from tilewright._tools.testbed import pytorch_attention

_KEY_SIZE, _VALUE_SIZE = 576, 512


class Example(NamedTuple):
    sizes: str
    flops: int
    inputs: list[Tensor]
    ours: Callable[..., Tensor]
    pytorch: Callable[..., Tensor]

    def error(self, result: Tensor) -> float:
        return worst_row_error(result, self.pytorch(*(x.float() if x.is_floating_point() else x for x in self.inputs)))


def _matmul(rig: Rig, m: int, n: int, k: int) -> Example:
    return Example(f"m={m} n={n} k={k}", 2 * m * n * k, [rig.randn(m, k), rig.randn(n, k).T], tw.matmul, torch.mm)


def _attention(rig: Rig, heads: int, length: int, size: int) -> Example:
    inputs = [rig.randn(1, length, heads, size) for _ in range(3)]
    return Example(f"{heads=} {length=} {size=}", 4 * heads * length**2 * size, inputs, tw.attention, pytorch_attention)


def _sparse_attention(rig: Rig, queries: int, heads: int, topk: int) -> Example:
    scale = _KEY_SIZE**-0.5

    def ours(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        return tw.sparse_attention(q, kv, indices, scale=scale)[0]

    def pytorch(q: Tensor, kv: Tensor, indices: Tensor) -> Tensor:
        rows = kv[indices[:, 0], 0]
        return (q @ rows.mT * scale).softmax(-1) @ rows[..., :_VALUE_SIZE]

    indices = torch.randint(4 * topk, (queries, 1, topk), dtype=torch.int32, device=rig.device)
    inputs = [rig.randn(queries, heads, _KEY_SIZE), rig.randn(4 * topk, 1, _KEY_SIZE), indices]
    flops = 2 * queries * heads * topk * (_KEY_SIZE + _VALUE_SIZE)
    return Example(f"{queries=} {heads=} {topk=}", flops, inputs, ours, pytorch)


# Each function's example, with its sizes on a GPU and in the simulator.
_EXAMPLES = {
    "tw.matmul": (_matmul, (4096, 7168, 4096), (256, 256, 256)),
    "tw.attention": (_attention, (16, 8192, 128), (2, 256, 64)),
    "tw.sparse_attention": (_sparse_attention, (1056, 128, 2048), (4, 64, 128)),
}


def _on_gpu(example: Example) -> tuple[Tensor, list[str]]:
    calls = {OURS: partial(example.ours, *example.inputs), "pytorch": partial(example.pytorch, *example.inputs)}
    result, _ = (call() for call in calls.values())
    times = device_times(dict(calls))
    speeds = [f"{example.flops / times[name] / 1e6:.0f}" for name in calls]
    return result, [*speeds, f"{times['pytorch'] / times[OURS]:.2f}x"]


def _in_simulator(example: Example) -> tuple[Tensor, list[str]]:
    start = time.perf_counter()
    with tw.simulate() as simulation:
        result = example.ours(*example.inputs)
    return result, [", ".join(simulation.launches), f"{time.perf_counter() - start:.1f} s"]


def _show_race() -> None:
    from tilewright._tools.racy_kernel import STEPS, WIDTH, copy_rows

    say("The simulator checks every access. Here is its report on a kernel that we broke on purpose:\n")
    try:
        tw.compile(copy_rows)(*torch.zeros(2, STEPS, WIDTH))
    except SimulationError as report:
        say(str(report))
    else:
        fail("the simulator missed the race", status=1)


def demo() -> None:
    """Run the GEMM, attention and sparse attention kernels, and check them against PyTorch.

    On a Hopper GPU this shows their speed beside PyTorch's. Elsewhere they run in the simulator, at small sizes.
    """
    gpu = hopper()
    if gpu:
        say(f"Running our kernels in bfloat16 on {torch.cuda.get_device_name(gpu)}. The first run compiles them.")
        columns = [Column(name, justify="right") for name in ("TFLOP/s", "PyTorch's", "speed-up")]
    else:
        say("No Hopper GPU was found, so our kernels run in the simulator, in bfloat16 and at small sizes.")
        columns = [Column("kernel", overflow="fold"), Column("took", justify="right")]
    caption = "error: of the worst row, relative to PyTorch in float32"
    table = Table(Column("function", no_wrap=True), "sizes", *columns, "error", box=box.SIMPLE_HEAD, caption=caption)
    torch.manual_seed(0)
    wrong = []
    for name, (build, large, small) in progress(_EXAMPLES.items(), "Running"):
        example = build(Rig(gpu or torch.device("cpu")), *(large if gpu else small))
        try:
            result, cells = _on_gpu(example) if gpu else _in_simulator(example)
        except RuntimeError as error:  # such as a missing NVRTC, whose message says what to install
            fail(f"{name} failed: {error}", status=1)
        distance = example.error(result)
        if not distance <= TOLERANCES[result.dtype]:
            wrong.append(name)
        table.add_row(name, example.sizes, *cells, f"{distance:.1e} {'WRONG' if name in wrong else 'ok'}")
    say(table)
    if wrong:
        fail(f"wrong results from {', '.join(wrong)}", status=1)
    if not gpu:
        say()
        _show_race()
