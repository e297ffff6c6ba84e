"""A kernel: traced, lowered, compiled and loaded only when something needs that."""

from __future__ import annotations

import functools
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from tilewright._compiler.codegen.features import check_features
from tilewright._compiler.codegen.printer import print_cuda
from tilewright._compiler.passes import ir_after, lower
from tilewright._ir.program import Lowered, Program
from tilewright._ir.source import KernelError
from tilewright._ir.target import HOPPER, Target
from tilewright._runtime import cache, driver, nvrtc
from tilewright._runtime.binding import bind, in_order
from tilewright._runtime.gpu_plan import GpuPlan
from tilewright._runtime.interface import Interface, describe
from tilewright._runtime.ptxas_faults.remedies import FAULTS, compile_kernel
from tilewright._runtime.simulated_plan import SimulatedPlan
from tilewright._runtime.simulation import active_simulation, simulated_target
from tilewright._simulator.machine import Simulator

Plan = Callable[..., None]

_building = threading.RLock()  # expressions are interned, so one thread traces and lowers at a time
_collected: ContextVar[list[Kernel] | None] = ContextVar("collected", default=None)


def _skip(*addresses: int) -> None:
    """The plan of an empty grid."""


class Kernel:
    """Call it with the program's parameters in order: CUDA tensors run on the GPU, CPU tensors in the simulator."""

    def __init__(self, trace: Callable[[], Program], recipe: tuple[Any, ...] | None = None) -> None:
        self._trace = trace
        self._recipe = recipe  # for a library kernel, the arguments of `kernel_for`
        self._lowerings: dict[Target, Lowered] = {}
        self._simulators: dict[Target, tuple[Interface, Simulator]] = {}
        self._binaries: dict[Target, cache.Binary] = {}
        self._functions: dict[int, Any] = {}
        self._resident: dict[int, int] = {}

    @staticmethod
    def of(program: Program) -> Kernel:
        kernel = Kernel(lambda: program)
        _ = kernel._interface  # so that a mistake is reported now
        return kernel

    def __reduce__(self) -> tuple[Any, ...]:
        if self._recipe is None:
            raise TypeError("only the library's kernels can be pickled")
        return kernel_for, self._recipe

    def __repr__(self) -> str:
        if self._recipe is None:
            return self._interface.name
        build, *args = self._recipe
        return f"{build.__name__}({', '.join(map(repr, args))})"

    def _lower(self, target: Target) -> Lowered:
        with _building:
            if target not in self._lowerings:
                try:
                    self._lowerings[target] = lower(self._trace(), target)
                except KernelError as error:
                    raise error.with_traceback(None) from None
            return self._lowerings[target]

    @property
    def _lowered(self) -> Lowered:
        return self._lower(HOPPER)

    @functools.cached_property
    def _interface(self) -> Interface:
        return describe(self._lowered)

    def _simulated(self) -> tuple[Interface, Simulator]:
        if (target := simulated_target()) not in self._simulators:
            check_features(lowered := self._lower(target), target)
            self._simulators[target] = describe(lowered), Simulator(lowered)
        return self._simulators[target]

    def get_ir(self, after: str = "lower_to_threads", architecture: str = HOPPER.name) -> str:
        """The program as a pass of the compiler leaves it, from "trace" on. Any other name lists the passes."""
        with _building:
            return ir_after(after, self._trace(), Target.named(architecture))

    def get_kernel_source(self, architecture: str = HOPPER.name) -> str:
        """The CUDA C++."""
        return print_cuda(self._lower(Target.named(architecture)))

    def get_ptx(self, architecture: str = HOPPER.name) -> str:
        target = Target.named(architecture)
        check_features(lowered := self._lower(target), target)
        return compile_kernel(lowered, target.name).ptx

    def get_resources(self, architecture: str = HOPPER.name) -> dict[str, Any]:
        """Registers, spilled bytes and shared bytes, and ptxas's notes on lost speed. It compiles, without a GPU."""
        binary = self._binary(Target.named(architecture))
        report = binary.report
        return {
            "registers": report.registers,
            "spilled_bytes": report.spilled_bytes,
            "shared_bytes": binary.interface.shared_bytes,
            "slowdowns": report.slowdowns,
        }

    def _cache_path(self, target: Target) -> Path:
        if self._recipe:
            origin: tuple[Any, ...] = cache.package_digest(), repr(self)
        else:
            origin = print_cuda(lowered := self._lower(target)), describe(lowered)
        return cache.path_for(origin, nvrtc.version(), nvrtc.options(target.name), *FAULTS)

    def _binary(self, target: Target = HOPPER) -> cache.Binary:
        if target not in self._binaries:
            path = self._cache_path(target)
            binary = cache.read(path)
            if binary is None:
                binary = self._compile(target)
                cache.write(path, binary)
            self._binaries[target] = binary
        return self._binaries[target]

    def _compile(self, target: Target) -> cache.Binary:
        check_features(lowered := self._lower(target), target)
        try:
            cubin, _, report = compile_kernel(lowered, target.name)
        except nvrtc.CompileError as error:
            causes = re.findall(r"(?:error|fatal)\s*: (.*)", str(error))[:1]
            message = f"`{self._interface.name}` cannot be compiled for {target.name}: {''.join(causes)}"
            raise KernelError(message, self._lowered.program.site) from error
        return cache.Binary(repr(self), describe(lowered), report, cubin)

    def _function(self, device: int) -> Any:
        if device not in self._functions:
            self._functions[device] = driver.load(self._binary(driver.target(device)), device)
        return self._functions[device]

    def _resident_clusters(self, device: int) -> int:
        if device not in self._resident:
            self._resident[device] = driver.resident_clusters(
                self._function(device), self._binary(driver.target(device)), device
            )
        return self._resident[device]

    def __call__(self, *args: Any) -> None:
        pairs = zip(self._interface.parameters, args, strict=False)
        launch = plan(self, *args)
        launch(*(x.data_ptr() if isinstance(x, torch.Tensor) else int(x) for p, x in pairs if p.kind != "scalar"))


