"""`tw.autotune`: times a kernel's configurations, and keeps the fastest."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch

from tilewright._ir.source import KernelError
from tilewright.language._jit import JITFunction, frozen, prepared
from tilewright.language._jit_kernel import JITKernel
from tilewright.language._profiler import TensorSupplyType

Config = dict[str, Any]

_inputs: ContextVar[list[Any] | None] = ContextVar("inputs", default=None)


@contextmanager
def set_autotune_inputs(*inputs: Any) -> Iterator[None]:
    """Within this, tuning runs on these arguments, and not on generated ones."""
    token = _inputs.set(list(inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs))
    try:
        yield
    finally:
        _inputs.reset(token)


@dataclass
class Trial:
    """How a configuration is checked and timed. The fields are `autotune`'s keywords."""

    warmup: float = 25
    rep: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    supply_prog: Callable[..., Sequence[Any]] | None = None
    ref_prog: Callable[..., Any] | None = None
    manual_check_prog: Callable[..., Any] | None = None
    skip_check: bool = False
    rtol: float = 1e-2
    atol: float = 1e-2
    max_mismatched_ratio: float = 0.01
    # TileLang's, which change nothing here.
    timeout: float = 100
    backend: str = "event"
    cache_input_tensors: bool = False
    early_stop: bool = False
    early_stop_factor: float = 2.0

    def arguments(self, kernel: JITKernel, given: Sequence[Any] | None) -> list[Any]:
        given = _inputs.get() or given
        if given is not None:  # a kernel may change its arguments, and a trial must not
            changed = [parameter.written for parameter in kernel.input_parameters]
            return [
                x.clone() if written and torch.is_tensor(x) else x for x, written in zip(given, changed, strict=False)
            ]
        profiler = kernel.get_profiler(self.supply_type)
        return list(self.supply_prog(profiler.params)) if self.supply_prog else profiler.inputs()

    def time(self, kernel: JITKernel, given: Sequence[Any] | None) -> float:
        profiler, inputs = kernel.get_profiler(), self.arguments(kernel, given)
        if self.ref_prog and not self.skip_check:
            if self.manual_check_prog:
                profiler.manual_assert_close(self.ref_prog, inputs, self.manual_check_prog)
            else:
                profiler.assert_allclose(self.ref_prog, inputs, self.atol, self.rtol, self.max_mismatched_ratio)
        return profiler.do_bench(warmup=self.warmup, rep=self.rep, input_tensors=inputs)

    def fastest(
        self,
        configs: Sequence[Config],
        build: Callable[[Config], JITKernel],
        inputs: Callable[[JITKernel], Sequence[Any] | None] = lambda kernel: None,
    ) -> JITKernel:
        """The winner, with its `config`, `latency` and `ref_latency` set."""
        candidates, failures, timed = [], [], []
        for config in configs:
            try:
                candidates.append((config, build(config)))
            except (KernelError, AssertionError, ValueError) as error:
                failures.append((config, error))
        for (config, kernel), failure in zip(candidates, prepared([x for _, x in candidates]), strict=True):
            try:
                if failure:
                    raise failure
                timed.append((self.time(kernel, inputs(kernel)), config, kernel))
            except (KernelError, AssertionError, ValueError) as error:
                failures.append((config, error))
        if not timed:
            causes = "".join(f"\n{config}: {error}" for config, error in failures[:3])
            raise RuntimeError(f"none of the {len(configs)} configurations works{causes}")
        latency, config, best = min(timed, key=lambda entry: entry[0])
        best.latency, best.config = latency, config
        if self.ref_prog:
            arguments = self.arguments(best, inputs(best))
            best.ref_latency = best.get_profiler().do_bench(
                self.ref_prog, self.warmup, self.rep, input_tensors=arguments
            )
        return best


def with_passes(options: Mapping[str, Any], passes: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of `compile`, with a configuration's `pass_configs` over their own."""
    return {**options, "pass_configs": {**(options.get("pass_configs") or {}), **passes}}


class TunedFunction:
    """What `@autotune` makes of a `@jit` function."""

    def __init__(self, jitted: JITFunction, configs: Any, unspecialised: Sequence[str], trial: Trial) -> None:
        if not isinstance(jitted, JITFunction):
            raise TypeError("@autotune goes above @jit")
        functools.update_wrapper(self, jitted.func)
        self.jit_impl, self.configs, self.unspecialised, self.trial = jitted, configs, unspecialised, trial
        self._variants: dict[Hashable, JITFunction] = {}  # by a configuration's `pass_configs`
        self._winners: dict[Hashable, Config] = {}
        self._latencies: dict[Hashable, tuple[float | None, float | None]] = {}

    def _build(self, given: Mapping[str, Any], config: Config) -> JITKernel:
        function, values = self.jit_impl, {**given, **config}
        if "pass_configs" in values and "pass_configs" not in function.signature.parameters:
            function = self._with_passes(values.pop("pass_configs"))
        return function.compile(**values)

    def _with_passes(self, passes: Mapping[str, Any]) -> JITFunction:
        if (key := frozen(passes)) not in self._variants:
            self._variants[key] = JITFunction(self.jit_impl.func, with_passes(self.jit_impl.options, passes))
        return self._variants[key]

    def compile(self, *args: Any, **kwargs: Any) -> JITKernel:
        """The fastest kernel for these arguments. Tuned values that the call gives stay, unless `unspecialised`."""
        function = self.jit_impl
        given = dict(zip(function.signature.parameters, args, strict=False)) | kwargs
        described = {
            name: (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else value
            for name, value in given.items()
            if name not in self.unspecialised
        }
        if (key := frozen(described)) not in self._winners:
            configs = list(self.configs(*args, **kwargs) if callable(self.configs) else self.configs)
            open_choices = {frozen(x): x for x in ({k: v for k, v in c.items() if k not in described} for c in configs)}
            if list(open_choices.values()) == [{}]:
                self._winners[key] = {}
            else:
                named = function.named((), given)

                def inputs(kernel: JITKernel) -> list[Any] | None:
                    complete = function.eager and all(name in named for name in kernel.input_names)
                    return function.inputs(kernel, named) if complete and not self.trial.supply_prog else None

                best = self.trial.fastest(list(open_choices.values()), functools.partial(self._build, given), inputs)
                self._winners[key], self._latencies[key] = best.config or {}, (best.latency, best.ref_latency)
        kernel = self._build(given, self._winners[key])
        if kernel.config is None and key in self._latencies:  # `@jit` has forgotten the one that was timed
            kernel.config, (kernel.latency, kernel.ref_latency) = self._winners[key], self._latencies[key]
        return kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kernel, function = self.compile(*args, **kwargs), self.jit_impl
        return kernel(*function.inputs(kernel, function.named(args, kwargs))) if function.eager else kernel


def autotune(
    configs: Sequence[Config] | Callable[..., Sequence[Config]], do_not_specialize: Sequence[str] = (), **trial: Any
) -> Callable[[JITFunction], TunedFunction]:
    """Goes above `@jit`. A call times each dict of keyword values, skips those that fail, and keeps the fastest.

    `warmup` and `rep` are milliseconds. With `ref_prog`, a configuration must also agree with that function.
    """
    settings = Trial(**trial)
    return lambda jitted: TunedFunction(jitted, configs, do_not_specialize or (), settings)
