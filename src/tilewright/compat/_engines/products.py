"""16-bit and block-FP8 linear layers, which both engines store alike."""

from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright._ops import warmup
from tilewright.compat import deep_gemm
from tilewright.compat._engines import workloads
from tilewright.compat._engines.startup import Layer, workload


def overlap_launches() -> None:
    """A decoding step is hundreds of short kernels, so the gaps between them count."""
    deep_gemm.set_pdl(True)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() == 2:
        return tw.matmul(x, weight.t(), add=bias)
    return tw.matmul(x.reshape(-1, x.shape[-1]), weight.t(), add=bias).view(*x.shape[:-1], weight.shape[0])


def linear_layer(module: Any) -> Layer | None:
    """None for a layer whose weights or results we would have to copy in every call."""
    weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    if not isinstance(weight, Tensor) or weight.dtype not in (torch.bfloat16, torch.float16) or weight.dim() != 2:
        return None
    n, k = weight.shape
    if not weight.numel() or not weight.is_contiguous() or n % 8 or k % 8:
        return None
    # A bias is left out where the engine adds it later, or on another rank.
    biases = (False,) if bias is None else (False, True)
    return Layer("linear", [workload(workloads.linear, n=n, k=k, dtype=weight.dtype, bias=each) for each in biases])


def fp8_linear(
    x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None, dtype: torch.dtype, x_scale: Tensor | None = None
) -> Tensor:
    """Without `x_scale`, `x` has 16 bits and is quantized first."""
    rows = x.reshape(-1, x.shape[-1])
    if x_scale is None:
        rows, x_scale = tw.quantize(rows)
    result = tw.matmul(rows, weight.t(), a_scale=x_scale, b_scale=scale.t(), add=bias, out_dtype=dtype)
    return result.view(*x.shape[:-1], weight.shape[0])


def fp8_linear_layer(module: Any, dtype: torch.dtype) -> Layer:
    (n, k), biases = module.weight.shape, {False, getattr(module, "bias", None) is not None}
    needs = [workload(workloads.linear, n=n, k=k, dtype=dtype, bias=bias, fp8=True) for bias in biases]
    return Layer("block-FP8 linear", [*needs, workload(warmup.quantize, dtype=dtype)])
