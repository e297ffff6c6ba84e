"""Switches a model's layers to our kernels, in place."""

import inspect
import re
import sys
import warnings
from collections import Counter, defaultdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from tilewright._ops.gemm.checks import FP8
from tilewright.nn._fp8 import match_checkpoint, to_fp8
from tilewright.nn._linear import Linear

Model = TypeVar("Model", bound=Module)

_EXPERT_WEIGHTS = "gate_up_proj", "down_proj"
_NEEDS_PRECISION = re.compile(r"(^|\.)(lm_head|\w*gate|router(\.\w+)?)$")  # checkpoints keep these in 16 bits too


def convert(model: Model, *, fp8: bool = False) -> Model:
    """Switches the linear layers to `Linear`, and a Transformers model's attention and experts to ours. Returns it.

    The parameters stay the same objects, so the state dict keeps its keys and tied weights stay tied. Layers that
    are in block-scaled FP8 already are served as they are. One warning names the modules that are left as they were.
    Those include float32 layers, unless this is called under autocast, as the model then must be too.

    With `fp8`, weights are quantised in blocks of 128 by 128, for inference, and each gains a `..._scale_inv`.
    Tied weights, routers and the output layer stay in 16 bits.
    """
    if not isinstance(model, Module):
        raise TypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    left, wide = {}, _kept_wide(model) if fp8 else set()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            if obstacle := _obstacle(module):
                left[name] = obstacle
                continue
            module.__class__ = Linear
            if fp8 and module not in wide:
                to_fp8(module, "weight")
    if any(type(config).__module__.startswith("transformers") for config in _configs(model)):
        left |= _convert_transformers(model, fp8)
    if left:
        warnings.warn(_report(left), stacklevel=2)
    return model


def _configs(model: Module) -> list[Any]:
    return [vars(module).get("config") for module in model.modules()] if "transformers" in sys.modules else []


def _convert_transformers(model: Module, fp8: bool) -> dict[str, str]:
    from tilewright.compat.transformers import _switch  # only such a model may need Transformers

    experts, left = _switch.switch_experts(model, _type_obstacle)
    for name, module in experts.items():
        module._register_load_state_dict_pre_hook(partial(match_checkpoint, _EXPERT_WEIGHTS), with_module=True)
        if fp8 and (obstacle := _switch.fp8_obstacle(module)):
            left[name] = f"{obstacle}, so they run on our kernels in 16 bits"
        elif fp8:
            for weight in _EXPERT_WEIGHTS:
                to_fp8(module, weight)
    if fp8:
        _switch.declare_fp8(model)
    return left | _switch.switch_attention(model, _type_obstacle)


def _type_obstacle(weight: Tensor) -> str | None:
    if type(weight) not in (Tensor, Parameter) and type(weight).__name__ != "DTensor":
        return f"a weight of class {type(weight).__name__}"
    is_narrowed = weight.dtype == torch.float32 and any(map(torch.is_autocast_enabled, ("cuda", "cpu")))
    return None if is_narrowed or weight.dtype in (torch.bfloat16, torch.float16, FP8) else f"{weight.dtype} weights"


def _obstacle(layer: torch.nn.Linear) -> str | None:
    kind = type(layer)
    if "forward" in vars(layer):
        return "a forward method of its own"
    if (kind.__module__, kind.__name__) == ("transformers.integrations.finegrained_fp8", "FP8Linear"):
        if layer.weight.dtype != FP8:
            return "an FP8 layer whose weight is not FP8"
        blocks: Any = layer.block_size
        return None if blocks is None or tuple(blocks) == (128, 128) else f"FP8 blocks of {tuple(blocks)}"
    if kind not in (torch.nn.Linear, Linear):
        return f"a subclass of Linear, {kind.__name__}"
    if kind is not Linear and layer.weight.dtype == FP8:
        return "an FP8 weight without scales"
    return _type_obstacle(layer.weight)


def _kept_wide(model: Module) -> set[Module]:
    """The layers whose weights something else reads, which would miss the scales, and those that need precision."""
    holders = Counter(id(x) for module in model.modules() for x in module.parameters(recurse=False))
    sources = "".join(map(_source, {base for module in model.modules() for base in type(module).__mro__}))
    return {
        module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear)
        and (
            holders[id(module.weight)] > 1
            or type(module.weight) is not Parameter
            or _NEEDS_PRECISION.search(name)
            or (name and f".{name.rpartition('.')[2]}.weight" in sources)
        )
    }


def _source(kind: type) -> str:
    """Of the methods that a forward pass may run."""
    methods = [x for name, x in vars(kind).items() if inspect.isfunction(x) and not re.search("init|reset|tie", name)]
    try:
        return "".join(map(inspect.getsource, methods))
    except OSError:  # defined at a prompt
        return ""


def _report(left: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in left.items():
        by_reason[reason].append(name or "the model itself")
    lines = "".join(f"\n  {reason}: {', '.join(names)}" for reason, names in by_reason.items())
    return f"Tilewright left these modules as they were, because of{lines}"
