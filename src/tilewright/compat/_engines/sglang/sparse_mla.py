"""Sparse MLA and its indexer's scores, in SGLang's back end `dsa`. The choice of the best keys stays SGLang's."""

import logging
from typing import Any

import torch
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.layers.radix_attention import RadixAttention
from torch import Tensor

import tilewright as tw
from tilewright.compat import deep_gemm, sgl_fa3
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import optional, require, wrap
from tilewright.compat._engines.startup import Layer, workload

logger = logging.getLogger("sglang.tilewright")

_ROW, _PACKED_ROW_BYTES, _PAGE = 576, 656, 64
_KERNELS = {"fa3", "flashmla_sparse", "flashmla_kv", "flashmla_auto"}  # those of its choices that we stand in for


def attach() -> None:
    require(DeepseekSparseAttnBackend, "_forward_fa3", "_forward_flashmla_sparse", "_call_flash_mla_with_kvcache")
    require(dsa_backend, "flash_attn_varlen_func")
    require(dsa_indexer, "resolve_fp8_mqa_logits_fn", "resolve_fp8_paged_mqa_logits_fn")
    wrap(DeepseekSparseAttnBackend, "__init__", _initialize)


def _initialize(initialize: Any, backend: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
    initialize(backend, model_runner, *args, **kwargs)
    with optional("sparse MLA and its indexer"):
        if lacking := _lacking(backend, model_runner):
            logger.info("Tilewright leaves sparse MLA to SGLang: %s is not supported", lacking)
            return
        backend._forward_fa3 = _on_split_queries
        backend._forward_flashmla_sparse = _on_rows
        backend._call_flash_mla_with_kvcache = _on_packed_pages
        dsa_backend.flash_attn_varlen_func = _short_prompts
        dsa_indexer.resolve_fp8_mqa_logits_fn = lambda: deep_gemm.fp8_mqa_logits
        dsa_indexer.resolve_fp8_paged_mqa_logits_fn = lambda: deep_gemm.fp8_paged_mqa_logits
        model_runner.tilewright_sparse_mla = backend


def _lacking(backend: Any, runner: Any) -> str | None:
    model = runner.model_config
    has_our_rows = backend.kv_cache_dim in (_ROW, _PACKED_ROW_BYTES) and model.qk_rope_head_dim == 64
    features = {
        f"a model of {runner.dtype}": runner.dtype != torch.bfloat16,
        "this format of MLA's rows": not has_our_rows,
        "the chosen kernel": not {backend.dsa_prefill_impl, backend.dsa_decode_impl} <= _KERNELS,
        "an indexer that pools keys": backend.dsa_index_kpool > 1,
        "context parallelism": backend.dsa_shards_index_k,
        "deterministic inference": backend.num_splits == 1,
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _short_prompts(**arguments: Any) -> Tensor:
    """Those with no more keys than the indexer would choose."""
    return sgl_fa3.flash_attn_varlen_func(**arguments, num_splits=0)


def _on_split_queries(
    *, q_nope: Tensor, q_rope: Tensor, kv_cache: Tensor, page_table: Tensor, cache_seqlens: Tensor, **others: Any
) -> Tensor:
    """Each query is a sequence, and its indices are a table of pages of one token."""
    q = torch.cat((q_nope, q_rope), dim=-1)
    return _on_rows(q, kv_cache, others["v_head_dim"], page_table, others["sm_scale"], cache_seqlens[: len(q)])


def _on_rows(
    q_all: Tensor,
    kv_cache: Tensor,
    v_head_dim: int,
    page_table_1: Tensor,
    sm_scale: float,
    topk_length: Tensor | None = None,
    attn_sink: Tensor | None = None,
    allow_small_heads: bool = False,
) -> Tensor:
    lengths = topk_length if topk_length is not None and len(topk_length) == len(q_all) else None  # else it is padded
    indices = page_table_1[:, None]
    return tw.sparse_attention(q_all, kv_cache, indices, scale=sm_scale, lengths=lengths, sink=attn_sink)[0]


def _on_packed_pages(
    *, q: Tensor, k_cache: Tensor, indices: Tensor, topk_length: Tensor | None, softmax_scale: float, **unused: Any
) -> tuple[Tensor, Tensor]:
    out, _, lse = tw.sparse_attention(q.squeeze(1), k_cache, indices, scale=softmax_scale, lengths=topk_length)
    return out[:, None], lse[..., None]


def adopt(module: Any, runner: Any) -> Layer | None:
    backend = getattr(runner, "tilewright_sparse_mla", None)
    if backend is not None and isinstance(module, dsa_indexer.Indexer):
        heads = max(module.n_heads, 32)  # SGLang pads them for DeepGEMM
        sizes = {"h": heads, "d": module.head_dim, "page": _PAGE, "drafts": backend.speculative_num_draft_tokens or 1}
        return Layer("indexer", [workload(workloads.index_scores, **sizes, dtype=torch.float32)])
    if backend is None or not isinstance(module, RadixAttention):
        return None
    if module.head_dim != _ROW:
        sizes = {"h": module.tp_q_head_num, "d": module.head_dim, "d_v": module.v_head_dim}
        return Layer(
            "MLA prefill", [workload(workloads.packed_prompts, **sizes, dtype=runner.dtype, batch_invariant=False)]
        )
    needs = [workload(workloads.sparse_attention, d=_ROW)]
    if {"flashmla_kv", "flashmla_auto"} & {backend.dsa_prefill_impl, backend.dsa_decode_impl}:
        needs.append(workload(workloads.packed_sparse_attention, d=_ROW, token_bytes=_PACKED_ROW_BYTES))
    return Layer("sparse MLA", needs)
