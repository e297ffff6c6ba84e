"""`tilewright warm` for a server: from sizes, and from a model's `config.json`."""

import json
import random
from functools import partial

import pytest
import torch

import tilewright as tw
from tilewright._cli import warm
from tilewright._ops import warmup
from tilewright._runtime import cache
from tilewright._tools.model_config import read_layers
from tilewright.compat import flash_attn_interface

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
SLIDING, FULL = "sliding_attention", "full_attention"
empty = partial(torch.empty, device="meta")
ints = partial(empty, dtype=torch.int32)


def heads(h, h_kv, **others):
    return {"num_attention_heads": h, "num_key_value_heads": h_kv, **others}


LLAMA = heads(32, 8, hidden_size=4096, torch_dtype="bfloat16")
QWEN2 = heads(28, 4, hidden_size=3584, sliding_window=131072, use_sliding_window=False)
GPT_OSS = heads(64, 8, model_type="gpt_oss", head_dim=64, sliding_window=128, layer_types=[SLIDING, FULL])
GEMMA2 = heads(16, 8, head_dim=256, attn_logit_softcapping=50.0, sliding_window=4096)
GEMMA3 = {"text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "sliding_window": 1024}}
GEMMA4 = heads(32, 16, head_dim=256, global_head_dim=512, num_global_key_value_heads=4, sliding_window=1024)
LLAMA4 = heads(40, 8, head_dim=128, attention_chunk_size=8192, layer_types=["chunked_attention", FULL])
PHI3 = {"num_attention_heads": 32, "hidden_size": 3072, "sliding_window": 2047, "dtype": "float16"}

# The file, the words after it, and the layers as a server sees them: heads, key heads, head_dim and options.
SERVERS = {
    "llama": (LLAMA, "", [(32, 8, 128, {})]),
    "llama_tp16": (LLAMA, "tp=16 page=256", [(2, 1, 128, {})]),
    "llama_page1": (LLAMA, "page=1", [(32, 8, 128, {})]),
    "llama_fp8": (LLAMA, "page=64 dtype=e4m3", [(32, 8, 128, {})]),
    "qwen2": (QWEN2, "tp=2 page=32", [(14, 2, 128, {})]),
    "qwen2_fp8_cache": (QWEN2, "kv_dtype=e4m3", [(28, 4, 128, {})]),
    "gpt_oss": (GPT_OSS, "", [(64, 8, 64, {"sink": True}), (64, 8, 64, {"sink": True, "window": (127, 0)})]),
    "gemma2": (GEMMA2, "", [(16, 8, 256, {"softcap": 50}), (16, 8, 256, {"softcap": 50, "window": (4095, 0)})]),
    "gemma3_fp8": (GEMMA3, "dtype=e4m3", [(8, 4, 256, {}), (8, 4, 256, {"window": (1023, 0)})]),
    "gemma4": (GEMMA4 | {"layer_types": [SLIDING, FULL]}, "", [(32, 16, 256, {"window": (1023, 0)}), (32, 4, 512, {})]),
    "llama4": ({"text_config": LLAMA4}, "tp=8", [(5, 1, 128, {"chunk": 8192}), (5, 1, 128, {})]),
    "phi3": (PHI3, "dtype=fp16", [(32, 32, 96, {"window": (2046, 0)})]),
    "invariant": (GPT_OSS, "batch_invariant=true", [(64, 8, 64, {"sink": True, "batch_invariant": True})]),
}


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return tmp_path / "config.json"

    return save


def warmed(*words):
    return set(warmup.kernels_for(warm.calls(warm.parse([str(word) for word in words]))))


def random_step(rng, h, h_kv, d, options, page, dtype, kv_dtype):
    def size(most):
        return round(most ** rng.random())

    drafts = rng.choice([1, 1, size(8)])
    lengths = [drafts] * rng.choice([0, size(16), size(512)]) + [size(8192) for _ in range(rng.choice([0, 0, size(8)]))]
    lengths = (lengths or [size(64)]) + [0] * rng.choice([0, 0, size(32)])  # a captured graph pads its batch
    batch, width = len(lengths), max(size(1 << 20) // page, 1)
    q, (k, v) = empty(sum(lengths), h, d, dtype=dtype), empty(size(9999), 2, page, h_kv, d, dtype=kv_dtype).unbind(1)
    starts, k_lengths, table = ints(batch + 1), ints(batch), ints(batch, width)
    hint, scale = rng.choice([None, max(lengths), size(8192)]), empty(batch, h_kv) if kv_dtype == FP8 else None
    if not options and rng.random() < 0.5:
        sequences = {"cache_seqlens": k_lengths, "page_table": table, "cu_seqlens_q": starts, "max_seqlen_q": hint}
        scales = {"k_descale": scale, "v_descale": scale}
        return partial(flash_attn_interface.flash_attn_with_kvcache, q, k, v, causal=True, **sequences, **scales)
    sequences = {"q_starts": starts, "k_lengths": k_lengths, "page_table": table, "max_q_length": hint}
    options = options | {"sink": empty(h, dtype=BF16) if "sink" in options else None, "return_lse": rng.random() < 0.2}
    return partial(tw.attention, q, k, v, causal=True, k_scale=scale, v_scale=scale, **sequences, **options)


@pytest.mark.parametrize("name", SERVERS)
def test_no_engine_step_needs_a_kernel_that_warm_left_out(saved, name):
    config, words, layers = SERVERS[name]
    named = warmed(saved(config), *words.split())
    assert len(named) <= 8
    given, rng = dict(word.split("=") for word in words.split()), random.Random(name)
    dtype = {"e4m3": FP8, "fp16": FP16, None: BF16}[given.get("dtype")]
    cached = int(given.get("page", 16)), dtype, FP8 if "kv_dtype" in given else dtype
    used = set(warmup.kernels_for(random_step(rng, *rng.choice(layers), *cached) for _ in range(300)))
    assert used and used <= named


def test_sizes_serve_as_a_file_does(saved):
    sizes = "serving h=16 h_kv=2 d=64 window=0,128 sink=true page=32"
    assert warmed(*sizes.split()) == warmed(saved(GPT_OSS).parent, "tp=4", "page=32") != warmed("serving")


@pytest.mark.parametrize("s_q", [1, 2000])
@pytest.mark.parametrize("page", [0, 1, 64])
def test_one_call_with_pages_a_window_and_sinks(s_q, page):
    q, kv = empty(3, s_q, 8, 64, dtype=BF16), empty(*((99, page) if page else (3, 4096)), 2, 64, dtype=BF16)
    pages = {"page_table": ints(3, 4096 // page), "k_lengths": ints(3)} if page else {}
    call = partial(tw.attention, q, kv, kv, causal=True, window=(127, 0), sink=empty(8), **pages)
    words = f"attention b=3 h=8 h_kv=2 s_q={s_q} s_kv=4096 d=64 causal=true window=128 sink=true page={page}"
    assert warmed(*words.split()) == set(warmup.kernels_for([call]))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (QWEN2, [(28, 4, 128, 128, 0, 0, False, False, False, BF16)]),
        (GPT_OSS, [(64, 8, 64, 64, window, 0, True, False, False, BF16) for window in (128, 0)]),
        (
            GEMMA3 | {"torch_dtype": "float16"},
            [(8, 4, 256, 256, window, 0, False, False, False, FP16) for window in (0, 1024)],
        ),
        (LLAMA4, [(40, 8, 128, 128, 0, chunk, False, False, False, BF16) for chunk in (8192, 0)]),
        (
            heads(16, 2, head_dim=192, v_head_dim=128, alibi=True, layer_types=["linear_attention", FULL]),
            [(16, 2, 192, 128, 0, 0, False, False, True, BF16)],
        ),
    ],
)
def test_the_layers_of_a_file(saved, config, expected):
    assert read_layers(saved(config)) == expected


@pytest.mark.parametrize("kind", ["gemma", "gemma2", "gemma3", "gemma4", "gpt_oss", "llava", "mistral", "qwen3"])
def test_files_that_transformers_writes(tmp_path, kind):
    config = pytest.importorskip("transformers").AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    text = config.get_text_config()
    layers = [text.per_layer_config[0], text.per_layer_config[-1]] if kind == "gemma4" else [text]
    expected = {(each.num_attention_heads, each.num_key_value_heads, each.head_dim) for each in layers}
    assert {layer[:3] for layer in read_layers(tmp_path)} == expected


@pytest.mark.parametrize(
    ("config", "words", "message"),
    [
        ("", [], "this is not JSON"),
        ('{"a": 1,\n}', [], "line 2 column 1"),
        ("version https://git-lfs.github.com/spec/v1", [], "git lfs pull"),
        ([LLAMA], [], "must be a JSON object"),
        ({"text_config": 3}, [], "text_config must be a JSON object"),
        ({"hidden_size": 64}, [], "num_attention_heads is missing"),
        (heads(8, 8), [], "hidden_size is missing"),
        (LLAMA | {"head_dim": "128"}, [], "head_dim must be a positive whole number"),
        (LLAMA | {"num_attention_heads": 0}, [], "num_attention_heads must be a positive"),
        (LLAMA | {"num_key_value_heads": 5}, [], "(5) must divide num_attention_heads (32)"),
        (LLAMA | {"head_dim": 1024}, [], "512"),
        (LLAMA | {"torch_dtype": "int8"}, [], "dtype must be bfloat16"),
        (LLAMA | {"kv_lora_rank": 512}, [], "latent attention"),
        (LLAMA | {"attn_logit_softcapping": "no"}, [], "attn_logit_softcapping must be"),
        (LLAMA | {"layer_types": FULL}, [], "layer_types must be a list"),
        (LLAMA | {"layer_types": ["ring_attention"]}, [], "layer_types has 'ring_attention'"),
        (LLAMA | {"layer_types": ["mamba"]}, [], "no layer of attention"),
        (LLAMA | {"layer_types": [SLIDING]}, [], "sliding_window is missing"),
        (QWEN2, ["tp=8"], "cannot be dealt evenly to tp=8"),
        (LLAMA, ["h=8"], "no parameter 'h'; it takes tp, page"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tilewright, saved, config, words, message):
    ended = tilewright("warm", saved(config), *words)
    assert ended.status == 2 and message in ended.err and "config.json" in ended.err


def test_a_missing_file_is_named(tilewright, tmp_path):
    assert f"cannot read {tmp_path}/config.json" in tilewright("warm", tmp_path).err
    assert "no such file" in tilewright("warm", "some-org/some-model").err


@pytest.mark.nvrtc
@pytest.mark.slow
def test_a_model_is_compiled_into_the_cache(tilewright, saved, tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    assert tilewright("warm", saved(GPT_OSS), "--jobs", 2).status == 0
    assert len(cache.entries()) == len(warmed(saved(GPT_OSS)))
