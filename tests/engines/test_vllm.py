"""The vLLM plug-in's classes on top of the real vLLM's, in the simulator. `make test-vllm` installs that."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch
from attention_oracle import E4M3, assert_accurate, assert_accurate_lse, ints, prefix_sums, randn
from attention_problems import engine_step
from programs import python

pytestmark = pytest.mark.slow
pytest.importorskip("vllm")

from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs  # noqa: F401  (vLLM's other modules import in a circle without it)
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    FusedMoEQuantConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backends import fa_utils, flash_attn
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.attention.selector import AttentionSelectorConfig

for name in "flash_attn_varlen_func", "get_scheduler_metadata":  # vLLM binds its kernels only where it finds a GPU
    vars(fa_utils).setdefault(name, None)

from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLADecodeMetadata

from tilewright._runtime.served import served
from tilewright.compat._engines import hooks
from tilewright.compat._engines import vllm as plugin
from tilewright.compat._engines.vllm import attention, experts, indexer, linear, mla, mla_prefill, selection, sparse_mla

BF16 = torch.bfloat16
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}


@pytest.fixture(autouse=True)
def config(monkeypatch):
    """vLLM's questions about the GPU get a Hopper's answers."""
    monkeypatch.setattr(current_platform, "get_device_capability", lambda *_: DeviceCapability(9, 0))
    for probe in "flash_attn_supports_sinks", "flash_attn_supports_kv_cache_dtype":
        monkeypatch.setattr(flash_attn, probe, lambda *args, **kwargs: True, raising=False)
    hooks.warn_once.cache_clear()
    with set_current_vllm_config(made := VllmConfig(device_config=DeviceConfig("cpu"))):
        yield made


def assert_close(found, exact):
    assert found.shape == exact.shape
    assert ((found.double() - exact.double()).norm(dim=-1) <= 0.01 * exact.double().norm(dim=-1)).all()


@pytest.mark.parametrize(
    ("cache", "window", "softcap", "has_sinks"),
    [("auto", None, 3.0, False), ("auto", 50, None, True), ("fp8", 50, None, False)],
)
def test_a_mixed_step_with_padding(device, cache, window, softcap, has_sinks):
    sizes = {
        "heads": 4,
        "kv_heads": 2,
        "size": 64,
        "page": 16,
        "dtype": BF16,
        "kv_dtype": E4M3 if cache == "fp8" else BF16,
    }
    (q, k, v), step, whole = engine_step([1, 3, 40, 0], [200, 99, 70, 0], device, **sizes)
    sinks, half = randn(4, device=device) if has_sinks else None, torch.tensor(0.5, device=device)
    backend = attention.TilewrightBackend.get_impl_cls()(4, 64, 0.2, 2, None, window, cache, softcap, sinks=sinks)
    pages = torch.cat((k.view(torch.uint8), v.view(torch.uint8)), -1).transpose(1, 2)
    metadata = flash_attn.FlashAttentionMetadata(
        44, 40, step["q_starts"], 200, step["k_lengths"], step["page_table"], None
    )
    padded, out = torch.cat((q, q[:4])), q.new_zeros(48, 4, 64)
    layer = SimpleNamespace(_k_scale=half, _v_scale=2 * half + 1)
    backend.forward(layer, padded, None, None, pages if cache == "fp8" else pages.view(BF16), metadata, out)
    meant = step | {"page_table": whole, "scale": 0.2, "softcap": softcap, "sink": sinks}
    meant |= {"window": (49, 0)} if window else {}
    assert_accurate(out[:44], q, k, v, **meant, **({"k_scale": 0.5, "v_scale": 2} if cache == "fp8" else {}))
    assert not out[44:].any()


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_mla_decodes_drafts(device, cache):
    sizes = {
        "heads": 4,
        "kv_heads": 1,
        "size": 576,
        "page": 64,
        "dtype": BF16,
        "kv_dtype": E4M3 if cache == "fp8" else BF16,
    }
    (q, rows, _), step, whole = engine_step([1, 3], [100, 70], device, **sizes)
    others = {"q_lora_rank": None, "qk_head_dim": 192, "kv_b_proj": None}
    backend = mla.TilewrightMLAImpl(4, 576, 0.05, 1, None, None, cache, None, "decoder", None, **LATENT, **others)
    decode = FlashAttnMLADecodeMetadata(step["page_table"], step["k_lengths"], None, step["q_starts"], 3, 100)
    layer = SimpleNamespace(_k_scale=torch.tensor(0.5, device=device))
    out, _ = backend.forward_mqa(q.split([512, 64], -1), rows[:, :, 0], SimpleNamespace(decode=decode), layer)
    meant = step | {"page_table": whole, "scale": 0.05} | ({"k_scale": 0.5, "v_scale": 0.5} if cache == "fp8" else {})
    assert_accurate(out, q, rows, rows[..., :512], **meant)


def test_mla_prefills_a_prompt_and_its_context(device, config):
    backend = mla_prefill.TilewrightPrefill(2, 0.1, **LATENT, vllm_config=config)
    (q, k), v = randn(2, 90, 2, 192, device=device), randn(90, 2, 256, device=device)[..., 128:]
    starts, context = prefix_sums([20, 70], device), prefix_sums([60, 30], device)
    backend.prepare_metadata(SimpleNamespace(query_start_loc=starts, max_query_len=70))
    out = backend.run_prefill_new_tokens(q, k, v, False)
    assert_accurate(out, q, k, v, q_starts=starts, k_starts=starts, causal=True, scale=0.1)
    chunk = SimpleNamespace(query_start_loc=starts, cu_seq_lens=context, max_query_len=70)
    out, lse = backend.run_prefill_context_chunk(chunk, q, k, v)
    assert_accurate(out, q, k, v, q_starts=starts, k_starts=context, scale=0.1)
    assert_accurate_lse(lse, q, k, v, q_starts=starts, k_starts=context, scale=0.1)


def test_sparse_mla_reads_pages_with_gaps_between_them(device):
    q, memory = randn(3, 8, 576, device=device), randn(2, 128, 576, device=device)
    indices = ints([[0, 130, 63, 191], [129, 5, 7, 9], [1, 2, 3, 4]], device)
    backend = object.__new__(sparse_mla.TilewrightSparseImpl)
    backend.scale = 0.05
    out, _ = backend._forward_mqa_kernel(
        q.split([512, 64], -1), memory[:, :64], indices, ints([4, 2, 1], device), layer=None
    )
    for query, count in enumerate([4, 2, 1]):
        rows = memory.flatten(0, 1)[indices[query, :count]].double()
        assert_close(out[query], (0.05 * q[query].double() @ rows.T).softmax(-1) @ rows[:, :512])


def test_the_indexer_gives_each_draft_its_own_keys(device):
    scores, out = torch.randn(4, 300, device=device), torch.empty(4, 64, dtype=torch.int32, device=device)
    indexer.TilewrightTopk("auto")(scores, ints([300, 40], device), 2, out, 64, 300)
    for row, length in enumerate([299, 300, 39, 40]):
        best = scores[row, :length].topk(min(length, 64)).indices.tolist()
        assert sorted(out[row].tolist()) == sorted(best + [-1] * (64 - len(best)))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_linear_layer_with_a_bias(device, config, compiled, monkeypatch):
    for question, answer in ("rank", 0), ("world_size", 1):
        monkeypatch.setattr(f"vllm.model_executor.parameter.get_tensor_model_parallel_{question}", lambda x=answer: x)
    layer = ReplicatedLinear(64, 32, params_dtype=BF16, disable_tp=True).to(device).requires_grad_(False)
    layer.weight.copy_(randn(32, 64)), layer.bias.copy_(randn(32))
    assert linear.adopt(layer, config).kind == "linear"
    x, before = randn(2, 5, 64, device=device), served["kernel"]
    found, _ = (torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager") if compiled else layer)(x)
    assert_close(found, x.double() @ layer.weight.double().T + layer.bias.double())
    assert served["kernel"] == before + 1


def moe_config(**changes):
    sizes = {"num_experts": 4, "experts_per_token": 2, "hidden_dim": 64, "intermediate_size": 64}
    sizes |= {"num_local_experts": 2, "num_logical_experts": 4, "activation": MoEActivation.SILU, "device": "cpu"}
    sizes |= {"routing_method": RoutingMethodType.Default, "in_dtype": BF16}
    return FusedMoEConfig(moe_parallel_config=FusedMoEParallelConfig.make_no_parallel(), **sizes | changes)


def test_experts_on_another_gpu_add_nothing(device):
    x, gate_up, down = (
        randn(5, 64, device=device),
        randn(2, 128, 64, device=device) / 8,
        randn(2, 64, 64, device=device),
    )
    ids, local = ints([[0, 3], [1, 2], [3, 1], [0, 2], [-1, 1]], device), [-1, 0, -1, 1]
    weights, out = torch.rand(5, 2, device=device), torch.empty_like(x)
    layer = experts.TilewrightExperts(moe_config(), FusedMoEQuantConfig.make())
    layer.apply(out, x, gate_up, down, weights, ids, expert_map=ints(local, device), apply_router_weight_on_input=False)
    exact = torch.zeros(5, 64, dtype=torch.float64, device=device)
    for token, choice in (ids >= 0).nonzero().tolist():
        if (expert := local[ids[token, choice]]) >= 0:
            gate, up = (gate_up[expert].double() @ x[token].double()).chunk(2)
            exact[token] += weights[token, choice] * down[expert].double() @ (torch.nn.functional.silu(gate) * up)
    assert_close(out, exact)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"intermediate_size": 60}, "multiples of 8"),
        ({"activation": MoEActivation.SITU}, "SITU"),
        ({"is_lora_enabled": True}, "LoRA"),
    ],
)
def test_experts_that_we_lack_are_declined(changes, reason):
    config, ours = moe_config(**changes), experts.TilewrightExperts
    is_supported, given = ours.is_supported_config(ours, config, None, None, config.activation_format)
    assert is_supported if reason is None else reason in given


@pytest.fixture
def choose(monkeypatch):
    """vLLM's choice of a back end, with ours attached."""

    def choose(named, by_default, is_hopper=True, **layer):
        monkeypatch.setattr(current_platform, "get_attn_backend_cls", lambda selected, *_, **__: f"vLLM's {selected}")
        monkeypatch.setattr(
            current_platform, "get_mla_prefill_backend_cls", current_platform.get_mla_prefill_backend_cls
        )
        selection.attach(by_default, is_hopper)
        asked = AttentionSelectorConfig(
            **{"head_size": 128, "dtype": BF16, "kv_cache_dtype": "auto", "block_size": None} | layer
        )
        return current_platform.get_attn_backend_cls(named and AttentionBackendEnum[named], attn_selector_config=asked)

    plugin.register()
    return choose


