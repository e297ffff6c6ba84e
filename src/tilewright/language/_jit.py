"""`tw.compile` and `tw.jit`: from a traced program to something to call."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import torch

from tilewright._ir.program import Program
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Refused, walk
from tilewright._ir.target import Target
from tilewright.language._eager import EagerFunction, Reading
from tilewright.language._jit_kernel import JITKernel

Value = TypeVar("Value")

_MOST_KEPT = 256  # kernels of one `@jit` function
_BACKENDS = None, "auto", "cython", "nvrtc", "tvm_ffi"
_WITHOUT_PRODUCER = "tl.disable_warp_specialized", "tl.disable_tma_lower"


def _target(target: Any) -> Target | None:
    text = str(target.get("arch", target.get("kind")) if isinstance(target, Mapping) else target or "auto")
    if found := re.search(r"sm_\d+", text):
        return Target.named(found[0])
    if text not in ("auto", "cuda"):
        raise ValueError(f'a target is "auto", "cuda" or an architecture such as "sm_80", not {target!r}')
    return None


def compile(
    func: Program,
    out_idx: int | Sequence[int] | None = None,
    execution_backend: str | None = None,
    target: Any = None,
    target_host: Any = None,
    verbose: bool | None = None,
    pass_configs: Mapping[str, Any] | None = None,
    compile_flags: Any = None,
) -> JITKernel:
    """A kernel that runs on the GPU for CUDA tensors, and in the simulator for CPU tensors.

    The parameters at `out_idx` are allocated and returned by each call. A `target` such as "sm_80" keeps to that
    architecture's instructions. The other keywords are TileLang's. Of those, only the pass configuration
    "tl.enable_fast_math" changes a result.
    """
    if not isinstance(func, Program):
        raise TypeError(f"compile takes a @T.prim_func, not {func!r}")
    if not func.grid:
        raise KernelError(f"`{func.name}` has no `with T.Kernel(...)`", func.site)
    for stmt in walk(stmt for launch in (func, *func.later) for stmt in launch.body):
        if isinstance(stmt, Refused):
            raise KernelError(stmt.message, stmt.site)
    if execution_backend not in _BACKENDS:
        raise ValueError(f"an execution backend is one of {', '.join(_BACKENDS[1:])}, not {execution_backend!r}")
    if func.outputs and out_idx is not None:
        raise KernelError("a function with T.empty cannot have an `out_idx` too", func.site)
    outputs = func.outputs if out_idx is None else (out_idx,) if isinstance(out_idx, int) else tuple(out_idx)
    for index in outputs:
        if not -len(func.params) <= index < len(func.params) or func.params[index] not in func.buffer_map:
            raise ValueError(f"out_idx {index} names no tensor among the {len(func.params)} parameters")
    chosen = {key for key, value in (pass_configs or {}).items() if value}
    settings: dict[str, Any] = {
        "target": _target(target),
        "may_specialize": chosen.isdisjoint(_WITHOUT_PRODUCER),
        "fast_math": "tl.enable_fast_math" in chosen,
        "joins_barriers": "tl.disable_thread_storage_sync" in chosen,
        "regroups_accesses": True,
    }
    settings["params"] = [*func.params, *(space.pointer for space in func.workspaces)]
    settings["buffer_map"] = func.buffer_map | {space.pointer: space.tensor for space in func.workspaces}
    programs = [replace(program, **settings) for program in (func, *func.later)]
    return JITKernel(programs, [index % len(func.params) for index in outputs])


def prepared(kernels: Sequence[JITKernel], workers: int | None = None) -> list[BaseException | None]:
    """Compiles kernels side by side for the current GPU, and returns each one's error."""
    if not torch.cuda.is_available():
        return [None] * len(kernels)
    device = torch.cuda.current_device()
    with ThreadPoolExecutor(workers) as pool:
        jobs = [pool.submit(kernel.prepare, device) for kernel in kernels]
        return [job.exception() for job in jobs]


def par_compile(funcs: Iterable[Program], num_workers: int | None = None, **options: Any) -> list[JITKernel]:
    """`compile` for many programs, on all cores."""
    kernels = [compile(func, **options) for func in funcs]
    if error := next(filter(None, prepared(kernels, num_workers)), None):
        raise error
    return kernels


