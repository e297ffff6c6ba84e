"""Layers of experts with 16-bit or block-FP8 weights, in the place of SGLang's Triton kernel."""

from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

import tilewright as tw
from tilewright._ops.warmup import E4M3
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer, workload

_GPT_OSS_ALPHA = 1.702


def attach() -> None:
    require(StandardCombineInput, "hidden_states")


def _experts(options: dict[str, Any], dispatched: Any, stored: Any, config: Any) -> Any:
    weights, ids, _ = dispatched.topk_output
    if config.routed_scaling_factor not in (None, 1):
        weights = weights * config.routed_scaling_factor
    scales = {"gate_up_scale": stored.w13_scale, "down_scale": stored.w2_scale}
    biases = {"gate_up_bias": stored.b13, "down_bias": stored.b2}
    x, gate_up, down = dispatched.hidden_states, stored.w13_weight, stored.w2_weight
    return StandardCombineInput(tw.moe(x, gate_up, down, ids.int(), weights.float(), **scales, **biases, **options))


def _activation(config: Any, stored: Any) -> dict[str, Any] | None:
    """Its keywords in `tw.moe`, or None if we lack it."""
    if not config.is_gated or config.activation not in ("silu", "gelu", "gelu_tanh") or config.gemm1_beta is not None:
        return None
    if config.activation == "silu" and config.gemm1_alpha == _GPT_OSS_ALPHA:
        return {"activation": "gpt_oss", "limit": config.gemm1_clamp_limit, "interleaved": config.gate_up_interleaved}
    if config.gemm1_alpha is not None or config.gemm1_clamp_limit is not None:
        return None
    limit = config.swiglu_limit if config.activation == "silu" else None
    return {"activation": config.activation, "limit": limit, "interleaved": stored.fuse_swiglu_interleaved}


def _takes_weights(stored: Any, dtype: torch.dtype) -> bool:
    _, d, f = stored.w2_weight.shape
    if stored.w2_weight.dtype != E4M3:
        return stored.w2_weight.dtype == dtype in (torch.bfloat16, torch.float16) and d % 8 == f % 8 == 0
    has_blocks = list(stored.block_shape or ()) == list(stored.w2_block_shape or stored.block_shape or ()) == [128, 128]
    is_plain = stored.use_fp8_w8a8 and stored.w2_scale.dtype == torch.float32 and not stored.fuse_swiglu_interleaved
    return has_blocks and is_plain and d % 128 == f % 128 == 0


def adopt(module: Any, runner: Any) -> Layer | None:
    method: Any = getattr(module, "quant_method", None)
    experts = getattr(method, "runner", None)
    function = getattr(experts, "fused_func", None)
    is_triton = function is fused_experts_none_to_triton or getattr(function, "func", None) is _experts
    if experts is None or not is_triton or not hasattr(method, "get_triton_quant_info"):
        return None
    config, stored = experts.config, method.get_triton_quant_info(module)
    options = _activation(config, stored)
    if (
        not options
        or config.no_combine
        or config.apply_router_weight_on_input
        or not _takes_weights(stored, runner.dtype)
    ):
        return None
    experts.fused_func = partial(_experts, options)
    (count, d, f), is_fp8 = stored.w2_weight.shape, stored.w2_weight.dtype == E4M3
    dtypes = {"dtype": runner.dtype, "fp8": is_fp8, "bias": getattr(stored.b13, "dtype", None)}
    needs = workload(workloads.moe, experts=count, topk=config.top_k, d=d, f=f, **dtypes, **options)
    return Layer("block-FP8 experts" if is_fp8 else "experts", [needs])
