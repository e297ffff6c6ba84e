"""Tiny random instances of Transformers' models, and inputs for them, made with little knowledge of any one."""

import copy
import inspect
import re
from itertools import product

import torch
import transformers

BATCH, TOKENS, VOCABULARY = 2, 14, 128
MOST_PARAMETERS = 60_000_000

# What a number in a configuration becomes at most, by its name.
LAYERS = r"(?!num_feat_extract|num_conv)((.*_)?(n|num)_(\w+_)?layers?|(\w+_)?(encoder|decoder)_layers|depth|layers)"
COUNTS = {
    r".*(intermediate_size\w*|ffn_dim|ffn_hidden_size|d_ff|mlp_dim|d_inner|dim_feedforward|feedforward_dim)": 64,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|experts_per_token": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
}
HEADS = {r"(\w+_)?(attention_heads|num_heads|key_value_heads|kv_heads)|n_heads?": 2}
HIDDEN = r"(\w+_)?hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim|emb_dim|d_embed|word_embed_proj_dim"
NARROW = HEADS | {
    HIDDEN: 64,
    r"(global_|attention_|swa_)?head_dim|d_kv|kv_channels|\w+_lora_rank": 32,
    "image_size": 64,
}
WHOLE_HEADS = HEADS | {HIDDEN: 256}  # for positions that are made for heads of 128
DERIVED = {"per_layer_config", "out_features", "out_indices", "_out_features", "_out_indices", "stage_names"}
# What some configurations leave at None by default, though their models need it.
UNSET = {
    "vocab_size": VOCABULARY, "num_experts_per_tok": 2, "top_k_experts": 2, "num_experts": 4, "n_routed_experts": 4,
    "n_shared_experts": 1, "moe_intermediate_size": 64, "prediction_length": 4, "mask_token_id": 1,
}  # fmt: skip
MAMBA = {"mamba_n_heads|mamba_num_heads": 4, "mamba_d_head|mamba_head_dim": 32, "n_groups|mamba_n_groups": 1}
MAMBA |= {"mamba_d_ssm": 128, "mamba_d_state|ssm_state_size|mamba_chunk_size": 8}
# Limits and a number of layers. Later ones change less, for models whose sizes depend on each other.
RECIPES = [
    *((COUNTS | widths, layers) for widths in (NARROW, WHOLE_HEADS, {}) for layers in (2, 6)),
    (COUNTS | NARROW | MAMBA, 6),
    (COUNTS | NARROW, None),
    (NARROW, None),
    ({}, None),
]


_HYBRID = {"num_hidden_layers": 2, "mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 8, "mamba_chunk_size": 8}
_ZAMBA = {"attention_hidden_size": 128, "attention_head_dim": 64, "n_mamba_heads": 2, "use_mamba_kernels": False}
# For language models whose defaults do not run, or have no layer of attention.
SPECIAL = {
    "bamba": _HYBRID | {"attn_layer_indices": [1]},
    "granitemoehybrid": _HYBRID | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8}, "ffn_config": {"ffn_hidden_size": 64}},
    "xmod": {"default_language": "en_XX"},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "zamba": _ZAMBA | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "mamba_dt_rank": 4},
    "zamba2": _ZAMBA
    | {"num_hidden_layers": 2, "layers_block_type": ["mamba", "hybrid"], "mamba_headdim": 64, "hybrid_layer_ids": [1]},
}


def _shrunk(values, limits, layers):
    """A configuration's dictionary with smaller numbers, its lists for each layer cut, and its tokens in range."""
    result, depth = {}, values.get("num_hidden_layers", values.get("num_layers"))
    for name, value in values.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, name)), None)
        if layers and name in DERIVED:
            continue
        if value is None and name in UNSET:
            value = UNSET[name]
        if isinstance(value, dict):
            value = _shrunk(value, limits, layers) if all(isinstance(key, str) for key in value) else value
        elif layers and isinstance(value, list) and len(value) == depth and depth > layers:
            value = [*value[: layers - 1], value[-1]]
        elif layers and type(value) is int and re.fullmatch(LAYERS, name):
            value = min(value, layers)
        elif limit and type(value) is int:
            value = min(value, limit)
        elif layers and type(value) is int and re.search(r"token_(id|index)$|pad_index", name) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 32
        elif layers and name == "eos_token_id" and isinstance(value, list):
            value = 2
        result[name] = value
    if values.get("pad_token_id", 0) is None:
        result["pad_token_id"] = 0
    if values.get("num_key_value_heads", 0) is None and "num_attention_heads" in result:
        result["num_key_value_heads"] = result["num_attention_heads"]
    if (
        values.get("head_dim", 0) is None
        and result.get("hidden_size")
        and type(result.get("num_attention_heads")) is int
    ):
        result["head_dim"] = result["hidden_size"] // result["num_attention_heads"]
    if values.get("head_dim") and values.get("qk_rope_head_dim") == values["head_dim"]:
        result["head_dim"] = values["head_dim"]
    return result


def configuration(model_class, recipe):
    values = _shrunk(model_class.config_class().to_dict(), *recipe)
    return model_class.config_class.from_dict(values | SPECIAL.get(values["model_type"], {}))


