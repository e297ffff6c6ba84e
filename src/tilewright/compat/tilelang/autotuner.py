"""The tuning decorator, and the tuner as an object."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright._ir.program import Program
from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._autotune import Config, Trial, autotune, set_autotune_inputs
from tilewright.language._autotune import with_passes as _with_passes
from tilewright.language._jit import compile
from tilewright.language._jit_kernel import JITKernel

__all__ = ["AutoTuner", "autotune", "set_autotune_inputs"]
__getattr__ = not_offered(__name__)


class AutotuneResult(NamedTuple):
    kernel: JITKernel
    config: Config | None
    latency: float | None
    ref_latency: float | None


class AutoTuner:
    """Tunes a function from a configuration's keywords to a `@T.prim_func`."""

    def __init__(self, fn: Callable[..., Program], configs: Sequence[Config]) -> None:
        self._function, self._configs, self._trial = fn, configs, Trial()
        self._options: dict[str, Any] = {}

    @classmethod
    def from_kernel(cls, kernel: Callable[..., Program], configs: Sequence[Config]) -> "AutoTuner":
        return cls(kernel, configs)

    def set_compile_args(self, **options: Any) -> "AutoTuner":
        self._options = options
        return self

    def set_profile_args(self, **trial: Any) -> "AutoTuner":
        self._trial = Trial(**trial)
        return self

    def _compiled(self, config: Config) -> JITKernel:
        values = dict(config)
        options = _with_passes(self._options, values.pop("pass_configs", {}))
        return compile(self._function(**values), **options)

    def run(self, warmup: float = 25, rep: float = 100, **scheduling: Any) -> AutotuneResult:
        trial = replace(self._trial, warmup=warmup, rep=rep)
        best = trial.fastest(self._configs, self._compiled)
        return AutotuneResult(best, best.config, best.latency, best.ref_latency)
