"""The activation of dense gated layers, for those whose first product is ours already."""

from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.runtime_context import get_exec
from torch import Tensor

from tilewright.compat._engines import gated
from tilewright.compat._engines.sglang.linear import TilewrightLinearMethod
from tilewright.compat._engines.startup import Layer

_product = gated.gated_product("sglang", SiluAndMul())


class TilewrightGatedMethod(TilewrightLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return _product(x, layer.weight)


def attach() -> None:
    """Nothing is needed before the layers are adopted."""


def adopt(module: Any, runner: Any) -> Layer | None:
    # The two forms round differently, and an adapter adds to the product before the activation.
    if get_exec().deterministic.enable_deterministic_inference or getattr(runner, "lora_manager", None):
        return None
    return gated.fuse(module, SiluAndMul, TilewrightLinearMethod, TilewrightGatedMethod)
