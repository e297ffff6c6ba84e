"""A module's weights in block-scaled FP8, under the names that checkpoints give them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tilewright._kernels.gemm.config import SCALE_BLOCK
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.moe.checks import scale_shape
from tilewright._ops.quantize.api import quantize

SUFFIX = "_scale_inv"  # despite the name, a value times this is the weight


def to_fp8(module: Module, name: str) -> None:
    weight = module.get_parameter(name)
    if weight.dtype != FP8:
        _hold(module, name, *quantize(weight.detach(), block=(SCALE_BLOCK, SCALE_BLOCK)))


def _hold(module: Module, name: str, values: Tensor, scales: Tensor) -> None:
    module.register_parameter(name, Parameter(values, requires_grad=False))
    module.register_buffer(name + SUFFIX, scales)


def match_checkpoint(names: tuple[str, ...], module: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Before a load, which would else cast between the types and lose the scales.

    A weight that comes in FP8 is kept in FP8. One that comes wider is quantised, if the module holds it in FP8.
    """
    for name in names:
        given, held = state.get(prefix + name), getattr(module, name)
        if not isinstance(given, Tensor):
            continue
        if given.dtype != FP8 and held.dtype == FP8:
            state[prefix + name], state[prefix + name + SUFFIX] = quantize(given.detach(), block=(SCALE_BLOCK,) * 2)
        elif given.dtype == FP8 and prefix + name + SUFFIX not in state:
            raise ValueError(f"`{prefix}{name}` is {FP8}, but the checkpoint has no `{prefix}{name}{SUFFIX}`")
        elif given.dtype == FP8 and held.dtype != FP8:
            scales = held.new_empty(scale_shape(held), dtype=torch.float32)
            _hold(module, name, held.new_empty(held.shape, dtype=FP8), scales)
