"""The attention layers of a model, from its Hugging Face `config.json`."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright._ops import warmup
from tilewright._tools.refusal import Refusal, quoted
from tilewright._tools.text import parse_file

Settings = dict[str, Any]

_NESTED = "text_config", "llm_config", "language_config", "thinker_config"  # where a multimodal model keeps its text
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.bfloat16}  # as engines serve them
_MASKS = {  # by a layer's type, the setting that bounds what its queries see
    **dict.fromkeys(["full_attention", "attention", "hybrid"]),
    **dict.fromkeys(["sliding_attention", "hybrid_sliding"], "sliding_window"),
    "chunked_attention": "attention_chunk_size",
}
_WITHOUT_ATTENTION = "linear_attention", "mamba", "conv", "moe", "mlp"

# A file may leave out what its `model_type` implies, and nested ones often do.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_IMPLIED: dict[str, Settings] = {
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 50.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": {"head_dim": 64, "sliding_window": 128, "has_sinks": True},
    "llama": {"num_attention_heads": 32, "hidden_size": 4096},
    "mistral": {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096},
    "qwen3": {"head_dim": 128},
}


class Layer(NamedTuple):
    """One GPU's share of an attention layer. The fields are parameters of `warmup.serving`."""

    h: int
    h_kv: int
    d: int
    d_v: int
    window: int
    chunk: int
    sink: bool
    softcap: bool
    alibi: bool
    dtype: torch.dtype


def serve(
    path: Path,
    tp: int = 1,
    page: int = 16,
    dtype: torch.dtype | None = None,
    kv_dtype: torch.dtype | None = None,
    scales: bool = True,
    batch_invariant: bool = False,
) -> None:
    """`warmup.serving`, for each kind of layer that the model has."""
    for layer in read_layers(path, tp):
        sizes = layer._replace(dtype=dtype or layer.dtype)._asdict()
        warmup.serving(**sizes, page=page, kv_dtype=kv_dtype, scales=scales, batch_invariant=batch_invariant)


def read_layers(path: Path, tensor_parallel: int = 1) -> list[Layer]:
    """The distinct layers of the model in this folder or file, with their heads dealt to `tensor_parallel` GPUs."""

    def layers(text: str) -> list[Layer]:
        settings = _text_settings(_parse(text))
        return list(dict.fromkeys(_layer(each, mask, tensor_parallel) for each, mask in _attention_layers(settings)))

    return parse_file(path / "config.json" if path.is_dir() else path, layers)


def _parse(text: str) -> Any:
    if text.startswith("version https://git-lfs"):
        raise Refusal("this is a pointer of Git LFS; `git lfs pull` fetches the file")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Refusal(f"this is not JSON ({error})") from None


def _wrong(name: str, wanted: str, value: Any) -> Refusal:
    return Refusal(f"{name} must be {wanted}, not {quoted(json.dumps(value))}")


def _object(name: str, value: Any) -> Settings:
    if not isinstance(value, dict):
        raise _wrong(name, "a JSON object", value)
    return value


def _text_settings(config: Any) -> Settings:
    settings, dtype = _object("the whole", config), None
    while True:
        dtype = settings.get("dtype") or settings.get("torch_dtype") or dtype
        nested = next((name for name in _NESTED if settings.get(name) is not None), None)
        if nested is None:
            break
        settings = _object(nested, settings[nested])
    if settings.get("kv_lora_rank") is not None:
        raise Refusal("kv_lora_rank marks latent attention, which has no cache of keys and values for each head")
    return _IMPLIED.get(str(settings.get("model_type")), {}) | settings | {"dtype": dtype or "bfloat16"}


def _attention_layers(settings: Settings) -> list[tuple[Settings, str | None]]:
    """Each one's settings, and the name of that which bounds its mask."""
    changes = _object("per_layer_config", settings.get("per_layer_config") or {})
    changes = {index.lstrip("0") or "0": _object("per_layer_config", each) for index, each in changes.items()}
    kinds = settings.get("layer_types")
    if kinds is None:  # any layer may then have any of the masks that the file mentions
        masks = [name for name in ("sliding_window", "attention_chunk_size") if settings.get(name)]
        if settings.get("use_sliding_window") is False and "sliding_window" in masks:
            masks.remove("sliding_window")
        variants = [settings, *(settings | change for change in changes.values())]
        return [(each, mask) for each in variants for mask in [None, *masks]]
    if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
        raise _wrong("layer_types", "a list of names", kinds)
    if unknown := set(kinds) - {*_MASKS, *_WITHOUT_ATTENTION}:
        raise Refusal(f"layer_types has {quoted(min(unknown))}; the known kinds of attention are {', '.join(_MASKS)}")
    layers = [(settings | changes.get(str(at), {}), _MASKS[kind]) for at, kind in enumerate(kinds) if kind in _MASKS]
    if not layers:
        raise Refusal("layer_types has no layer of attention")
    return layers


def _size(settings: Settings, *names: str, default: int | None = None) -> int:
    """The first of these settings that is given."""
    name = next((name for name in names if settings.get(name) is not None), None)
    if name is None:
        if default is None:
            raise Refusal(f"{names[0]} is missing; add it, or give the sizes to `tilewright warm serving`")
        return default
    value = settings[name]
    if type(value) not in (int, float) or not 0 < value < 2**31 or value % 1:
        raise _wrong(name, "a positive whole number", value)
    return int(value)


def _switch(settings: Settings, name: str) -> bool:
    if not isinstance(value := settings.get(name), bool | None):
        raise _wrong(name, "true or false", value)
    return bool(value)


def _has_softcap(settings: Settings) -> bool:
    cap = settings.get("attn_logit_softcapping")
    if cap is not None and (type(cap) not in (int, float) or not 0 <= cap < math.inf):
        raise _wrong("attn_logit_softcapping", "a positive number", cap)
    return bool(cap)


def _shares(heads: int, kv_heads: int, gpus: int) -> tuple[int, int]:
    """With more GPUs than key heads, each key head stands on several."""
    if heads % kv_heads:
        raise Refusal(f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads})")
    if heads % gpus or (kv_heads % gpus and gpus % kv_heads):
        raise Refusal(f"{heads} heads and {kv_heads} key heads cannot be dealt evenly to tp={gpus} GPUs")
    return heads // gpus, max(kv_heads // gpus, 1)


def _layer(settings: Settings, mask: str | None, gpus: int) -> Layer:
    heads = _size(settings, "num_attention_heads")
    kv_heads = _size(settings, "num_key_value_heads", default=1 if _switch(settings, "multi_query") else heads)
    head_dim = _size(settings, "head_dim", "kv_channels", default=0) or _size(settings, "hidden_size") // heads
    if mask is None:
        kv_heads = _size(settings, "num_global_key_value_heads", default=kv_heads)
        head_dim = _size(settings, "global_head_dim", default=head_dim)
    if not head_dim:
        raise Refusal(f"hidden_size is less than num_attention_heads ({heads})")
    if (dtype := _DTYPES.get(str(settings["dtype"]).removeprefix("torch."))) is None:
        raise _wrong("dtype", " or ".join(_DTYPES), settings["dtype"])
    return Layer(
        *_shares(heads, kv_heads, gpus),
        d=head_dim,
        d_v=_size(settings, "v_head_dim", default=head_dim),
        window=_size(settings, mask) if mask == "sliding_window" else 0,
        chunk=_size(settings, mask) if mask == "attention_chunk_size" else 0,
        sink=_switch(settings, "has_sinks"),
        softcap=_has_softcap(settings),
        alibi=_switch(settings, "alibi"),
        dtype=dtype,
    )