def device_of(args: Sequence[Any]) -> torch.device:
    """Where a call runs: with its first tensor, else on the current GPU, else in the simulator."""
    for arg in args:
        if isinstance(arg, torch.Tensor):
            return arg.device
    on_gpu = active_simulation() is None and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def plan(kernel: Kernel, *args: Any) -> Plan:
    """Checks the arguments, and prepares launches that differ from them only in where the tensors lie.

    Call the plan with `data_ptr()` of each tensor or pointer parameter.
    """
    device = device_of(args)
    if device.type == "meta" and is_collecting():
        collect([kernel])
        return _skip
    return _launcher(kernel, device, args, pdl=False)


def prepare(kernel: Kernel, device: torch.device, named: Mapping[str, Any], *, pdl: bool) -> tuple[Plan, list[str]]:
    """`plan`, from arguments by name, whose tensors may be meta stand-ins. Also names the addresses that it takes.

    None is a tensor with no elements. With `pdl`, a launch may start before the stream's previous kernel has ended.
    """
    interface = _interface_on(kernel, device)
    pointers = [parameter.name for parameter in interface.parameters if parameter.kind != "scalar"]
    return _launcher(kernel, device, in_order(interface, named), pdl), pointers


def _interface_on(kernel: Kernel, device: torch.device) -> Interface:
    if device.type == "cuda":
        return kernel._binary(driver.target(device.index)).interface
    if device.type != "cpu":
        raise ValueError(f"a kernel runs on CUDA or CPU tensors, not on {device}")
    return kernel._simulated()[0]


def _launcher(kernel: Kernel, device: torch.device, args: Sequence[Any], pdl: bool) -> Plan:
    binding = bind(_interface_on(kernel, device), args)
    if not all(binding.grid):
        return _skip
    if device.type == "cuda":
        return GpuPlan(binding, kernel._function(device.index), device.index, pdl)
    return SimulatedPlan(binding, kernel._simulated()[1], args)


def resident_clusters(kernel: Kernel, device: torch.device) -> int | None:
    """How many of a kernel's clusters a GPU runs at once. None on any other device."""
    return kernel._resident_clusters(device.index) if device.type == "cuda" else None


def compiled(kernel: Kernel) -> cache.Binary:
    """Compiles for Hopper, through the disk cache."""
    return kernel._binary()


def is_cached(kernel: Kernel) -> bool:
    """Whether the disk cache has an entry for Hopper."""
    return os.path.exists(kernel._cache_path(HOPPER))  # `Path.exists` raises under a folder that we may not enter


def load(kernel: Kernel, device: torch.device) -> None:
    """Brings a kernel onto a GPU ahead of its first launch."""
    kernel._function(device.index)


@contextmanager
def collecting() -> Iterator[list[Kernel]]:
    """Lists the kernels that calls on meta tensors would launch on an H100. They can be pickled."""
    kernels: list[Kernel] = []
    token = _collected.set(kernels)
    try:
        yield kernels
    finally:
        _collected.reset(token)


def collect(kernels: Sequence[Kernel]) -> None:
    if (collected := _collected.get()) is not None:
        collected += kernels


def is_collecting() -> bool:
    return _collected.get() is not None


@functools.cache
def kernel_for(build: Callable[..., Program], *args: Hashable) -> Kernel:
    """The library's kernel `build(*args)`, for arguments whose `repr` says all about them.

    Its cache entry is keyed by the package's files and those arguments, so a hit traces nothing.
    """
    return Kernel(lambda: build(*args), (build, *args))