def test_we_are_chosen_only_when_asked(choose):
    assert choose(None, by_default=False) == "vLLM's None"
    assert choose("TRITON_ATTN", by_default=True) == "vLLM's AttentionBackendEnum.TRITON_ATTN"
    assert choose("TILEWRIGHT", by_default=False, is_hopper=False) == "vLLM's None"
    assert choose(None, by_default=True).endswith(".TilewrightBackend")
    assert choose("TILEWRIGHT", by_default=False, use_mla=True, head_size=576).endswith(".TilewrightMLABackend")
    packed = {"use_mla": True, "use_sparse": True, "head_size": 576, "kv_cache_dtype": "fp8"}
    assert choose("TILEWRIGHT", by_default=False, **packed).endswith(".TilewrightPackedSparseBackend")


@pytest.mark.parametrize(
    "layer",
    [
        {"use_dcp": True},
        {"use_mm_prefix": True},
        {"use_rswa": True},
        {"attn_type": "encoder_only"},
        {"kv_cache_dtype": "fp8_e5m2"},
        {"dtype": torch.float32},
        {"use_mla": True, "head_size": 320},
        {"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8", "dtype": torch.float16},
    ],
    ids=lambda layer: json.dumps(layer, default=str),
)
def test_a_feature_that_we_lack_is_declined_when_the_back_end_is_chosen(choose, layer, caplog):
    assert choose("TILEWRIGHT", by_default=False, **layer) == "vLLM's None"
    assert not [record for record in caplog.records if record.name == "tilewright"]  # no warning of a failure


def test_a_version_without_a_hook_costs_one_warning(choose, monkeypatch, caplog):
    monkeypatch.delattr(flash_attn.FlashAttentionImpl, "do_kv_cache_update")
    monkeypatch.delitem(sys.modules, attention.__name__)
    assert [choose(None, by_default=True) for _ in range(2)] == ["vLLM's None"] * 2
    (message,) = [record.message for record in caplog.records if record.name == "tilewright"]
    assert "leaves attention to the engine" in message and "do_kv_cache_update" in message


def test_the_drop_in_lies_over_vllms_own_copy_of_flash_mla():
    program = """
import sys, torch, tilewright as tw
if not torch.cuda.is_available():
    sys.modules["vllm._flashmla_C"] = sys  # the compiled kernels, which do not load without a GPU
tw.compat.install("flash_mla")
from vllm.third_party.flashmla.flash_mla_interface import flash_mla_sparse_fwd
q, kv = torch.randn(2, 8, 512).bfloat16(), torch.randn(3, 1, 512).bfloat16()
out, _, _ = flash_mla_sparse_fwd(q, kv, torch.ones(2, 1, 1, dtype=torch.int32), 0.5)
assert torch.equal(out, kv[1].expand_as(q))"""
    python("-c", program)
