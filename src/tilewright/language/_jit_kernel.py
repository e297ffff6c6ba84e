"""A user's kernel: it allocates its outputs, remembers its plans, and may consist of several launches."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from tilewright._compiler.normalize.specialize_alignment import wanted_multiples, with_multiples, without_parameters
from tilewright._ir.dtypes import float4_e2m1fn_x2
from tilewright._ir.program import Program
from tilewright._ir.target import HOPPER
from tilewright._runtime.binding import read_arguments
from tilewright._runtime.formulas import calculate, symbol
from tilewright._runtime.in_place import Pair, overlapping, pairs_to_watch
from tilewright._runtime.interface import Parameter
from tilewright._runtime.kernel import Kernel, Plan, device_of, load, plan
from tilewright._runtime.recent import Recent
from tilewright._runtime.served import served
from tilewright._runtime.simulation import active_simulation
from tilewright.language._profiler import Profiler, TensorSupplyType

_REMEMBERED = 256  # kinds of call
_Output = tuple[list[int], list[int], torch.dtype, torch.device]


def _address(argument: Any) -> int:
    """0 for what is neither a tensor nor an address, which the checks of the call then report."""
    return argument.data_ptr() if isinstance(argument, torch.Tensor) else argument if type(argument) is int else 0


def _as_float4(argument: Any, parameter: Parameter) -> Any:
    """Many programs keep pairs of FP4 in tensors of plain bytes."""
    holds_bytes = isinstance(argument, torch.Tensor) and argument.dtype in (torch.int8, torch.uint8)
    return argument.view(torch.float4_e2m1fn_x2) if holds_bytes and parameter.dtype == float4_e2m1fn_x2 else argument


class JITKernel(Kernel):
    """Call it with the parameters in order, less its outputs, which it returns."""

    config: dict[str, Any] | None = None  # these three are set by tuning
    latency: float | None = None
    ref_latency: float | None = None

    def __init__(self, programs: Sequence[Program], out_idx: Sequence[int]) -> None:
        super().__init__(lambda: programs[0])
        self.prim_func, self.out_idx = programs[0], list(out_idx)
        self._launches: list[Kernel] = [self, *map(Kernel.of, programs[1:])]
        self._programs, self._multiples = programs, [wanted_multiples(program) for program in programs]
        self._has_aligned_form = any(self._multiples)
        written = {p.name for launch in self._launches for p in launch._interface.parameters if p.written}
        self.parameters = [p._replace(written=p.name in written) for p in self._interface.parameters]
        spaces = programs[0].workspaces  # they are the last parameters
        self._zeroed = [at for at, space in enumerate(spaces, len(self.parameters) - len(spaces)) if space.is_zeroed]
        self._allocated = sorted({*out_idx, *range(len(self.parameters) - len(spaces), len(self.parameters))})
        self.input_parameters = [p for index, p in enumerate(self.parameters) if index not in self._allocated]
        self._takes_float4 = any(parameter.dtype == float4_e2m1fn_x2 for parameter in self.input_parameters)
        self._without_some: dict[frozenset[str], JITKernel] = {}
        self.input_names = [parameter.name for parameter in self.input_parameters]
        self._addressed = [index for index, p in enumerate(self.parameters) if p.kind != "scalar"]
        self._calls: Recent[tuple[Any, ...], tuple[list[_Output], list[Plan], list[Pair]]] = Recent(_REMEMBERED)
        self._in_place_launches: dict[tuple[frozenset[str], Kernel], Kernel] = {}
        self._in_place_plans: Recent[tuple[Any, ...], list[Plan]] = Recent(_REMEMBERED)

    @functools.cached_property
    def _aligned_launches(self) -> list[Kernel]:
        """Those for calls whose rows are whole chunks of 16 bytes."""
        forms = zip(self._launches, self._programs, self._multiples, strict=True)
        return [Kernel(functools.partial(with_multiples, x, known)) if known else plain for plain, x, known in forms]

    def _launches_for(self, args: Sequence[Any]) -> list[Kernel]:
        values = read_arguments(self._interface.name, self.parameters, args)[0]
        whole = all(values.get(symbol(var), 0) % n == 0 for known in self._multiples for var, n in known.items())
        return self._aligned_launches if whole else self._launches

    def get_ir(self, after: str = "lower_to_threads", architecture: str = HOPPER.name) -> str:
        """Each launch as a pass of the compiler leaves it, from "trace" on. Any other name lists the passes."""
        return "\n".join(Kernel.get_ir(launch, after, architecture) for launch in self._launches)

    def get_kernel_source(self, architecture: str = HOPPER.name) -> str:
        """The CUDA C++ of each launch."""
        return "\n".join(Kernel.get_kernel_source(launch, architecture) for launch in self._launches)

    def get_profiler(self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto) -> Profiler:
        return Profiler(self, self.input_parameters, tensor_supply_type)

    def prepare(self, device: int) -> None:
        """Compiles and loads it ahead of its first call on this GPU."""
        for launch in self._aligned_launches:
            load(launch, torch.device("cuda", device))

    def _outputs(self, inputs: Sequence[Any]) -> list[_Output]:
        values = read_arguments(self._interface.name, self.input_parameters, inputs)[0]

        def sizes(parameter: Parameter, formulas: list[Any]) -> list[int]:
            try:
                return [calculate(formula, values) for formula in formulas]
            except KeyError as error:
                message = f"the output `{parameter.name}` has the size {error.args[0][1:]}, which no input shows"
                raise ValueError(message) from None

        outputs = [self.parameters[index] for index in self._allocated]
        return [(sizes(p, p.shape), sizes(p, p.strides), getattr(torch, p.dtype), device_of(inputs)) for p in outputs]

    def _plans_in_place(self, key: Any, names: frozenset[str], args: Sequence[Any], aligned: bool) -> list[Plan]:
        """For a call in which these parameters overlap."""
        if (plans := self._in_place_plans.get((key, names))) is None:
            plans = []
            for launch in self._launches_for(args) if aligned else self._launches:
                if (names, launch) not in self._in_place_launches:
                    self._in_place_launches[names, launch] = Kernel.of(replace(launch._trace(), overlapping=names))
                plans.append(plan(self._in_place_launches[names, launch], *args))
            if key in self._calls:
                self._in_place_plans[key, names] = plans
        return plans

    def _without(self, absent: frozenset[str]) -> JITKernel:
        """For a call that gives None for these parameters."""
        if absent not in self._without_some:
            interfaces = [launch._interface for launch in self._launches]
            used = {name for interface in interfaces for name, _ in interface.arguments}
            used |= {recipe.pointer for interface in interfaces for recipe in interface.maps}
            if needed := sorted(absent & used):
                raise TypeError(f"`{needed[0]}` cannot be None, since `{self._interface.name}` uses it")
            kept = [parameter.name for parameter in self.parameters if parameter.name not in absent]
            outputs = [kept.index(self.parameters[index].name) for index in self.out_idx]
            self._without_some[absent] = JITKernel([without_parameters(x, absent) for x in self._programs], outputs)
        return self._without_some[absent]

    def __call__(self, *inputs: Any) -> Any:
        if any(x is None for x in inputs) and len(inputs) == len(self.input_names):
            absent = frozenset(name for name, x in zip(self.input_names, inputs, strict=True) if x is None)
            return self._without(absent)(*(x for x in inputs if x is not None))
        if self._takes_float4:
            inputs = (*map(_as_float4, inputs, self.input_parameters), *inputs[len(self.input_names) :])
        key: tuple[Any, ...] = tuple(
            [
                (x.shape, x.stride(), x.dtype, x.device, x.is_neg())
                if isinstance(x, torch.Tensor)
                else (type(x), repr(x))
                for x in inputs
            ]
        )
        aligned = self._has_aligned_form and not any(
            _address(x) % 16 for x, p in zip(inputs, self.input_parameters, strict=False) if p.kind != "scalar"
        )
        key += aligned, active_simulation() is None
        outputs, plans, pairs = self._calls.get(key) or (self._outputs(inputs), [], [])
        args = list(inputs)
        for index, (shape, strides, dtype, device) in zip(self._allocated, outputs, strict=True):
            args.insert(index, torch.empty_strided(shape, strides, dtype=dtype, device=device))
        for index in self._zeroed:
            args[index].zero_()
        if not plans:
            plans = [plan(launch, *args) for launch in (self._launches_for(args) if aligned else self._launches)]
            pairs = pairs_to_watch(self.parameters, args, self._allocated)
            if any(isinstance(x, torch.Tensor) and not x.is_meta for x in inputs) and not active_simulation():
                self._calls[key] = outputs, plans, pairs
        addresses = [x.data_ptr() if isinstance(x := args[at], torch.Tensor) else int(x) for at in self._addressed]
        if pairs and (shared := overlapping(pairs, addresses)):
            plans = self._plans_in_place(key, frozenset().union(*shared), args, aligned)
        served["kernel"] += 1
        for launch in plans:
            launch(*addresses)
        results = [args[index] for index in self.out_idx]
        return results[0] if len(results) == 1 else results or None
