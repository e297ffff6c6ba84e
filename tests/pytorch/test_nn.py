"""`tw.nn`, on plain modules and on Transformers' models, against the same models in float32."""

import copy
import sys
import warnings
from itertools import pairwise

import model_sweep
import moe_problems
import pytest
import tiny_models
import torch
import transformers
from moe_problems import FP8, error
from transformers.integrations import finegrained_fp8
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import tilewright as tw
from tilewright._ops.route import served
from tilewright.compat.transformers import _sparse

BF16 = torch.bfloat16
SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "initializer_range": 0.1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "num_experts_per_tok": 2,
}  # fmt: skip
SPARSE = {
    "num_hidden_layers": 2, "first_k_dense_replace": 2, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32,
    "index_n_heads": 4, "index_head_dim": 128, "index_topk": 8, "initializer_range": 0.05,
}  # fmt: skip
# Every token takes every expert, so that rounding changes no choice.
MODELS = {
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 128, "head_dim": 32},
    "gpt_oss": {"num_local_experts": 2, "head_dim": 32},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE | {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense"] * 2},
}
either_place = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tiny(kind, device="cpu", **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).to(device).eval()


def in_float32(model):
    exact = copy.deepcopy(model).float()
    exact.set_attn_implementation("eager")
    exact.set_experts_implementation("eager")
    return exact


def wholly_converted(model, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return tw.nn.convert(model, **options)


def distance(found, expected):
    return (found.double() - expected).norm() / expected.norm()


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 3, 24), (0, 3, 24)])
def test_linear_and_its_gradients(shape):
    layer, x = tw.nn.Linear(24, 40, dtype=BF16), torch.randn(shape, dtype=BF16, requires_grad=True)
    leaves, upstream = [x, layer.weight, layer.bias], torch.randn(*shape[:-1], 40, dtype=BF16)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    found, expected = layer(x), torch.nn.functional.linear(*wide)
    pairs = torch.autograd.grad(found, leaves, upstream), torch.autograd.grad(expected, wide, upstream.double())
    for value, wanted in (found, expected), *zip(*pairs, strict=True):
        torch.testing.assert_close(value.double(), wanted, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(("held", "given"), [(BF16, torch.float16), (torch.float16, torch.float32)])
def test_autocast_chooses_the_type_as_for_pytorchs_layer(held, given):
    layer, x = torch.nn.Linear(24, 40, dtype=held), torch.randn(5, 24, dtype=given)
    with torch.autocast("cpu"):
        expected = layer(x)
        torch.testing.assert_close(wholly_converted(layer)(x), expected)


def test_nested_inputs_and_wrong_ones():
    layer, rows = tw.nn.Linear(24, 40, dtype=BF16), torch.randn(5, 24, dtype=BF16)
    found = layer(torch.nested.nested_tensor(list(rows.split(3)), layout=torch.jagged)).values()
    assert distance(found, rows.double() @ layer.weight.double().T + layer.bias) < 2**-8
    with pytest.raises(ValueError, match=r"^input must be"):
        layer(rows.float())


def test_a_weight_that_an_inherited_method_reads_stays_in_16_bits():
    class Reader(torch.nn.Module):
        def forward(self, x):
            return x @ self.projection.weight.to(x.dtype)

    model, x = type("Heir", (Reader,), {})(), torch.randn(3, 16, dtype=BF16)
    model.projection = torch.nn.Linear(16, 16, dtype=BF16)
    expected = model(x)
    assert torch.equal(wholly_converted(model, fp8=True)(x), expected)


def test_checkpoints_load_as_they_are():
    stored = moe_problems.in_fp8({"down": torch.randn(200, 144)})
    state = {"weight": stored["down"], "weight_scale_inv": stored["down_scale"]}
    weight = stored["down"].double() * moe_problems.spread(stored["down_scale"], stored["down"])
    x = torch.randn(7, 144, dtype=BF16)
    for fp8, given in (False, state), (True, state), (True, {"weight": weight.bfloat16()}):
        layer = tw.nn.Linear(144, 200, bias=False, dtype=BF16, fp8=fp8)
        layer.load_state_dict(given)
        assert layer.state_dict().keys() == state.keys() and layer.weight.dtype == FP8
        assert given is not state or torch.equal(layer.weight.float(), state["weight"].float())
        assert error(layer(x), x.double() @ weight.T) < 0.06
    with pytest.raises(ValueError, match="weight_scale_inv"):
        layer.load_state_dict({"weight": state["weight"]}, strict=False)
    with pytest.raises(TypeError, match="drops its scales"):
        layer.bfloat16()(x)


def test_what_cannot_be_served_is_left_and_named():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = {"served": torch.nn.Linear(8, 8, dtype=BF16), "wide": torch.nn.Linear(8, 8), "own": Doubling(8, 8)}
    with pytest.warns(UserWarning, match=r"float32 weights: wide\n.*Doubling: own$"):
        model = tw.nn.convert(torch.nn.ModuleDict(layers))
    assert [type(layer) for layer in model.values()] == [tw.nn.Linear, torch.nn.Linear, Doubling]
    with torch.autocast("cpu"):
        assert wholly_converted(model.wide)(torch.ones(8)).dtype == BF16


def test_parts_of_a_transformers_model_are_left_and_named():
    with pytest.warns(UserWarning, match=r"interface for it: transformer\.h\.0\.self_attention$"):
        assert tw.nn.convert(tiny("bloom")).config._attn_implementation != "tilewright"
    with pytest.warns(UserWarning, match=r"activation of Qwen3MoeExperts: model\.layers\.0\.mlp\.experts$"):
        model = tw.nn.convert(tiny("qwen3_moe", hidden_act="relu"))
    assert model(torch.ones(1, 3, dtype=torch.long)).logits.isfinite().all()


@either_place
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_training_step(place, kind):
    def gradients(model):
        model.train()(tokens, labels=tokens).loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    model, tokens = tiny(kind, place, tie_word_embeddings=True), torch.randint(1, 96, (2, 40), device=place)
    exact, before = gradients(in_float32(model)), dict(model.state_dict(keep_vars=True))
    stock = gradients(in_float32(model).bfloat16())
    counted, ours = served.copy(), gradients(wholly_converted(model))
    assert (served - counted).keys() == {"kernel" if place == "cuda" else "pytorch"}
    assert (model.config._attn_implementation, model.config._experts_implementation) == ("tilewright",) * 2
    assert all(x is before.pop(name) for name, x in model.state_dict(keep_vars=True).items()) and not before
    assert model.lm_head.weight is model.model.embed_tokens.weight and type(model.lm_head) is tw.nn.Linear
    for name, gradient in ours.items():
        assert distance(gradient, exact[name]) < 2 * distance(stock[name], exact[name]) + 2**-7, name


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["gpt2", "deepseek_v32"])
@pytest.mark.parametrize("form", ["padded", "packed"])
def test_a_reentrant_checkpoint_repeats_its_first_pass(kind, form):
    """GPT-2 has dropout, and gives its layers their mask by position. DeepSeek has another way for inference."""

    def gradient():
        torch.manual_seed(1)
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False, **options).loss.backward()
        return model.get_input_embeddings().weight.grad

    model, tokens = tiny(kind).train(), torch.randint(1, 96, (2, 12))
    counts = torch.arange(12).expand(2, -1)
    options = {"attention_mask": counts > 3} if form == "padded" else {"position_ids": counts % 7}
    with warnings.catch_warnings(action="ignore"):  # an older Transformers has another form of DeepSeek's attention
        tw.nn.convert(model)
    expected = gradient()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert torch.equal(gradient(), expected)


