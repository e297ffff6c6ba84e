"""The eager style: a function that holds `T.Kernel` itself, and takes its sizes from the tensors of a call."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from tilewright._ir.buffers import Buffer
from tilewright._ir.dtypes import DType
from tilewright._ir.program import Program
from tilewright._ir.source import KernelError, Site
from tilewright.language._program import Annotation, TensorType, declare, finished, ptr
from tilewright.language._rewrite import rewritten
from tilewright.language._scopes import UNNAMED, current, tracing
from tilewright.language._source import annotated_in_body, constants_in_shapes

_FIRST_GUESS = 1024  # for a constant that a call does not show
_MOST_GUESSES = 512


class Reading(NamedTuple):
    """Where a call shows the value of a `T.const`."""

    parameter: str
    is_stride: bool
    axis: int

    def of(self, tensor: Any) -> int:
        if isinstance(tensor, torch.Tensor):
            sizes = tensor.stride() if self.is_stride else tensor.shape
        elif isinstance(tensor, TensorType):
            sizes = tensor.strides if self.is_stride else tensor.shape
        else:
            raise TypeError(f"`{self.parameter}` must be a tensor, not {type(tensor).__name__}")
        if self.axis >= len(sizes):
            raise ValueError(f"`{self.parameter}` has shape {tuple(tensor.shape)}, whose rank is too low")
        return sizes[self.axis]


def _shown(readings: Mapping[str, Reading | None], arguments: Mapping[str, Any]) -> dict[str, int]:
    """The constants that a call gives by keyword, or shows in its tensors."""
    values = {name: value for name, value in arguments.items() if isinstance(value, int)}
    for name, reading in readings.items():
        if reading and name not in values and reading.parameter in arguments:
            values[name] = reading.of(arguments[reading.parameter])
    return values


def _guesses(names: list[str], arguments: Mapping[str, Any]) -> Iterator[dict[str, int]]:
    """Every constant is a size or a stride of some tensor."""
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    sizes = dict.fromkeys([*(n for x in tensors for n in x.shape), *(n for x in tensors for n in x.stride())])
    for values in itertools.islice(itertools.product(sizes, repeat=len(names)), _MOST_GUESSES):
        yield dict(zip(names, values, strict=True))


class _Unknown(int):
    """A guess at a constant, by which the annotation that holds it shows where to read it."""

    name: str


class _Surveyed(Exception):
    """The survey has seen all the annotations."""


class _Undeclared:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        raise KernelError(f"`{self._name}` is used before its annotation, such as `{self._name}: T.Tensor(shape)`")

    def __getitem__(self, key: Any) -> Any:
        return self.shape


class EagerTrace:
    """What `T.const`, `T.empty` and annotations in the body talk to. In a survey, `constants` are guesses."""

    def __init__(self, program: Program, constants: Mapping[str, int], is_survey: bool = False) -> None:
        self.program, self.constants, self.is_survey = program, constants, is_survey
        self.readings: dict[str, Reading | None] = {}
        self.outputs: list[Buffer] = []

    def constant(self, name: str) -> int:
        if not self.is_survey:
            if name not in self.constants:
                raise KernelError(f"the constant `{name}` must be declared before the first T.Kernel")
            return self.constants[name]
        self.readings.setdefault(name, None)
        value = _Unknown(self.constants.get(name, _FIRST_GUESS))
        value.name = name
        return value

    def annotate(self, name: str, kind: Any, value: Any) -> Any:
        if not isinstance(value, _Undeclared) or not _is_parameter(kind):
            return value
        if isinstance(kind, TensorType):
            for is_stride, sizes in enumerate((kind.shape, kind.strides)):
                for axis, size in enumerate(sizes):
                    if isinstance(size, _Unknown) and self.readings[size.name] is None:
                        self.readings[size.name] = Reading(name, bool(is_stride), axis)
        declared = declare(self.program, name, kind)
        current().declare(self.program.params[-1])
        return declared

    def starts_kernel(self) -> None:
        if self.is_survey:
            raise _Surveyed


def _eager(what: str) -> EagerTrace:
    if not isinstance(eager := current().eager, EagerTrace):
        raise KernelError(f"{what} works only in a @jit function that holds T.Kernel itself")
    return eager


def const(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the arguments, or a tuple of them for "m, n". Each new value compiles anew."""
    values = tuple(_eager("T.const").constant(part) for part in name.replace(",", " ").split())
    return values if len(values) > 1 else values[0]


