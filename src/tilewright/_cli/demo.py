"""`tilewright demo`: the three kernels beside PyTorch, on a Hopper GPU or else in the simulator."""

import torch
from rich import box
from rich.table import Column, Table

import tilewright as tw
from tilewright._cli.terminal import fail, progress, say
from tilewright._tools.bench.rig import Rig
from tilewright._tools.bench.workload import TOLERANCES
from tilewright._tools.demo import EXAMPLES, Example
from tilewright._tools.testbed import hopper


def _on_gpu(example: Example) -> tuple[torch.Tensor, list[str]]:
    result, ours, pytorch = example.on_gpu()
    speeds = [f"{example.flops / microseconds / 1e6:.0f}" for microseconds in (ours, pytorch)]
    return result, [*speeds, f"{pytorch / ours:.2f}x"]


def _in_simulator(example: Example) -> tuple[torch.Tensor, list[str]]:
    result, kernels, seconds = example.in_simulator()
    return result, [", ".join(kernels), f"{seconds:.1f} s"]


def _show_race() -> None:
    from tilewright._tools.racy_kernel import STEPS, WIDTH, copy_rows

    say("The simulator checks every access. Here is its report on a kernel that we broke on purpose:\n")
    try:
        tw.compile(copy_rows)(*torch.zeros(2, STEPS, WIDTH))
    except tw.SimulationError as report:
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
    for name, (build, large, small) in progress(EXAMPLES.items(), "Running"):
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
