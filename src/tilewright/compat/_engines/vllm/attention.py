"""Attention over a paged cache. vLLM's FlashAttention back end keeps the metadata, and writes the cache."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionBackend,
    FlashAttentionImpl,
    FlashAttentionMetadataBuilder,
)

import tilewright as tw
from tilewright._ops import warmup
from tilewright._ops.warmup import E4M3
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer, workload

require(FlashAttentionImpl, "forward", "do_kv_cache_update")


class OnHopper:
    """What all our back ends decline."""

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major == 9

    @classmethod
    def supports_dcp(cls) -> bool:
        return False

    @classmethod
    def supports_pcp(cls) -> bool:
        return False


class TilewrightBackend(OnHopper, FlashAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return TilewrightImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TilewrightBuilder

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type == AttentionType.DECODER

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return False

    @classmethod
    def supports_rswa(cls) -> bool:
        return False

    @classmethod
    def supports_combination(cls, *args: Any, **kwargs: Any) -> str | None:
        config = get_current_vllm_config_or_none()
        if config and config.model_config and config.model_config.is_diffusion:
            return "a causal mask for some requests only is not supported"
        return super().supports_combination(*args, **kwargs)


def backend_for(layer: Any) -> type:
    return TilewrightBackend


class TilewrightBuilder(FlashAttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.aot_schedule = False  # our kernel plans its own step


class TilewrightImpl(FlashAttentionImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        left = self.sliding_window[0]
        self._window = None if left < 0 else (left, left)  # a causal step closes its right side
        self._is_fp8 = self.kv_cache_dtype.startswith("fp8")
        if torch.get_default_dtype() == torch.float16:  # FP8 queries with a float16 result would be further kernels
            self.supports_quant_query_input = False

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Tilewright's attention does not quantize its output")
        if attn_metadata is None:  # vLLM is measuring memory
            return output.zero_()
        step, scales = attn_metadata, {}
        if self._is_fp8:
            kv_cache, scales = kv_cache.view(E4M3), {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
            if query.dtype == E4M3:
                scales["q_scale"] = layer._q_scale
        k, v = kv_cache.transpose(1, 2).split(self.head_size, dim=-1)
        tw.attention(
            query[: step.num_actual_tokens],
            k,
            v,
            out=output[: step.num_actual_tokens],
            q_starts=step.query_start_loc,
            k_lengths=step.seq_lens,
            page_table=step.block_table,
            max_q_length=step.max_query_len,
            causal=step.causal,
            window=self._window,
            scale=self.scale,
            softcap=self.logits_soft_cap or None,
            alibi_slopes=self.alibi_slopes,
            sink=self.sinks,
            batch_invariant=self.batch_invariant_enabled,
            **scales,
        )
        return output

    def tilewright_layer(self, layer: Any, config: Any) -> Layer:
        dtype: torch.dtype = layer.dtype
        steps = workload(
            warmup.serving,
            h=self.num_heads,
            h_kv=self.num_kv_heads,
            d=self.head_size,
            page=layer.kv_cache.shape[2] if layer.kv_cache.numel() else config.cache_config.block_size,
            window=self.sliding_window[0] + 1,
            sink=self.sinks is not None,
            softcap=bool(self.logits_soft_cap),
            alibi=self.alibi_slopes is not None,
            dtype=E4M3 if self._is_fp8 and self.supports_quant_query_input else dtype,
            kv_dtype=E4M3 if self._is_fp8 else dtype,
            batch_invariant=self.batch_invariant_enabled,
        )
        return Layer("attention", [steps])
