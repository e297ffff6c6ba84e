"""Layers of experts with 16-bit or block-FP8 weights, which vLLM stores for its Triton kernel as we take them."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle.base import RequantizationSourceExperts
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym
from vllm.platforms import current_platform

import tilewright as tw
from tilewright._ops.warmup import E4M3
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import require, wrap
from tilewright.compat._engines.startup import Layer, workload

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_tanh", "swigluoai": "gpt_oss"}
_BLOCK_FP8 = kFp8Static128BlockSym, kFp8Dynamic128Sym


class TilewrightExperts(modular_kernel.FusedMoEExpertsModular):
    @staticmethod
    def is_supported_config(cls: Any, config: Any, *others: Any) -> tuple[bool, str | None]:
        multiple = 128 if others[0] is not None else 8
        if config.hidden_dim % multiple or config.intermediate_size_per_partition % multiple:
            return False, f"the experts' sizes are no multiples of {multiple}"
        if config.in_dtype not in (torch.bfloat16, torch.float16):
            return False, "the activations do not have 16 bits"
        if config.swiglu_alpha not in (None, 1) or config.swiglu_beta not in (None, 0):
            return False, "the activation function has an alpha or a beta"
        return modular_kernel.FusedMoEExperts.is_supported_config(cls, config, *others)

    @staticmethod
    def activation_format() -> Any:
        return TritonExperts.activation_format()

    @staticmethod
    def _supports_current_device() -> bool:
        return True  # we are attached on Hopper alone

    @staticmethod
    def _supports_no_act_and_mul() -> bool:
        return False

    @staticmethod
    def _supports_quant_scheme(weight_key: Any, activation_key: Any) -> bool:
        return (weight_key, activation_key) in ((None, None), _BLOCK_FP8)

    @staticmethod
    def _supports_activation(activation: Any) -> bool:
        return activation.value in _ACTIVATIONS

    @staticmethod
    def _supports_parallel_config(config: Any) -> bool:
        """The all-to-all libraries send tokens that are quantized or already sorted."""
        return not config.use_all2all_kernels or config.use_ag_rs_all2all_kernels

    @staticmethod
    def _supports_batch_invariance() -> bool:
        return True

    @property
    def expects_unquantized_inputs(self) -> bool:
        return True

    finalize_weight_and_reduce_impl = TritonExperts.finalize_weight_and_reduce_impl

    @cached_property
    def options(self) -> dict[str, Any]:
        name = _ACTIVATIONS[self.moe_config.activation.value]
        limit = self.activation_config.clamp_limit if name == "silu" else None  # vLLM reads it for no other
        return {"activation": name, "limit": limit, "interleaved": name == "gpt_oss"}

    def workspace_shapes(self, M: int, N: int, K: int, *others: Any, **named: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        *,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        ids = topk_ids if expert_map is None else torch.where(topk_ids < 0, -1, expert_map[topk_ids])
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        scales = {"gate_up_scale": self.w1_scale, "down_scale": self.w2_scale}
        biases = {"gate_up_bias": self.w1_bias, "down_bias": self.w2_bias}
        tw.moe(hidden_states, w1, w2, ids.int(), weights.float(), out=output, **scales, **biases, **self.options)


def attach(config: Any) -> None:
    require(unquantized_fused_moe_method, "select_unquantized_moe_backend")
    if not getattr(config.quant_config, "is_scale_e8m0", False):
        wrap(current_platform, "get_moe_backends", _fp8_backends)
    wrap(unquantized_fused_moe_method, "select_unquantized_moe_backend", _choose_for_16_bits)


def _fp8_backends(list_others: Any) -> dict[str, type]:
    return list_others() | {"tilewright": TilewrightExperts}


def _choose_for_16_bits(choose: Any, moe_config: Any) -> Any:
    backend, experts = choose(moe_config=moe_config)
    scheme = None, None, moe_config.activation_format
    is_open = moe_config.moe_backend == "auto" and experts is not RequantizationSourceExperts
    if is_open and TilewrightExperts.is_supported_config(TilewrightExperts, moe_config, *scheme)[0]:
        return UnquantizedMoeBackend.TRITON, TilewrightExperts
    return backend, experts


def adopt(module: Any, config: Any) -> Layer | None:
    kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
    experts = getattr(kernel, "fused_experts", None)
    if not isinstance(experts, TilewrightExperts) or not hasattr(module, "w2_weight"):
        return None
    (count, d, f), is_fp8 = module.w2_weight.shape, module.w2_weight.dtype == E4M3
    sizes = {"experts": count, "topk": experts.moe_config.experts_per_token, "d": d, "f": f}
    dtypes = {"dtype": experts.moe_config.in_dtype, "fp8": is_fp8, "bias": getattr(experts.w1_bias, "dtype", None)}
    needs = workload(workloads.moe, **sizes, **dtypes, **experts.options)
    return Layer("block-FP8 experts" if is_fp8 else "experts", [needs])
