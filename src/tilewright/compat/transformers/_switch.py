"""For `tw.nn.convert`: switches what we can serve of a Transformers model, and says why the rest is left."""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import FineGrainedFP8Config, PreTrainedModel

from tilewright._ops.errors import ArgumentError
from tilewright._ops.gemm.checks import FP8
from tilewright._ops.moe.checks import check_layer
from tilewright.compat._hooks.drop_in import NotOffered
from tilewright.compat.transformers import _experts, _sparse
from tilewright.compat.transformers._models import computes_attention_itself, refused_options

TypeObstacle = Callable[[Tensor], str | None]


def switch_experts(model: Module, type_obstacle: TypeObstacle) -> tuple[dict[str, Module], dict[str, str]]:
    """The layers that now are ours, and the others' reasons. Layers that share a configuration go together."""
    by_config: dict[int, dict[str, Any]] = defaultdict(dict)
    switched: dict[str, Module] = {}
    left = {}
    for name, module in model.named_modules():
        if hasattr(module, "is_transposed") and hasattr(module, "_apply_gate"):
            by_config[id(module.config)][name] = module
        elif "Experts" in type(module).__name__ and any(True for _ in module.parameters(recurse=False)):
            left[name] = "experts that do not use Transformers' interface for them"
    for layers in by_config.values():
        if obstacle := next(filter(None, (_experts_obstacle(x, type_obstacle) for x in layers.values())), None):
            left |= dict.fromkeys(layers, obstacle)
            continue
        switched |= layers
        for layer in layers.values():
            layer.config._experts_implementation_internal = "tilewright"
            if layer.is_transposed and not layer.is_concatenated:  # TMA cannot take every second element
                layer.gate_up_proj.data = layer.gate_up_proj.data.mT.contiguous().mT
    return switched, left


def _experts_obstacle(layer: Any, type_obstacle: TypeObstacle) -> str | None:
    if obstacle := type_obstacle(layer.down_proj):
        return obstacle
    down = layer.down_proj.mT if layer.is_transposed else layer.down_proj
    dtype = torch.float16 if down.dtype == torch.float16 else torch.bfloat16
    x, ids = down.new_empty(0, down.shape[1], dtype=dtype), down.new_empty(0, 1, dtype=torch.int32)
    try:
        call = _experts.translated(layer, x, ids, ids.float())
        if down.dtype == torch.float32:  # as autocast will pass them
            narrow = x.new_empty(())
            call = call._replace(gate_up=narrow.expand(call.gate_up.shape), down=narrow.expand(down.shape))
        check_layer(call)
    except NotOffered as error:
        return str(error.args[0]).rstrip(",")
    except ArgumentError as error:
        return f"experts for which {error}"
    return None


def fp8_obstacle(layer: Any) -> str | None:
    if layer.down_proj.dtype == FP8:
        return None
    if layer.is_transposed or not layer.is_concatenated:
        return "transposed or interleaved experts"
    _, d, f = layer.down_proj.shape
    return "experts whose sizes do not fill FP8's blocks" if f % 128 or d % 16 else None


def declare_fp8(model: Module) -> None:
    """Without this in its configuration, a saved model would be loaded with its FP8 values and none of their scales."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            declare_fp8(child)
        return
    layers = {
        name: any(x.dtype == FP8 for x in module.parameters(recurse=False))
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts")
    }
    if any(layers.values()):
        wide = [name for name, is_fp8 in layers.items() if not is_fp8]
        if (known := getattr(model.config, "quantization_config", None)) is None:
            model.config.quantization_config = FineGrainedFP8Config(modules_to_not_convert=wide)
        elif isinstance(known, FineGrainedFP8Config):
            known.modules_to_not_convert = wide


def switch_attention(model: Module, type_obstacle: TypeObstacle, prefix: str = "") -> dict[str, str]:
    """The reasons of the layers that are left. The outermost Transformers models go whole or not at all."""
    if not isinstance(model, PreTrainedModel):
        parts = (switch_attention(child, type_obstacle, f"{prefix}{name}.") for name, child in model.named_children())
        return {name: reason for part in parts for name, reason in part.items()}
    modules = dict(model.named_modules(prefix=prefix.rstrip(".")))
    layers = {name: x for name, x in modules.items() if type(x).__name__.endswith("Attention") or _attention_call(x)}
    obstacles = (_attention_obstacle(module) for module in modules.values())
    if obstacle := type_obstacle(torch.empty(0, dtype=model.dtype)) or next(filter(None, obstacles), None):
        return dict.fromkeys(layers, obstacle)
    model.set_attn_implementation("tilewright")
    left = {}
    for name, layer in layers.items():
        if not any(map(_attention_call, layer.modules())):
            left[name] = "attention that does not use Transformers' interface for it"
        elif hasattr(layer, "indexer") and getattr(vars(layer).get("forward"), "func", None) is not _sparse.forward:
            if obstacle := _sparse.obstacle(layer):
                left[name] = f"{obstacle}, so they run on our dense attention under a mask"
            else:
                layer.forward = partial(_sparse.forward, layer)
    return left


@cache
def _forward_source(kind: Any) -> str:
    try:
        return inspect.getsource(kind.forward)
    except (OSError, TypeError):
        return ""


def _attention_call(module: Any) -> str:
    """The source of its forward method, from its call of the chosen attention on."""
    kind: Any = type(module)
    return _forward_source(kind).partition("attention_interface(")[2]


def _attention_obstacle(module: Any) -> str | None:
    if isinstance(module, PreTrainedModel):
        is_fixed = computes_attention_itself(type(module.config)) or not module._can_set_attn_implementation()
        return "attention that does not use Transformers' interface for it" if is_fixed else None
    call = _attention_call(module)
    passed = [name for name in refused_options(type(module)) if re.search(rf"\b{name}=", call)] if call else []
    return f"attention with {passed[0]}" if passed else None
