"""Comparing and generating tensors."""

from tilewright._runtime.profiler import TensorSupplyType, torch_assert_close
from tilewright.compat._drop_in import not_offered

__all__ = ["TensorSupplyType", "torch_assert_close"]
__getattr__ = not_offered(__name__)
