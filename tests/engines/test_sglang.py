"""The SGLang plug-in's functions under the real SGLang's classes. `make test-sglang` installs that."""

import argparse
import os
from types import SimpleNamespace

import pytest
import torch
from attention_oracle import assert_accurate, ints, randn
from attention_problems import engine_step

pytestmark = pytest.mark.slow
pytest.importorskip("sglang")
if not torch.cuda.is_available():
    pytest.skip("SGLang's attention does not import without a GPU", allow_module_level=True)

from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton import TritonMoeQuantInfo, fused_experts_none_to_triton
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.server_args import ServerArgs

from tilewright._runtime.served import served
from tilewright.compat._engines import hooks
from tilewright.compat._engines import sglang as plugin
from tilewright.compat._engines.sglang import attention, experts, linear, sparse_mla

BF16 = torch.bfloat16


def assert_close(found, exact, tolerance=0.01):
    assert found.shape == exact.shape
    assert ((found.double() - exact.double()).norm(dim=-1) <= tolerance * exact.double().norm(dim=-1)).all()


def test_the_option_reaches_the_schedulers_and_leaves_the_choice_to_sglang(monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    plugin.register()
    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    for words, is_asked in (["--attention-backend", "tilewright"], True), ([], False):
        arguments = ServerArgs.from_cli_args(parser.parse_args(["--model-path", "dummy", *words]))
        arguments.resolve_once()
        assert arguments.attention_backend is None
        assert (plugin._ASKED_VARIABLE in os.environ) == is_asked


def attached(**changes):
    """SGLang's back end, with those of its constructor's findings that we read. That needs a whole server."""
    found = {"fa_impl_ver": 3, "fa3_upgrades_to_fa4": False, "is_encoder_decoder": False, "fa_skip_kv_cache": False}
    found |= {"attn_cp_size": 1, "use_mla": False, "kv_cache_dtype": BF16, "kv_cache_is_mxfp8": False, "num_splits": 0}
    found |= {"page_size": 1, "topk": 0, "_fa_kernels": {3: "SGLang's"}, "_get_scheduler_metadata": print} | changes
    backend = object.__new__(FlashAttentionBackend)
    runner = SimpleNamespace(dtype=BF16, model_config=SimpleNamespace(has_attention_sinks=False))
    attention._initialize(lambda *_: vars(backend).update(found, _use_mla_dcp=bool), backend, runner)
    return backend, runner


def test_a_mixed_step_on_pages_of_one_token(device):
    backend, runner = attached()
    assert attention.adopt(RadixAttention(4, 64, 0.2, 2, layer_id=0), runner).kind == "attention"
    (q, k, v), step, whole = engine_step([1, 30], [90, 50], device, heads=4, kv_heads=2, size=64, page=1, dtype=BF16)
    sequences = {"page_table": step["page_table"], "cache_seqlens": step["k_lengths"], "cu_seqlens_q": step["q_starts"]}
    out = backend.flash_attn_with_kvcache(q=q, k_cache=k, v_cache=v, causal=True, ver=3, **sequences)
    assert_accurate(out, q, k, v, **step | {"page_table": whole})


@pytest.mark.parametrize(
    "changes",
    [{"fa_impl_ver": 4}, {"attn_cp_size": 2}, {"kv_cache_dtype": torch.float8_e5m2}, {"is_encoder_decoder": True}],
)
def test_a_feature_that_we_lack_is_declined_as_the_back_end_is_built(changes):
    backend, runner = attached(**changes)
    assert backend._fa_kernels == {3: "SGLang's"}
    assert attention.adopt(RadixAttention(4, 64, 0.2, 2, layer_id=0), runner) is None


def test_a_version_without_a_hook_costs_one_warning(caplog):
    hooks.warn_once.cache_clear()
    for _ in range(2):
        attention._initialize(lambda *_: None, object.__new__(FlashAttentionBackend), SimpleNamespace())
    assert ["leaves attention and MLA to the engine" in message for message in caplog.messages] == [True]


def test_sparse_decoding_with_padded_lengths(device):
    q, rows = randn(2, 8, 576, device=device), randn(200, 1, 576, device=device)
    indices, lengths = ints([[0, 130, 63, 191], [129, 5, 7, 9]], device), ints([4, 2, 0], device)
    operands = {"q_nope": q[..., :512], "q_rope": q[..., 512:], "kv_cache": rows, "v_head_dim": 512}
    out = sparse_mla._on_split_queries(**operands, page_table=indices, cache_seqlens=lengths, sm_scale=0.05)
    for query, count in enumerate([4, 2]):
        chosen = rows[indices[query, :count], 0].double()
        assert_close(out[query], (0.05 * q[query].double() @ chosen.T).softmax(-1) @ chosen[:, :512])


def test_a_linear_layer(device):
    layer = SimpleNamespace(weight=randn(32, 64, device=device), quant_method=UnquantizedLinearMethod())
    assert linear.adopt(layer, None).kind == "linear"
    x, before = randn(5, 64, device=device), served["kernel"]
    assert_close(layer.quant_method.apply(layer, x), x.double() @ layer.weight.double().T)
    assert served["kernel"] == before + 1


def test_a_block_fp8_layer(device):
    x, scales = randn(5, 256, device=device), torch.tensor([[0.5, 2.0]], device=device)
    weight, bias = randn(128, 256, dtype=torch.float8_e4m3fn, device=device), 9 * randn(128, device=device)
    found = linear.fp8_linear(input=x, weight=weight, block_size=[128, 128], weight_scale=scales, bias=bias)
    assert_close(found, x.double() @ (weight.double() * scales.repeat_interleave(128, 1)).T + bias, tolerance=0.04)


def layer_of_experts(device, **settings):
    stored = TritonMoeQuantInfo(randn(2, 128, 64, device=device) / 8, randn(2, 64, 64, device=device))
    runner = SimpleNamespace(fused_func=fused_experts_none_to_triton, config=MoeRunnerConfig(top_k=2, **settings))
    method = SimpleNamespace(runner=runner, get_triton_quant_info=lambda layer: stored)
    return experts.adopt(SimpleNamespace(quant_method=method), SimpleNamespace(dtype=BF16)), runner, stored


def test_experts_with_a_factor_for_their_weights(device):
    adopted, runner, stored = layer_of_experts(device, routed_scaling_factor=2.5)
    assert adopted.kind == "experts"
    x, weights, ids = (
        randn(3, 64, device=device),
        torch.rand(3, 2, device=device),
        ints([[0, 1], [1, -1], [1, 0]], device),
    )
    dispatched = SimpleNamespace(hidden_states=x, topk_output=StandardTopKOutput(weights, ids, None))
    gate, up = torch.einsum("tjfd,td->tjf", stored.w13_weight[ids].double(), x.double()).chunk(2, -1)
    hidden = torch.nn.functional.silu(gate) * up * (2.5 * weights * (ids >= 0))[..., None]
    exact = torch.einsum("tjdf,tjf->td", stored.w2_weight[ids].double(), hidden)
    assert_close(runner.fused_func(dispatched, stored, runner.config).hidden_states, exact)


@pytest.mark.parametrize("settings", [{"activation": "relu2"}, {"no_combine": True}, {"gemm1_clamp_limit": 7.0}])
def test_experts_that_we_lack_are_declined(settings):
    adopted, runner, _ = layer_of_experts("cpu", **settings)
    assert adopted is None and runner.fused_func is fused_experts_none_to_triton
