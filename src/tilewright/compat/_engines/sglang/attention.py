"""Attention and dense MLA. SGLang's FlashAttention-3 back end keeps all its work but the two calls of the kernel."""

import logging
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention

from tilewright._ops import warmup
from tilewright._ops.attention.heuristics import HEAD_DIMS
from tilewright._ops.warmup import BF16, E4M3
from tilewright.compat import sgl_fa3
from tilewright.compat._engines import workloads
from tilewright.compat._engines.hooks import optional, require, wrap
from tilewright.compat._engines.startup import Layer, workload

logger = logging.getLogger("sglang.tilewright")

_HALVES = torch.bfloat16, torch.float16
_LATENT_ROW = 512, 64


def attach() -> None:
    wrap(FlashAttentionBackend, "__init__", _initialize)


def _initialize(initialize: Any, backend: Any, model_runner: Any, *args: Any, **kwargs: Any) -> None:
    initialize(backend, model_runner, *args, **kwargs)
    with optional("attention and MLA"):
        if lacking := _lacking(backend, model_runner):
            logger.info("Tilewright leaves attention to SGLang: %s is not supported", lacking)
            return
        require(backend, "_fa_kernels", "_get_scheduler_metadata")
        # The fork's default of one split would ask us for batch invariance.
        packed = partial(sgl_fa3.flash_attn_varlen_func, num_splits=backend.num_splits)
        backend._fa_kernels[3] = packed, sgl_fa3.flash_attn_with_kvcache
        backend._get_scheduler_metadata = None  # our kernel plans its own step
        model_runner.tilewright_attention = backend


def _lacking(backend: Any, runner: Any) -> str | None:
    model, cache = runner.model_config, backend.kv_cache_dtype
    takes_fp8 = runner.dtype == BF16 and not backend.use_mla and not backend.kv_cache_is_mxfp8
    takes_cache = cache == runner.dtype in _HALVES or (cache == E4M3 and takes_fp8)
    features = {
        "FlashAttention-4's part": backend.fa_impl_ver != 3 or backend.fa3_upgrades_to_fa4,
        "an encoder": backend.is_encoder_decoder or backend.fa_skip_kv_cache,
        "context parallelism": backend.attn_cp_size > 1 or backend._use_mla_dcp(),
        f"a cache of {cache} under {runner.dtype}": not takes_cache,
        "this size of MLA's rows": backend.use_mla and (model.kv_lora_rank, model.qk_rope_head_dim) != _LATENT_ROW,
    }
    return next((name for name, is_used in features.items() if is_used), None)


def adopt(module: Any, runner: Any) -> Layer | None:
    backend = getattr(runner, "tilewright_attention", None)
    if backend is None or not isinstance(module, RadixAttention):
        return None
    is_invariant = {backend.num_splits == 1} | ({True} if getattr(module, "num_splits", None) == 1 else set())
    # A tree of drafts reads the cache a second time, token by token.
    pages = {backend.page_size, *([1] if backend.topk > 1 else [])}
    sizes = {"h": module.tp_q_head_num, "d": module.head_dim, "d_v": module.v_head_dim}
    if backend.use_mla and module.head_dim > HEAD_DIMS[-1]:
        return Layer("MLA", [workload(warmup.latent_attention, page=page, dtype=runner.dtype) for page in pages])
    if backend.use_mla:
        prompts = partial(workload, workloads.packed_prompts, **sizes, dtype=runner.dtype)
        return Layer("MLA prefill", [prompts(batch_invariant=each) for each in is_invariant])
    steps = partial(
        workload,
        warmup.serving,
        **sizes,
        h_kv=module.tp_k_head_num,
        window=module.sliding_window_size + 1,
        softcap=bool(module.logit_cap),
        dtype=backend.kv_cache_dtype,
        scales=module.k_scale is not None,
    )
    # The model hands over its sinks with each call, so here we cannot tell whether this layer has any.
    sinks = {False, bool(runner.model_config.has_attention_sinks)}
    forms = [
        {"page": page, "batch_invariant": each, "sink": sink}
        for page in pages
        for each in is_invariant
        for sink in sinks
    ]
    return Layer("attention", [steps(**form) for form in forms])
