"""Linear layers whose FP8 weights have a scale for each block of 128 by 128."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as registry
from vllm.model_executor.kernels.linear.scaled_mm.cutlass import CutlassFp8BlockScaledMMKernel
from vllm.platforms import PlatformEnum

import tilewright as tw
from tilewright.compat._engines import products
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer

require(CutlassFp8BlockScaledMMKernel, "apply_block_scaled_mm", "_get_layer_params")


class TilewrightFp8Kernel(CutlassFp8BlockScaledMMKernel):
    """It takes its operands as CUTLASS does, so vLLM can still fuse their quantization into the layer before."""

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return (True, None) if compute_capability in (90, None) else (False, "needs a Hopper GPU")

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        n, k = config.weight_shape
        if tuple(config.weight_quant_key.scale.group_shape) != (128, 128) or n % 8 or k % 16:
            return False, "needs blocks of 128 by 128, and rows that are multiples of 16 bytes"
        if config.out_dtype not in (torch.bfloat16, torch.float16):
            return False, "needs a 16-bit result"
        return super().can_implement(config)

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None, **options: Any) -> Tensor:
        # Alone, our quantization takes half the time of vLLM's. But vLLM's compiler can fuse only its own.
        if torch.compiler.is_compiling() or not isinstance(x, Tensor):
            return super().apply_weights(layer, x, bias, **options)
        stored = self._get_layer_params(layer)
        return products.fp8_linear(x, stored.weight, stored.block_scale, bias, self.config.out_dtype)

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return tw.matmul(A, B.t(), a_scale=As, b_scale=Bs.t(), out_dtype=self.config.out_dtype)


def attach(config: Any) -> None:
    # `register_linear_kernel` would put us last, behind kernels that take every layer.
    kernels = registry._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CUDA]
    if TilewrightFp8Kernel not in kernels and _has_float_scales(config):
        kernels.insert(0, TilewrightFp8Kernel)


def _has_float_scales(config: Any) -> bool:
    """DeepSeek-V4's are bytes, and its layers hand their weights straight to DeepGEMM."""
    return not getattr(config.quant_config, "is_scale_e8m0", False)


def adopt(module: Any, config: Any) -> Layer | None:
    holders = (getattr(module, name, None) for name in ("quant_method", "scheme"))
    kernels = [x for holder in holders for x in getattr(holder, "__dict__", {}).values()]
    for kernel in kernels:
        if isinstance(kernel, TilewrightFp8Kernel):
            return products.fp8_linear_layer(module, kernel.config.out_dtype)
    return None