def build(model_class, config, attention, **options):
    """In float32. The weights are large enough for any change in attention to show, and the same at each call."""
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=attention, **options)
    return _randomised(model.float().eval())


def check_size(model_class, config):
    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config), attn_implementation="eager")
    if model.num_parameters() > MOST_PARAMETERS:
        raise MemoryError(f"{model.num_parameters()} parameters")


@torch.no_grad()
def _randomised(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and weight.is_floating_point():
            weight.normal_(std=max(weight[:1].numel(), 1) ** -0.5 if weight.dim() != 3 else 0.1)
        elif weight.is_floating_point():
            scale = weight.abs().nan_to_num(0).clamp(max=1)  # a model may divide by the small scale that it starts with
            weight.uniform_(-0.2, 0.2) if "bias" in name else weight.uniform_(0.5, 1).mul_(scale.where(scale > 0.01, 1))
    return model


def _setting(config, *names, default=None):
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return next((x for name in names for part in parts if (x := getattr(part, name, None)) is not None), default)


def _pair(size):
    return (size, size) if isinstance(size, int) else tuple(size)[-2:]


def _media(config):
    """For each input that is not text, the forms that it may have."""
    channels = _setting(config, "num_channels", "in_channels", default=3)
    height, width = _pair(_setting(config, "image_size", default=64))
    frames = _setting(config, "num_frames", "frames_per_clip", default=2)
    bins = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    hidden = _setting(config, "hidden_size", default=64)
    steps = 2 * _setting(config, "max_source_positions", default=32)
    images = [(BATCH, channels, height, width), (BATCH, frames, channels, height, width)]
    history = _setting(config, "context_length", default=32)
    return {
        "pixel_values": images,
        "pixel_values_videos": images[1:],
        "input_features": [(BATCH, 64, bins), (BATCH, bins, steps)],
        "input_values": [(BATCH, 4000), (BATCH, 1, 4000), (BATCH, _setting(config, "max_length", default=64), bins)],
        "past_values": [(BATCH, history, _setting(config, "num_input_channels", default=1)), (BATCH, history)],
        "inputs_embeds": [(BATCH, TOKENS, hidden)],
        "hidden_states": [(BATCH, TOKENS, hidden)],
    }


def inputs_for(model):
    """Candidates for a call's arguments: text alone, then text with another input, then that alone."""
    takes = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(_setting(model.config, "vocab_size", default=VOCABULARY), VOCABULARY - 32)
    tokens = torch.randint(min(3, vocabulary - 1), vocabulary, (BATCH, TOKENS), generator=generator)
    decoder = {"decoder_input_ids": tokens.flip(0)} if "decoder_input_ids" in takes else {}
    texts = [decoder]
    if "input_ids" in takes:
        texts.insert(0, decoder | {"input_ids": tokens})
        yield texts[0]
        yield decoder | {"input_ids": tokens[:, None]}  # one choice of many
        if type(end := _setting(model.config, "eos_token_id")) is int:  # some classify at that token
            yield decoder | {
                "input_ids": tokens.masked_fill(tokens == end, end + 1).index_fill(1, torch.tensor(5), end)
            }
    for name, shapes in _media(model.config).items():
        for shape in shapes if name in takes else ():
            tensor = torch.randn(shape, generator=generator)
            yield from (text | {name: tensor} for text in texts)
    if "grid_thw" in takes:  # patches in a row
        patch = _pair(_setting(model.config, "patch_size", default=14))[0]
        size = 3 * _setting(model.config, "temporal_patch_size", default=1) * patch * patch
        patches = torch.randn(32, size, generator=generator)
        for rows in patches, patches.view(32, -1, patch, patch):
            yield {next(iter(takes)): rows, "grid_thw": torch.tensor([[1, 4, 4], [1, 4, 4]])}


def model_classes(family):
    """The public models of one folder of Transformers."""
    package = getattr(transformers.models, family)
    names = [name for name, module in package._class_to_module.items() if module.startswith("modeling_")]
    found = [getattr(package, name) for name in sorted(names) if "pretrained" not in name.lower()]
    return [x for x in found if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)]


def layers_of_experts(family):
    """One of each of its classes that take `experts_implementation`, with the model's own settings but for sizes."""
    package = getattr(transformers.models, family)
    configs = [getattr(package, name) for name, file in package._class_to_module.items() if file.startswith("config")]
    sizes = {r"(?!.*(per_tok|top|shared|group|zero)).*experts": 4, r".*(intermediate|ffn).*(size|dim)|hidden_size": 32}
    for module in {inspect.getmodule(model) for model in model_classes(family)}:
        for layer_class in (x for x in vars(module).values() if isinstance(x, type) and hasattr(x, "_apply_gate")):
            config = max(
                (x() for x in configs), key=lambda x: ("Text" in type(x).__name__, "expert" in str(x.to_dict()))
            )
            for name, (pattern, size) in product(list(vars(config)), sizes.items()):
                if re.fullmatch(pattern, name) and not isinstance(vars(config)[name], bool):
                    vars(config)[name] = size
            config._experts_implementation = "eager"
            takes_index = "layer_idx" in inspect.signature(layer_class.__init__).parameters
            yield _randomised(layer_class(config, **{"layer_idx": 0} if takes_index else {}))