def frozen(value: Any) -> tuple[Any, ...]:
    """A cache key, in which 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    if isinstance(value, dict):
        return tuple([(key, frozen(item)) for key, item in sorted(value.items(), key=lambda pair: str(pair[0]))])
    return type(value), repr(value) if isinstance(value, float) else value


class _LeastRecentlyUsed(dict[Hashable, Value]):
    """A cache that forgets what it has gone longest without. A kernel that comes back is traced, but not compiled."""

    def find(self, key: Hashable) -> Value | None:
        if (value := self.pop(key, None)) is not None:
            self[key] = value
        return value

    def keep(self, key: Hashable, value: Value) -> Value:
        self[key] = value
        for oldest in list(self)[:-_MOST_KEPT]:
            self.pop(oldest, None)
        return value


class JITFunction:
    """What `@jit` makes of a function."""

    def __init__(self, func: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, func)
        self.func, self.options, self.signature = func, options, inspect.signature(func)
        self._kernels: _LeastRecentlyUsed[JITKernel] = _LeastRecentlyUsed()
        self._surveys: _LeastRecentlyUsed[dict[str, Reading | None]] = _LeastRecentlyUsed()
        self._defaults = {name: x.default for name, x in self.signature.parameters.items() if x.default is not x.empty}

    @functools.cached_property
    def eager(self) -> EagerFunction | None:
        """None if the function returns a `@T.prim_func`."""
        if not inspect.isfunction(self.func) or "prim_func" in self.func.__code__.co_names:
            return None
        function = EagerFunction(self.func)
        return function if function.is_eager else None

    def named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """An eager call's arguments."""
        given = dict(zip(self.signature.parameters, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            self.signature.bind_partial(*args, **kwargs)  # raises Python's own error
        return {**self._defaults, **given, **kwargs}

    def _specialised(self, eager: EagerFunction, named: dict[str, Any]) -> tuple[Hashable, Callable[[], Program]]:
        try:
            settings = {name: named[name] for name in eager.parameters if name not in eager.run_time}
        except KeyError as error:
            raise TypeError(f"`{self.func.__name__}` needs the argument `{error.args[0]}`") from None
        key = tuple([frozen(value) for value in settings.values()])
        if (readings := self._surveys.find(key)) is None:
            if tensors := [name for name, value in settings.items() if isinstance(value, torch.Tensor)]:
                raise KernelError(f"the tensor `{tensors[0]}` needs an annotation, such as T.Tensor(shape)", eager.site)
            readings = self._surveys.keep(key, eager.survey(settings, named))
        if unknown := named.keys() - eager.parameters.keys() - readings.keys():
            raise TypeError(f"`{self.func.__name__}` has no argument or constant `{min(unknown)}`")
        constants = {}
        for name, reading in readings.items():
            if name in named and name not in eager.run_time:
                constants[name] = named[name]
            elif reading and reading.parameter in named:
                constants[name] = reading.of(named[reading.parameter])
            else:
                raise TypeError(f"no tensor of this call shows the constant `{name}`; give it as a keyword")
        return (key, *constants.values()), lambda: eager.trace(settings, constants)

    def _recipe(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Hashable, Callable[[], Program]]:
        if self.eager:
            return self._specialised(self.eager, self.named(args, kwargs))
        return (frozen(args), frozen(kwargs)), lambda: self.func(*args, **kwargs)

    def _kernel(self, key: Hashable, trace: Callable[[], Program]) -> JITKernel:
        if (kernel := self._kernels.find(key)) is None:
            kernel = self._kernels.keep(key, compile(trace(), **self.options))
        return kernel

    def get_tir(self, *args: Any, **kwargs: Any) -> Program:
        """The traced program."""
        return self._recipe(args, kwargs)[1]()

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments. Tensors may be left out where keywords give their constants."""
        return self._kernel(*self._recipe(args, kwargs))

    def par_compile(self, configs: Iterable[Any], num_workers: int | None = None) -> list[JITKernel]:
        """`compile` for each tuple or dict of arguments, on all cores."""
        programs = (self.get_tir(**x) if isinstance(x, dict) else self.get_tir(*x) for x in configs)
        return par_compile(programs, num_workers, **self.options)

    def get_kernel_source(self, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()

    def inputs(self, kernel: JITKernel, named: Mapping[str, Any]) -> list[Any]:
        try:
            return [named[name] for name in kernel.input_names]
        except KeyError as error:
            raise TypeError(f"`{self.func.__name__}` needs the argument `{error.args[0]}`") from None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.eager:
            return self.compile(*args, **kwargs)
        named = self.named(args, kwargs)
        kernel = self._kernel(*self._specialised(self.eager, named))
        return kernel(*self.inputs(kernel, named))


def jit(func: Callable[..., Any] | None = None, *, debug_root_path: Any = None, **options: Any) -> Any:
    """Compiles a function's kernel when it is called, once for each set of build-time values.

    If the function returns a `@T.prim_func`, a call returns the kernel. If it holds `T.Kernel` itself, a call runs it.
    The keywords are those of `compile`.
    """
    inspect.signature(compile).bind(func, **options)
    if func is None:
        return lambda function: jit(function, **options)
    return compile(func, **options) if isinstance(func, Program) else JITFunction(func, options)
