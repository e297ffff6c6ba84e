"""Comparing and generating tensors."""

from collections.abc import Callable

import torch

from tilewright._runtime.kernel import device_of
from tilewright._runtime.profiler import KernelParam, TensorSupplyType, torch_assert_close
from tilewright.compat._drop_in import not_offered

__all__ = ["TensorSupplyType", "get_tensor_supply", "torch_assert_close"]
__getattr__ = not_offered(__name__)


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer,
) -> Callable[[KernelParam], torch.Tensor]:
    return lambda param: supply_type.tensor(param.shape, param.dtype, device_of(()))
