"""16-bit and block-FP8 linear layers. SGLang has no registry for their kernels, so each layer's method is changed."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from torch import Tensor

from tilewright._ops.warmup import BF16, E4M3
from tilewright.compat._engines import products
from tilewright.compat._engines.startup import Layer


class TilewrightLinearMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return products.linear(x, layer.weight, bias)


def fp8_linear(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output: Tensor | None = None,
) -> Tensor:
    """With `input_scale`, the layer before has quantized `input`."""
    result = products.fp8_linear(input, weight, weight_scale, bias, BF16, input_scale)
    return result if output is None else output.copy_(result)


def attach() -> None:
    products.overlap_launches()


def adopt(module: Any, runner: Any) -> Layer | None:
    method: Any = getattr(module, "quant_method", None)
    if isinstance(method, TilewrightLinearMethod):  # a draft model may share the layer
        return products.linear_layer(module)
    if type(method) is UnquantizedLinearMethod and (layer := products.linear_layer(module)):
        method.__class__ = TilewrightLinearMethod
        return layer
    if type(method) is Fp8LinearMethod and runner.dtype == BF16 and _is_block_fp8(module, method):
        method.w8a8_block_fp8_linear = fp8_linear
        return products.fp8_linear_layer(module, BF16)
    return None


def _is_block_fp8(module: Any, method: Any) -> bool:
    """A partial function carries an option that we lack, such as scales that are powers of two."""
    if not method.block_quant or list(method.weight_block_size) != [128, 128] or method.use_marlin:
        return False
    is_plain = get_fp8_gemm_runner_backend().is_auto() and not isinstance(method.w8a8_block_fp8_linear, partial)
    is_as_loaded = module.weight.dtype == E4M3 and module.weight_scale_inv.dtype == torch.float32
    return is_plain and is_as_loaded and module.weight.shape[0] % 8 == module.weight.shape[1] % 16 == 0
