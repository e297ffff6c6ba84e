"""Sparse MLA. vLLM has one back end for a 16-bit cache and one for DeepSeek's FP8 format, and so have we."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.flashattn_mla_sparse import FlashAttnMLASparseBackend, FlashAttnMLASparseImpl
from vllm.v1.attention.backends.mla.flashmla_sparse import FlashMLASparseBackend, FlashMLASparseImpl
from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

import tilewright as tw
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import require
from tilewright.compat._engines.startup import Layer, workload
from tilewright.compat._engines.vllm.attention import OnHopper

require(FlashAttnMLASparseImpl, "_forward_mqa_kernel")
require(FlashMLASparseImpl, "_fp8_flash_mla_kernel", "_bf16_flash_mla_kernel")

_ROW = 576
_PACKED_ROW_BYTES = 656


class _Sparse(OnHopper):
    supported_dtypes: ClassVar = [torch.bfloat16]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [_ROW]

    @classmethod
    def supports_hisparse(cls) -> bool:
        return False


class TilewrightSparseBackend(_Sparse, FlashAttnMLASparseBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return TilewrightSparseImpl


class TilewrightPackedSparseBackend(_Sparse, FlashMLASparseBackend):
    supported_kv_cache_dtypes: ClassVar = ["fp8", "fp8_ds_mla"]

    @staticmethod
    def get_impl_cls() -> type:
        return TilewrightPackedSparseImpl


def backend_for(layer: Any) -> type:
    is_packed = (layer.kv_cache_dtype or "").startswith("fp8")
    return TilewrightPackedSparseBackend if is_packed else TilewrightSparseBackend


def _on_rows(q: Tensor, cache: Tensor, indices: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """A 16-bit cache, as pages or as rows."""
    rows = flat_kv_row_view(cache, cache.shape[1])[0] if cache.dim() == 3 else cache
    out, _, lse = tw.sparse_attention(q, rows[:, None], indices.view(len(q), 1, indices.shape[-1]), **options)
    return out, lse


class TilewrightSparseImpl(FlashAttnMLASparseImpl):
    def _forward_mqa_kernel(
        self, q: Tensor | tuple[Tensor, Tensor], cache: Tensor, indices: Tensor, counts: Tensor, **unused: Any
    ) -> tuple[Tensor, None]:
        whole = torch.cat(q, dim=-1) if isinstance(q, tuple) else q
        return _on_rows(whole, cache, indices, lengths=counts, scale=self.scale)[0], None

    def tilewright_layer(self, layer: Any, config: Any) -> Layer:
        return Layer("sparse MLA", [workload(workloads.sparse_attention, d=_ROW)])


class TilewrightPackedSparseImpl(FlashMLASparseImpl):
    """Unlike FlashMLA, we take any number of heads, so nothing is padded."""

    def _fp8_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        kernel_metadata: Any,
        topk_length: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        cache, sequences = kv_c_and_k_pe_cache.view(torch.uint8).unsqueeze(2), q.shape[:2]
        lengths = None if topk_length is None else topk_length.repeat_interleave(sequences[1])
        indices = topk_indices.flatten(0, 1)[:, None]
        out, _, lse = tw.sparse_attention(q.flatten(0, 1), cache, indices, lengths=lengths, scale=self.scale)
        return out.unflatten(0, sequences), lse.unflatten(0, sequences).mT

    def _bf16_flash_mla_kernel(
        self,
        q: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        topk_indices: Tensor,
        topk_length: Tensor | None = None,
        actual_num_heads: int | None = None,
        out: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        q = q[:, :actual_num_heads]
        out = None if out is None else out[:, : q.shape[1]]
        return _on_rows(q, kv_c_and_k_pe_cache, topk_indices, lengths=topk_length, scale=self.scale, out=out)

    def tilewright_layer(self, layer: Any, config: Any) -> Layer:
        decoding = workload(workloads.packed_sparse_attention, d=_ROW, token_bytes=_PACKED_ROW_BYTES)
        return Layer("sparse MLA", [decoding, workload(workloads.sparse_attention, d=_ROW)])
