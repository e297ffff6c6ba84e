"""A launch in the simulator, prepared up to its addresses."""

import gc
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._ir.instructions.base import SimulatedMap
from tilewright._runtime.binding import Binding
from tilewright._runtime.formulas import symbol
from tilewright._runtime.simulation import Simulation, active_simulation
from tilewright._runtime.tensors import reach
from tilewright._simulator.machine import Launch, Simulator
from tilewright._simulator.memory import Span


def _live_objects() -> Iterator[Any]:
    yield from gc.get_objects()
    if gc.get_freeze_count():  # these are not listed. To freeze them again would leak all garbage made since.
        gc.unfreeze()
        yield from gc.get_objects()


def _live_tensor_at(address: int) -> Span | None:
    for thing in _live_objects():
        if type(thing) in (torch.Tensor, torch.nn.Parameter) and thing.is_cpu and thing.layout is torch.strided:
            try:
                storage = thing.untyped_storage()
                start = storage.data_ptr()
            except (RuntimeError, NotImplementedError):  # a tensor that only stands for one, as in a trace
                continue
            if start <= address < start + storage.nbytes():
                return Span("a tensor reached through a pointer", start, start + storage.nbytes(), written=True)
    return None


def _merged(spans: list[Span]) -> list[Span]:
    """Arguments that overlap become one span, so that races between them are seen."""
    result: list[Span] = []
    for span in sorted((span for span in spans if span.end > span.start), key=lambda span: span.start):
        if result and span.start < (last := result[-1]).end:
            result[-1] = Span(
                f"{last.name}` or `{span.name}", last.start, max(last.end, span.end), last.written or span.written
            )
        else:
            result.append(span)
    return result


class SimulatedPlan:
    """Call it with the address of each tensor or pointer parameter."""

    def __init__(self, binding: Binding, simulator: Simulator, args: Sequence[Any]) -> None:
        self._binding, self._simulator = binding, simulator
        pairs = zip(binding.interface.parameters, args, strict=True)
        self._extents = [
            reach(x) if parameter.kind == "tensor" else 0 for parameter, x in pairs if parameter.kind != "scalar"
        ]

    def __call__(self, *addresses: int) -> None:
        binding, kernel = self._binding, self._simulator.kernel
        binding.check_alignment(addresses)
        places = list(zip(binding.pointers, addresses, self._extents, strict=True))
        values = binding.values | {parameter.name: address for parameter, address, _ in places}
        arguments = {var: var.dtype.numpy.type(values[symbol(var)]) for var in kernel.arguments[len(binding.maps) :]}
        for var, (recipe, pointer, offset, sizes, strides) in zip(kernel.arguments, binding.maps, strict=False):
            address, box = addresses[pointer] + offset, tuple(recipe.box)
            arguments[var] = SimulatedMap(as_dtype(recipe.dtype), address, sizes, strides, box, recipe.swizzle)
        # A kernel that was handed raw addresses may write to any argument, and may touch more than those.
        is_free = kernel.program.follows_pointers
        spans = _merged([Span(x.name, start, start + size, x.written or is_free) for x, start, size in places])
        find_span = _live_tensor_at if is_free else lambda address: None
        simulation = active_simulation() or Simulation()
        simulation.launches.append(binding.interface.name)
        self._simulator.run(Launch(binding.grid, arguments, spans, find_span, simulation.sms, simulation.seed))
