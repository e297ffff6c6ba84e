"""Dense MLA's decoding, and its short extensions of a prompt."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLABackend, FlashAttnMLAMetadataBuilder

import tilewright as tw
from tilewright._ops import warmup
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer, workload
from tilewright.compat._engines.vllm.attention import OnHopper

require(MLACommonImpl, "forward_mqa")
require(FlashAttnMLAMetadataBuilder, "_schedule_decode")


class TilewrightMLABackend(OnHopper, FlashAttnMLABackend):
    supported_kv_cache_dtypes: ClassVar = [*FlashAttnMLABackend.supported_kv_cache_dtypes, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type:
        return TilewrightMLAImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TilewrightMLABuilder

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [576]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return max(default_block_size, 64)  # smaller pages cannot come by TMA

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any
    ) -> str | None:
        is_fp8 = (kv_cache_dtype or "").startswith("fp8")
        return "an FP8 cache under float16 is not supported" if is_fp8 and dtype == torch.float16 else None


def backend_for(layer: Any) -> type:
    return TilewrightMLABackend


class TilewrightMLABuilder(FlashAttnMLAMetadataBuilder):
    def _schedule_decode(self, *args: Any, **kwargs: Any) -> None:
        """Our kernel plans its own step."""


class TilewrightMLAImpl(MLACommonImpl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False  # the products run in 16 bits anyway
        self._is_fp8 = self.kv_cache_dtype.startswith("fp8")
        self._is_batch_invariant = envs.VLLM_BATCH_INVARIANT

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step, sizes = attn_metadata.decode, (self.kv_lora_rank, self.qk_rope_head_dim)
        q_latent, q_rotary = q if isinstance(q, tuple) else q.split(sizes, dim=-1)
        cache_latent, cache_rotary = cache.unsqueeze(2).split(sizes, dim=-1)
        out = tw.latent_attention(
            q_latent,
            cache_latent,
            q_rotary=q_rotary,
            cache_rotary=cache_rotary,
            q_starts=step.query_start_loc,
            k_lengths=step.seq_lens,
            page_table=step.block_table,
            scale=self.scale,
            causal=True,
            cache_scale=layer._k_scale if self._is_fp8 else None,
            batch_invariant=self._is_batch_invariant,
        )
        return out, None

    def tilewright_layer(self, layer: Any, config: Any) -> Layer:
        page = layer.kv_cache.shape[-2] if layer.kv_cache.numel() else config.cache_config.block_size
        dtypes = {"dtype": layer.act_dtype, "kv_dtype": warmup.E4M3 if self._is_fp8 else None}
        return Layer("MLA", [workload(warmup.latent_attention, h=self.num_heads, page=page, **dtypes)])
