"""The lightning indexer's scores, for which vLLM calls DeepGEMM and so nvcc, and its choice of the best keys."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers import sparse_attn_indexer
from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk
from vllm.utils import deep_gemm as engine_deep_gemm

import tilewright as tw
from tilewright.compat import deep_gemm
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import require, wrap
from tilewright.compat._engines.startup import Layer, workload

# They go together, since DeepGEMM's paged kernel cannot read our schedule.
_FUNCTIONS = "fp8_fp4_mqa_logits", "fp8_fp4_paged_mqa_logits", "get_paged_mqa_logits_metadata"
_PAGE = 64


def _suits_us(config: Any) -> bool:
    """DeepSeek-V3.2's indexer, and not the compressed ones of later models."""
    model = config.model_config.hf_text_config
    is_plain = getattr(model, "index_head_dim", None) == 128 and not getattr(model, "compress_ratios", None)
    return is_plain and config.attention_config.indexer_kv_dtype in ("auto", "fp8")


def attach(config: Any) -> None:
    if not _suits_us(config):
        return
    require(engine_deep_gemm, *(f"_{name}_impl" for name in _FUNCTIONS))
    require(sparse_attn_indexer, "has_deep_gemm", "get_indexer_topk")
    require(SparseIndexerTopk, "forward_prefill", "_row_ends")
    engine_deep_gemm._lazy_init()  # which would skip its other functions once ours are in place
    for name in _FUNCTIONS:
        setattr(engine_deep_gemm, f"_{name}_impl", getattr(deep_gemm, name))
    sparse_attn_indexer.has_deep_gemm = lambda: True
    wrap(sparse_attn_indexer, "get_indexer_topk", _selector)


@cache
def _selector(choose: Any, backend: str) -> Any:
    return TilewrightTopk(backend) if backend == "auto" else choose(backend)


class TilewrightTopk(SparseIndexerTopk):
    def forward_prefill(self, logits: Tensor, starts: Tensor | None, ends: Tensor, out: Tensor, count: int) -> None:
        tw.top_indices(logits, count, starts=starts, ends=ends, out=out)

    def forward(self, logits: Tensor, lengths: Tensor, drafts: int, out: Tensor, count: int, longest: int) -> None:
        tw.top_indices(logits, count, ends=self._row_ends(lengths, drafts, len(logits)), out=out)


def adopt(module: nn.Module, config: Any) -> Layer | None:
    if not isinstance(module, sparse_attn_indexer.SparseAttnIndexer) or not _suits_us(config):
        return None
    sizes = {"h": config.model_config.hf_text_config.index_n_heads, "d": module.head_dim, "page": _PAGE}
    scores = workload(
        workloads.index_scores, **sizes, drafts=1 + config.num_speculative_tokens, dtype=module.logits_dtype
    )
    return Layer("indexer", [scores, workload(workloads.top_indices, width=module.max_model_len)])
