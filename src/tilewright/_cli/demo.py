"""`tilewright demo`: one call of each kind beside PyTorch, on a Hopper GPU or else in the simulator."""

import torch
from rich import box
from rich.table import Column, Table

import tilewright as tw
from tilewright._cli.terminal import fail, progress, say
from tilewright._tools.bench.rig import Rig
from tilewright._tools.bench.workload import TOLERANCES
from tilewright._tools.demo import EXAMPLES, Example
from tilewright._tools.testbed import Testbed, hopper


def _on_gpu(example: Example) -> tuple[torch.Tensor, list[str]]:
    result, ours, pytorch = example.on_gpu()
    return result, [f"{ours:.0f}", f"{example.flops / ours / 1e6:.0f}", f"{pytorch / ours:.2f}x"]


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
    """Run one call of each kind, from a product to a kernel of your own, and check it against PyTorch.

    On a Hopper GPU this shows their speed beside PyTorch's. Elsewhere they run in the simulator, at small sizes.
    """
    gpu = hopper()
    if gpu:
        say(f"Running our kernels on {torch.cuda.get_device_name(gpu)}. The first run compiles them.")
        columns = [Column(name, justify="right") for name in ("µs", "TFLOP/s", "speed-up")]
        ahead = [recipe.rehearse for recipe in EXAMPLES.values() if recipe.is_library]
        list(progress(Testbed().compile_ahead(ahead), "Compiling"))
    else:
        say("No Hopper GPU was found, so our kernels run in the simulator, at small sizes.")
        columns = [Column("kernels", overflow="fold"), Column("took", justify="right")]
    caption = "error: of the worst row, relative to PyTorch in float32"
    if gpu:
        caption += "\nspeed-up: over plain PyTorch in 16 bits; `tilewright bench` compares with the fastest libraries"
    table = Table(
        Column("call", no_wrap=True),
        "sizes",
        *columns,
        Column("error", no_wrap=True),
        box=box.SIMPLE_HEAD,
        caption=caption,
    )
    torch.manual_seed(0)
    wrong = []
    for name, recipe in progress(EXAMPLES.items(), "Running"):
        sizes = dict(zip(recipe.names.split(), recipe.on_gpu if gpu else recipe.in_simulator, strict=True))
        try:
            example = recipe.build(Rig(gpu or torch.device("cpu")), **sizes)
            result, cells = _on_gpu(example) if gpu else _in_simulator(example)
        except RuntimeError as error:  # such as a missing NVRTC, whose message says what to install
            fail(f"{name} failed: {error}", status=1)
        distance = example.error(result)
        if not distance <= TOLERANCES[result.dtype]:
            wrong.append(name)
        label = " ".join(f"{key}={size}" for key, size in sizes.items())
        table.add_row(name, label, *cells, f"{distance:.1e} {'WRONG' if name in wrong else 'ok'}")
    say(table)
    if wrong:
        fail(f"wrong results from {', '.join(wrong)}", status=1)
    if not gpu:
        say()
        _show_race()
