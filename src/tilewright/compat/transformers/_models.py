"""What a model's own code says about the masks and the options that it needs.

Every model is written for `eager`, so that is how an unknown one is treated. An answer that follows from classes
alone is a constant of a compiled graph.
"""

import inspect
import re
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

# With these, a model acts on the name of its attention, and takes ours for `eager`.
_COMPARED_WITH = r"""(?:[=!]=|\bin)\s*[(\[{]?\s*(?:["']\w+["'],\s*)*["']"""
_ASKS_FOR_SDPA = re.compile(rf"{_COMPARED_WITH}sdpa|build_attention_mask_from_topk")
_ASKS_FOR_FLASH = re.compile(rf"{_COMPARED_WITH}flash_attention|is_flash_attention_requested")

# These have layers that call themselves causal under a mask that is not, which `eager` never notices.
_MISLABELLED = "bridgetower_text_model", "phi4_multimodal_vision"

# The mask holds the window too.
_KNOWN_OPTIONS = frozenset({"dropout", "scaling", "is_causal", "softcap", "s_aux", "sliding_window", "position_bias"})
_REFUSED_OPTIONS = frozenset({"head_mask", "indices", "block_indices", "sinks"})


def labels_causal_layers(config: Any) -> bool:
    """Whether a layer's `is_causal` can stand for a causal mask that was left out."""
    is_bidirectional = getattr(config, "use_bidirectional_attention", False) is True
    return not is_bidirectional and getattr(config, "model_type", None) not in _MISLABELLED


@torch.compiler.assume_constant_result
def takes_sdpa_masks(config_class: type) -> bool:
    """Whether the models of a configuration are known to be right with a mask of booleans, and with none if causal."""
    models = [model for model in _subclasses(PreTrainedModel) if model.config_class is config_class]
    return bool(models) and all(_takes_sdpa_masks(model) for model in models)


def _subclasses(base: Any) -> Iterator[Any]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@cache
def _takes_sdpa_masks(model: Any) -> bool:
    own_classes = [base for base in model.__mro__ if issubclass(base, PreTrainedModel) and base is not PreTrainedModel]
    try:
        source = "".join(inspect.getsource(sys.modules[name]) for name in {base.__module__ for base in own_classes})
    except (KeyError, OSError, TypeError):  # defined at a prompt
        return False
    if _ASKS_FOR_SDPA.search(source):
        return False
    # Models with soft caps or sinks lack `sdpa`. Those that any back end can serve pass their masks on unread.
    passes_masks_on = model._supports_flash_attn and model._supports_attention_backend
    return model._supports_sdpa or (passes_masks_on and not _ASKS_FOR_FLASH.search(source))


@torch.compiler.assume_constant_result
def computes_attention_itself(config_class: type) -> bool:
    """An older model asks for a mask, and never calls the attention that was chosen."""
    model = sys.modules.get(config_class.__module__.replace(".configuration_", ".modeling_"))
    if model is None or getattr(config_class, "sub_configs", None):
        return False
    asks_for_masks = hasattr(model, "create_causal_mask") or hasattr(model, "create_bidirectional_mask")
    return asks_for_masks and not hasattr(model, "ALL_ATTENTION_FUNCTIONS")


@torch.compiler.assume_constant_result
def refused_options(layer_class: type) -> tuple[str, ...]:
    """The options that change the result of a layer's own attention, and that ours lacks."""
    return _refused_options(layer_class)


@cache
def _refused_options(layer_class: type) -> tuple[str, ...]:
    names = set(_REFUSED_OPTIONS)
    for base in layer_class.__mro__:
        if eager := getattr(sys.modules.get(base.__module__), "eager_attention_forward", None):
            names.update(list(inspect.signature(eager).parameters)[5:])  # after the layer, q, k, v and the mask
    if hasattr(sys.modules.get(layer_class.__module__), "build_attention_mask_from_topk"):
        names.remove("indices")  # the mask holds them too
    return tuple(sorted(names - _KNOWN_OPTIONS))