@torch.no_grad()
def test_a_converted_model_compiles_whole():
    torch.compiler.reset()
    model, tokens = tiny("qwen3_moe"), torch.randint(1, 96, (2, 9))
    exact = in_float32(model)(tokens).logits
    compiled = torch.compile(wholly_converted(model), fullgraph=True, backend="eager")
    assert distance(compiled(tokens).logits, exact) < 0.02


@either_place
@torch.no_grad()
def test_fp8_models(place):
    """Ours is saved, and loaded both into a converted 16-bit model and into Transformers' own FP8 layers."""
    model, tokens = tiny("qwen3_moe", place), torch.randint(1, 96, (2, 9), device=place)
    exact = in_float32(model)(tokens).logits
    found, state = wholly_converted(model, fp8=True)(tokens).logits, model.state_dict()
    assert 0.02 < distance(found, exact) < 0.15
    narrow = {name.rsplit(".", 2)[-2 if name.endswith("weight") else -1] for name, x in state.items() if x.dtype == FP8}
    assert narrow == {"q_proj", "k_proj", "v_proj", "o_proj", "gate_up_proj", "down_proj"}
    theirs = tiny("qwen3_moe", place)
    finegrained_fp8.replace_with_fp8_linear(theirs, ["lm_head"], transformers.FineGrainedFP8Config())
    theirs.load_state_dict(state, assign=True)
    fresh = wholly_converted(tiny("qwen3_moe", place))
    fresh.load_state_dict(state)
    assert torch.equal(fresh(tokens).logits, found) and torch.equal(wholly_converted(theirs)(tokens).logits, found)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_a_saved_fp8_model_is_loaded_with_its_scales(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    model, tokens = wholly_converted(tiny(kind), fp8=True), torch.randint(1, 96, (2, 9))
    model.save_pretrained(tmp_path)
    loaded = wholly_converted(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@either_place
@pytest.mark.parametrize("kind", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("form", ["dynamic", "static", "packed"])
@torch.no_grad()
def test_sparse_attention(place, kind, form, monkeypatch):
    """FP8 scores may swap keys that nearly tie. So our choice is held to eager's, and eager then attends to ours."""

    def run(model):
        if form == "packed":
            starts, positions = torch.tensor([0, 9, 48], device=place), torch.cat([torch.arange(9), torch.arange(39)])
            packing = {"cu_seq_lens_q": starts.int(), "cu_seq_lens_k": starts.int(), "use_cache": False}
            return model(tokens.view(1, -1), position_ids=positions[None].to(place), **packing).logits
        config, ends = model.config, [0, 17, 23, 24]
        cache = transformers.StaticCache(config, 30) if form == "static" else transformers.DynamicCache(config=config)
        steps = [model(tokens[:, a:b], attention_mask=real[:, :b], cache=cache).logits for a, b in pairwise(ends)]
        return torch.cat(steps, 1)[real.bool()]

    def with_our_choice(indexer, inputs, theirs):
        ours = chosen.pop(0)
        assert torch.equal((ours >= 0).sum(2), (theirs >= 0).sum(2))
        assert (ours[..., None] == theirs[..., None, :]).any(3)[ours >= 0].float().mean() > 0.93
        return ours

    model, tokens = tiny(kind, place), torch.randint(1, 96, (2, 24), device=place)
    if not hasattr(sys.modules[type(model).__module__], "prepare_indexer_keys"):
        pytest.skip("this release of Transformers has another form of this attention")
    real, exact, chosen, choose = torch.ones_like(tokens), in_float32(model), [], _sparse._chosen_keys
    real[1, :5] = 0
    masked = copy.deepcopy(model)
    masked.set_attn_implementation("tilewright")
    assert distance(run(masked), run(exact)) < 0.15
    monkeypatch.setattr(_sparse, "_chosen_keys", lambda *arguments: chosen.append(choose(*arguments)) or chosen[-1])
    found = run(wholly_converted(model))
    for layer in exact.model.layers:
        if layer.self_attn.indexer is not None:
            layer.self_attn.indexer.register_forward_hook(with_our_choice)
    assert distance(found, run(exact)) < 0.02


# Each stands for one way in which a model's experts differ from Mixtral's.
SAMPLE = {
    "GptOssModel": model_sweep.AGREES,  # transposed, interleaved and clamped, with biases
    "DeepseekV4Model": model_sweep.AGREES,  # a limit on SiLU
    "NemotronHModel": model_sweep.REFUSED,  # no gate
}


@pytest.mark.parametrize(("name", "verdict"), SAMPLE.items())
def test_a_sample_of_models_with_experts(name, verdict):
    if not hasattr(transformers, name):
        pytest.skip(f"this release of Transformers has no {name}")
    found, details = model_sweep.judge_experts(getattr(transformers, name))
    assert found == verdict, details


@pytest.mark.slow
@pytest.mark.parametrize("family", model_sweep.families_with_experts())
def test_all_experts_agree_with_eager_or_are_refused(family):
    verdicts = model_sweep.judge_family(family, model_sweep.judge_experts)
    assert not [(name, details) for name, verdict, details in verdicts if verdict == model_sweep.WRONG]
    if all(verdict == model_sweep.UNBUILT for _, verdict, _ in verdicts):
        pytest.skip("no small instance was found that runs with eager experts")


@pytest.mark.slow
@pytest.mark.parametrize("family", model_sweep.families_with_experts())
def test_each_class_of_experts_by_itself(family):
    """This also reaches those of which no whole model could be built."""
    layers = list(tiny_models.layers_of_experts(family))
    if not layers:
        pytest.skip("its experts do not use Transformers' interface for them")
    for layer in layers:
        width = layer.down_proj.shape[2 if layer.is_transposed else 1]
        inputs = 3 * torch.randn(9, width).bfloat16(), torch.rand(9, 4).topk(2).indices, torch.rand(9, 2)
        expected = layer.bfloat16().float()(inputs[0].float(), *inputs[1:])
        layer.config._experts_implementation = "tilewright"
        try:
            assert distance(layer.bfloat16()(*inputs), expected) < 5e-3
        except NotImplementedError as refusal:
            assert type(layer).__name__ in str(refusal)
            print("refused", type(layer).__name__)
        else:
            print("agrees", type(layer).__name__)
