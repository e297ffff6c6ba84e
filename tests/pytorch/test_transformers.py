"""`attn_implementation="tilewright"`, against `sdpa` in bfloat16 and `eager` in float32."""

import copy
from contextlib import nullcontext

import model_sweep
import pytest
import torch
import transformers
from sampling import slow

import tilewright as tw
import tilewright.compat.transformers
from tilewright._ops.attention.torch_ops import attention_op
from tilewright._ops.route import served

SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0,
}  # fmt: skip
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 1, "num_experts_per_tok": 1},
}
PROMPT, STEPS = 11, 2


def tiny(kind, device="cpu", auto=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    return auto.from_config(config, dtype=torch.bfloat16).to(device).eval()


def batch(padding, device="cpu"):
    tokens = torch.randint(1, SIZES["vocab_size"], (2, PROMPT + STEPS), device=device)
    real = torch.ones_like(tokens)
    real[1, {"none": slice(0), "left": slice(4), "right": slice(8, None), "holes": slice(2, 5)}[padding]] = 0
    return tokens, real


def in_steps(model, tokens, real, cache_kind):
    """The logits of a prompt in two pieces, and then of single tokens."""
    static = cache_kind == "static"
    cache = transformers.StaticCache(model.config, 20) if static else transformers.DynamicCache(config=model.config)
    ends = [7, *range(PROMPT, tokens.shape[1] + 1)]
    pieces = [
        model(tokens[:, first:end], attention_mask=real[:, :end], past_key_values=cache).logits
        for first, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(pieces, 1)[real.bool()]


@torch.no_grad()
def assert_as_accurate(model, run, peer="sdpa", on_kernels=True):
    """Against float32, our error is at most twice the peer's."""

    def result(implementation, dtype):
        changed = copy.deepcopy(model).float() if dtype == torch.float32 else model
        changed.set_attn_implementation(implementation)
        return run(changed).float()

    exact, theirs = result("eager", torch.float32), result(peer, torch.bfloat16)
    before = served.copy()
    ours = result("tilewright", torch.bfloat16)
    assert (served - before).keys() == {"kernel" if on_kernels else "pytorch"}
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@pytest.fixture
def calls(monkeypatch):
    """What reaches our attention."""
    seen, attend = [], attention_op.call
    monkeypatch.setattr(attention_op, "call", lambda call: seen.append(call) or attend(call))
    return seen


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_masks_are_translated(kind, padding, cache, calls):
    tokens, real = batch(padding)
    peer = "sdpa" if kind in ("llama", "mistral") else "eager"  # it has no soft cap and no sinks
    assert_as_accurate(tiny(kind), lambda model: in_steps(model, tokens, real, cache), peer, on_kernels=False)
    assert padding in ("right", "holes") or all(call.mask is None for call in calls)


@pytest.mark.parametrize(
    ("kind", "padding", "cache"),
    [("llama", "left", "static"), ("mistral", "left", "dynamic"), ("llama", "holes", "dynamic")],
)
def test_on_our_kernels(device, kind, padding, cache):
    tokens, real = batch(padding, device)
    assert_as_accurate(tiny(kind, device, num_hidden_layers=1), lambda model: in_steps(model, tokens, real, cache))


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
def test_encoders(kind, padding):
    tokens, real = batch(padding)
    model = tiny(kind, auto=transformers.AutoModel, local_attention=6, head_dim=16)
    assert_as_accurate(model, lambda model: model(tokens, attention_mask=real)[0][real.bool()], on_kernels=False)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("told_by", ["positions", "starts", "both", "starts under a mask"])
def test_packed_sequences_do_not_see_each_other(kind, told_by, calls):
    def run(model):
        if model.config._attn_implementation != "tilewright":
            return torch.cat([model(part).logits for part in tokens.split([5, 8], 1)], 1)
        options = {"use_cache": told_by.startswith("starts")}  # with a cache, Transformers ignores the positions
        if told_by != "positions":
            options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts, "max_length_q": 8, "max_length_k": 8}
        if told_by == "starts under a mask":
            options["attention_mask"] = (
                torch.ones(2, 1, 13, 13, dtype=torch.bool).tril().triu(-5 if kind == "mistral" else -13)
            )
        return model(tokens, position_ids=positions, **options).logits

    tokens, positions = batch("none")[0], torch.cat((torch.arange(5), torch.arange(8))).expand(2, -1)
    starts = torch.tensor([0, 5, 13, 18, 26], dtype=torch.int32)
    assert_as_accurate(tiny(kind), run, on_kernels=False)
    assert told_by == "starts under a mask" or all(call.mask is None and call.q_starts is not None for call in calls)


def test_dropout_follows_the_mode_and_the_seed():
    def logits(seed):
        torch.manual_seed(seed)
        return model(tokens).logits

    model, tokens = tiny("llama", attention_dropout=0.5), batch("none")[0]
    model.set_attn_implementation("tilewright")
    assert torch.equal(logits(1), logits(2))
    model.train()
    assert torch.equal(logits(1), logits(1)) and not torch.equal(logits(1), logits(2))


@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "uses_pages"),
    [
        ("llama", True),
        pytest.param("llama", False, marks=pytest.mark.slow),
        pytest.param("gemma2", False, marks=pytest.mark.slow),
    ],
)
def test_continuous_batching(place, kind, uses_pages, calls, monkeypatch):
    """Each token that is made must be the best, or as good as that within rounding, for `eager` in float32."""
    batching = transformers.generation.continuous_batching
    has_pages = hasattr(getattr(transformers, "ContinuousBatchingConfig", None), "page_size")
    if not has_pages or not hasattr(batching.ContinuousBatchingManager, "switch_to_cb_friendly_attn"):
        pytest.skip("this release of Transformers has another kind of continuous batching")
    if place == "cpu":  # Transformers keeps block tables for GPUs
        monkeypatch.setattr(batching.initialization, "ensure_block_table_is_available", lambda *_: None)
    model = tiny(kind, place)
    model.set_attn_implementation("tilewright")
    prompts = [torch.randint(1, SIZES["vocab_size"], (length,)).tolist() for length in (3, 29, 11, 17)]
    settings = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=32, max_batch_tokens=24, max_blocks_per_request=4 if uses_pages else 0
    )
    greedy = transformers.GenerationConfig(max_new_tokens=6, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, generation_config=greedy, continuous_batching_config=settings)
    assert len(results) == len(prompts) and all(call.mask is None for call in calls)
    assert calls and any(call.page_table is not None for call in calls) == uses_pages
    model.float().set_attn_implementation("eager")
    for result in results.values():
        made = torch.tensor(result.generated_tokens, device=place)
        logits = model(torch.tensor([result.prompt_ids + result.generated_tokens], device=place)).logits[0, -7:-1]
        assert len(made) == 6 and (logits.amax(1) - logits[range(6), made]).max() < 0.1 * logits.std()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, cache):
    model, (tokens, real) = tiny("llama", device, num_hidden_layers=1), batch("left", device)
    model.set_attn_implementation("tilewright")
    launched = served["kernel"]
    with torch.inference_mode():
        made = model.generate(
            tokens, attention_mask=real, max_new_tokens=4, min_new_tokens=4, do_sample=False,
            cache_implementation=cache, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        assert served["kernel"] > launched
        model.set_attn_implementation("eager")
        alone = model.float()(made.sequences[1:, 4:-1]).logits[0, -4:]
    assert (torch.stack(made.logits)[:, 1] - alone).norm() < 0.03 * alone.norm()


@pytest.mark.parametrize("cache", [slow("dynamic"), "static"])
def test_compiled_whole(cache):
    def run(model):
        if model.config._attn_implementation == "tilewright":
            model.compile(fullgraph=True, backend="eager")
        return in_steps(model, tokens[:, : PROMPT + 1], real[:, : PROMPT + 1], cache)

    torch.compiler.reset()
    tokens, real = batch("left")
    assert_as_accurate(tiny("llama", num_hidden_layers=1), run, on_kernels=False)


@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_that_the_caller_changed(additive):
    def run(model):
        embeddings = model.get_input_embeddings()(tokens)
        mask = transformers.masking_utils.create_causal_mask(model.config, embeddings, real, None)
        mask[..., 6] = False if mask.dtype == torch.bool else -torch.inf
        if additive and mask.dtype == torch.bool:
            mask = torch.where(mask, 0, torch.finfo(model.dtype).min).to(model.dtype)
        return model(tokens, attention_mask=mask).logits[real.bool()]

    tokens, real = batch("left")
    assert_as_accurate(tiny("llama"), run, on_kernels=False)


def test_a_mask_that_adds_to_the_scores():
    tokens = batch("none")[0]
    mask = (2 * torch.randn(2, 1, 13, 13)).bfloat16().masked_fill(torch.ones(13, 13).triu(1) > 0, -torch.inf)
    assert_as_accurate(
        tiny("llama"), lambda model: model(tokens, attention_mask=mask.to(model.dtype)).logits, on_kernels=False
    )


def test_what_is_not_offered_raises():
    def run(model, **options):
        model.config._attn_implementation = "tilewright"
        return model(batch("none")[0], **options)

    with pytest.raises(NotImplementedError, match="float32"):
        run(tiny("llama").float())
    with pytest.raises(NotImplementedError, match="attention interface"):
        run(tiny("bloom"))


@pytest.mark.parametrize("name", ["LlamaModel", "Gemma2Model", "GptOssModel", "Qwen3VLTextModel"])
def test_common_models_get_no_mask_for_a_plain_prompt(name):
    """One would take memory in the square of its length."""
    config = getattr(transformers, name).config_class(attn_implementation="tilewright")
    assert transformers.masking_utils.create_causal_mask(config, torch.zeros(1, 9, 8), None, None) is None


# Each stands for one way in which a model's needs differ from Llama's.
SAMPLE = {
    "DeepseekV4Model": model_sweep.AGREES,  # it computes with its mask
    "NllbMoeModel": model_sweep.AGREES,  # its decoder's layers do not call themselves causal
    "PegasusXModel": model_sweep.AGREES,
    "Gemma4ForCausalLM": model_sweep.AGREES,  # it acts on the attention's name
    "PaliGemmaModel": model_sweep.AGREES,  # its mask is causal, and its layers are not
    "Phi4MultimodalVisionModel": model_sweep.AGREES,  # the other way round
    "BridgeTowerModel": model_sweep.AGREES,
    "BartModel": model_sweep.AGREES,
    "CLIPModel": model_sweep.AGREES,
    "T5Model": model_sweep.AGREES,  # a position bias
    "MPNetModel": model_sweep.REFUSED,  # it never calls the attention that was chosen
}


@pytest.mark.parametrize(("name", "verdict"), SAMPLE.items())
def test_a_sample_of_all_models(name, verdict):
    if not hasattr(transformers, name):
        pytest.skip(f"this release of Transformers has no {name}")
    found, details = model_sweep.judge(getattr(transformers, name))
    assert found == verdict, details


@pytest.mark.slow
@pytest.mark.parametrize("family", model_sweep.families())
def test_every_model_agrees_with_eager_or_is_refused(family):
    verdicts = model_sweep.judge_family(family)
    assert not [(name, details) for name, verdict, details in verdicts if verdict == model_sweep.WRONG]
    if all(verdict == model_sweep.UNBUILT for _, verdict, _ in verdicts):
        pytest.skip("no small instance was found that runs with eager attention")


@pytest.mark.parametrize("is_simulated", [False, slow(True)])
def test_a_pretrained_model(is_simulated):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, attn_implementation="tilewright"
    )
    prompts = ["The capital of France is", "Water is made of two elements, which are called hydrogen and"]
    inputs, ours = tokenizer(prompts, padding=True, return_tensors="pt"), []

    def run(model):
        ours[:] = model(**inputs).logits
        return torch.stack(ours)[inputs.attention_mask.bool()]

    launched = served["kernel"]
    with tw.simulate() if is_simulated else nullcontext():
        assert_as_accurate(model, run, on_kernels=is_simulated)
    assert served["kernel"] - launched == model.config.num_hidden_layers * is_simulated
    assert [tokenizer.decode(logits[-1].argmax()) for logits in ours] == [" Paris", " oxygen"]
