"""The activation of dense gated layers, for those whose first product is ours already."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.activation import SiluAndMul

from tilewright.compat._engines import gated
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer
from tilewright.compat._engines.vllm.linear import TilewrightLinearMethod


def _activate(gate_up: Tensor) -> Tensor:
    out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    torch.ops._C.silu_and_mul(out, gate_up)
    return out


_product = gated.gated_product("vllm", _activate)


class TilewrightGatedMethod(TilewrightLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(x, layer.weight)


def attach(config: Any) -> None:
    require(torch.ops._C, "silu_and_mul")


def adopt(module: Any, config: Any) -> Layer | None:
    # The two forms round differently, and an adapter adds to the product before the activation.
    if envs.VLLM_BATCH_INVARIANT or config.lora_config is not None:
        return None
    return gated.fuse(module, SiluAndMul, TilewrightLinearMethod, TilewrightGatedMethod)
