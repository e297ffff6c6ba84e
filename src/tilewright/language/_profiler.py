"""Times a kernel, and compares it with a reference, on inputs that it generates."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from tilewright._ir.dtypes import DType, as_dtype
from tilewright._runtime.formulas import calculate
from tilewright._runtime.interface import Parameter
from tilewright._runtime.kernel import device_of
from tilewright._runtime.timing import Stopwatch

_FLUSHED_BYTES = 256 << 20  # several times any L2 cache
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}


def _gpu_times(fn: Callable[[], Any], count: int, flushed: torch.Tensor) -> list[float]:
    watches = []
    for _ in range(count):
        flushed.zero_()
        watches.append(Stopwatch(flushed.device))
        fn()
        watches[-1].lap()
    return [watch.microseconds()[0] / 1e3 for watch in watches]


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes on the GPU with a cold L2 cache, over `rep` ms of calls after `warmup` ms.

    Every backend uses CUDA events. Without a GPU it times one call on the host, which says nothing about a GPU.
    """
    if return_mode not in _SUMMARIES:
        raise ValueError(f"return_mode is one of {', '.join(_SUMMARIES)}, not {return_mode!r}")
    start = time.perf_counter()
    fn()
    times = [1e3 * (time.perf_counter() - start)]
    if (device := device_of(())).type == "cuda":
        flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.int8, device=device)
        torch.cuda.synchronize()
        start = time.perf_counter()
        _gpu_times(fn, 3, flushed)
        turn = 1e3 * (time.perf_counter() - start) / 3
        _gpu_times(fn, _n_warmup or int(warmup / turn), flushed)
        times = _gpu_times(fn, _n_repeat or max(int(rep / turn), 1), flushed)
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = torch.tensor(times).quantile(torch.tensor(quantiles)).tolist()
    return found if len(found) > 1 else found[0]


def torch_assert_close(
    tensor_a: torch.Tensor,
    tensor_b: torch.Tensor,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    base_name: str = "LHS",
    ref_name: str = "RHS",
    **checks: bool,
) -> None:
    """Like `torch.testing.assert_close`, but a share of the elements may differ."""
    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"{base_name} has shape {tuple(tensor_a.shape)}, and {ref_name} {tuple(tensor_b.shape)}")
    wide = torch.float64 if max(tensor_a.element_size(), tensor_b.element_size()) == 8 else torch.float32
    a, b = tensor_a.to(wide), tensor_b.to(tensor_a.device, wide)
    wrong = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    if (count := int(wrong.sum())) > int(a.numel() * max_mismatched_ratio):
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {a.numel()} elements differ, of which {max_mismatched_ratio:.2%} may; "
            f"at {first}, {base_name} has {a[first].item()} and {ref_name} has {b[first].item()}"
        )


class TensorSupplyType(Enum):
    """How inputs are generated. `Auto` is `Uniform` for floats of 16 bits or more, and otherwise `Integer`."""

    Integer = auto()
    Uniform = auto()
    Normal = auto()
    Randn = auto()
    Zero = auto()
    One = auto()
    Auto = auto()

    def tensor(self, shape: Sequence[int], dtype: DType, device: torch.device) -> torch.Tensor:
        values, wide_float = torch.empty(tuple(shape), device=device), dtype.is_float and dtype.bits > 8
        match self.name:
            case "Zero" | "One":
                values.fill_(self.name == "One")
            case "Normal" | "Randn" if dtype.is_float:
                values.normal_(-1.0 if self.name == "Normal" else 0.0)  # TileLang's tolerances count on that mean
            case "Uniform" | "Auto" if wide_float:
                values.uniform_(-1, 1)
            case _:
                values.random_(-2 if dtype.is_float or dtype.limits[0] else 0, 2 if dtype == "bool" else 3)
        return values.to(dtype.as_torch())


class KernelParam(NamedTuple):
    """An input, as a `supply_prog` sees it. A run-time size is its formula."""

    shape: list[Any]
    dtype: DType

    def torch_dtype(self) -> torch.dtype:
        return self.dtype.as_torch()


def _listed(results: Any) -> list[Any]:
    return [] if results is None else list(results) if isinstance(results, tuple | list) else [results]


class Profiler:
    def __init__(self, kernel: Callable[..., Any], inputs: Sequence[Parameter], supply_type: TensorSupplyType) -> None:
        self.func, self._parameters, self.supply_type = kernel, inputs, supply_type
        self.params = [KernelParam(parameter.shape, as_dtype(parameter.dtype)) for parameter in inputs]

    def inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        """New arguments for the kernel. `sizes` gives its run-time sizes and scalars."""
        values = {mark + name: size for name, size in (sizes or {}).items() for mark in ("", "#")}
        try:
            return [self._input(parameter, values) for parameter in self._parameters]
        except KeyError as error:
            name = error.args[0].lstrip("#")
            raise ValueError(f"the profiler cannot make up a value for `{name}`; give it `input_tensors`") from None

    _get_inputs = inputs  # TileLang's examples use this name

    def _input(self, parameter: Parameter, values: dict[str, int]) -> Any:
        if parameter.kind != "tensor":
            return values[parameter.name]
        shape, strides = ([calculate(x, values) for x in part] for part in (parameter.shape, parameter.strides))
        tensor = self.supply_type.tensor(shape, as_dtype(parameter.dtype), device_of(()))
        return tensor if tensor.stride() == tuple(strides) else tensor.new_empty_strided(shape, strides).copy_(tensor)

    def manual_assert_close(
        self, reference_program: Callable[..., Any], input_tensors: Any = None, manual_check_prog: Any = None
    ) -> None:
        """Hands the lists of the kernel's and the reference's results to `manual_check_prog`."""
        inputs = self.inputs() if input_tensors is None else input_tensors
        expected = _listed(reference_program(*inputs))
        manual_check_prog(_listed(self.func(*inputs)), expected)

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Any = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        def compare(results: list[Any], expected: list[Any]) -> None:
            if len(results) != len(expected):
                raise AssertionError(f"the kernel gives {len(results)} results, and the reference {len(expected)}")
            for result, wanted in zip(results, expected, strict=True):
                if wanted is not None:
                    limits = rtol, atol, max_mismatched_ratio
                    torch_assert_close(result, wanted, *limits, base_name="the kernel", ref_name="the reference")

        self.manual_assert_close(reference_program, input_tensors, compare)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self.inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Any = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """`do_bench` for the kernel, or for another function of its inputs."""
        inputs = self.inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        return do_bench(lambda: (func or self.func)(*inputs), warmup, rep, n_warmup, n_repeat, **options)