def empty(*shape: Any, dtype: Any = "float32") -> Buffer:
    """An output, which each call allocates and returns."""
    if len(shape) == 2 and isinstance(shape[0], tuple | list):
        shape, dtype = shape
    eager = _eager("T.empty")
    tensor = declare(eager.program, UNNAMED, TensorType.of(shape[0] if len(shape) == 1 else shape, None, dtype))
    assert isinstance(tensor, Buffer)
    current().declare(eager.program.params[-1])
    eager.outputs.append(tensor)
    return tensor


def _is_parameter(kind: Any) -> bool:
    return isinstance(kind, TensorType | DType) or kind is ptr


class EagerFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        self.kinds = {name: self._annotation(parameter) for name, parameter in self.parameters.items()}
        self.run_time = {name for name, kind in self.kinds.items() if _is_parameter(kind)} | annotated_in_body(function)
        self.site = Site(function.__code__.co_filename, function.__code__.co_firstlineno)

    def _annotation(self, parameter: inspect.Parameter) -> Any:
        kind = parameter.annotation
        if type(kind) is not str:
            return kind
        try:  # postponed by a `__future__` import
            return eval(kind, self.function.__globals__, dict(inspect.getclosurevars(self.function).nonlocals))
        except NameError:
            return None

    @property
    def is_eager(self) -> bool:
        names = set(self.function.__code__.co_names)
        takes_memory = any(isinstance(kind, TensorType | Annotation) or kind is ptr for kind in self.kinds.values())
        holds_kernel = takes_memory or annotated_in_body(self.function) or names & {"Kernel", "ClusterKernel"}
        return "prim_func" not in names and bool(holds_kernel)

    def _run(self, eager: EagerTrace, settings: Mapping[str, Any]) -> Any:
        with tracing(eager.program, sys._getframe()) as trace:
            trace.eager, trace.is_survey = eager, eager.is_survey
            tensors = {name: eager.annotate(name, self.kinds[name], _Undeclared(name)) for name in self.run_time}
            result = rewritten(self.function)(**settings, **tensors)
            if not trace.is_survey:
                finished(trace)
            return result

    def survey(self, settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Reading | None]:
        """Runs the function up to its kernel, to learn where each constant can be read.

        It gets the call's own values where the source plainly shows them. Code that fails on a guess gets another.
        """
        plain: dict[str, Reading | None] = {}
        for name, (tensor, axis) in constants_in_shapes(self.function):
            if axis < len(getattr(arguments.get(tensor), "shape", ())):
                plain.setdefault(name, Reading(tensor, False, axis))
        tried: list[dict[str, int]] = []
        waiting, first_error = [_shown(plain, arguments)], None
        while waiting and len(tried) < _MOST_GUESSES:
            tried.append(guess := waiting.pop(0))
            eager = EagerTrace(Program(self.function.__name__, self.site), guess, is_survey=True)
            try:
                self._run(eager, settings)
            except _Surveyed:
                return eager.readings
            except Exception as error:
                known = _shown(plain | {name: x for name, x in eager.readings.items() if x}, arguments)
                unknown = [name for name in eager.readings if name not in known]
                if not unknown and all(guess.get(name) == known[name] for name in eager.readings):
                    raise
                first_error = first_error or error
                others = (known | values for values in _guesses(unknown, arguments))
                waiting = [other for other in others if other not in tried]
            else:
                raise KernelError(f"`{self.function.__name__}` has no `with T.Kernel(...)`", self.site)
        assert first_error
        raise first_error

    def trace(self, settings: Mapping[str, Any], constants: Mapping[str, int]) -> Program:
        program = Program(self.function.__name__, self.site)
        eager = EagerTrace(program, constants)
        result = self._run(eager, settings)
        returned = [] if result is None else list(result) if isinstance(result, tuple | list) else [result]
        if sorted(map(id, returned)) != sorted(map(id, eager.outputs)):
            raise KernelError("the function must return each T.empty once, and nothing else", self.site)
        outputs = [var for tensor in returned for var, other in program.buffer_map.items() if other is tensor.root]
        inputs = {var.name: var for var in program.params if var not in set(outputs)}
        program.params[:] = [inputs[name] for name in self.parameters if name in inputs] + outputs
        for number, (var, tensor) in enumerate(zip(outputs, returned, strict=True)):
            taken = {other.name for other in program.params if other is not var}
            var.name = tensor.name = f"{tensor.name}_{number}" if tensor.name in taken else tensor.name
        program.outputs = tuple(range(len(inputs), len(program.params)))
        return program
