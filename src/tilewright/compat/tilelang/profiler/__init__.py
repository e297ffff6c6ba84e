"""Timing."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._profiler import Profiler, TensorSupplyType, do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]
__getattr__ = not_offered(__name__)
