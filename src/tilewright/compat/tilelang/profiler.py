"""Timing."""

from tilewright._runtime.profiler import Profiler, TensorSupplyType, do_bench
from tilewright.compat._drop_in import not_offered

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
__getattr__ = not_offered(__name__)
