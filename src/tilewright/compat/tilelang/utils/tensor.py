"""Comparing and generating tensors."""

from collections.abc import Callable

import torch

from tilewright._ir.dtypes import as_dtype
from tilewright._runtime.kernel import device_of
from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._profiler import KernelParam, TensorSupplyType, torch_assert_close

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]
__getattr__ = not_offered(__name__)


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[KernelParam], torch.Tensor]:
    return lambda param: supply_type.tensor(param.shape, as_dtype(param.dtype), device_of(()))
