"""Chooses a back end for each attention layer: ours where that can serve it, and else whatever vLLM would choose.

Our back ends are subclasses of vLLM's own. They keep those names, by which vLLM and its models know a cache's layout.
"""

from importlib import import_module
from typing import Any

from torch import nn
from vllm.logger import init_logger
from vllm.platforms import current_platform

from tilewright.compat._engines.hooks import optional, wrap
from tilewright.compat._engines.startup import Layer
from tilewright.compat._engines.vllm import BACKEND

logger = init_logger("vllm.tilewright")

_BACKENDS = {  # by `use_mla` and `use_sparse`
    (False, False): ("attention", "attention"),
    (True, False): ("MLA", "mla"),
    (True, True): ("sparse MLA", "sparse_mla"),
}
_by_default = _is_hopper = False


def attach(by_default: bool, is_hopper: bool) -> None:
    """With `by_default`, layers for which the user has named no back end are ours too."""
    global _by_default, _is_hopper
    _by_default, _is_hopper = by_default, is_hopper
    wrap(current_platform, "get_attn_backend_cls", _choose)
    if is_hopper:
        with optional("MLA's prefill"):
            wrap(current_platform, "get_mla_prefill_backend_cls", _choose_prefill)


def _choose(choose: Any, selected: Any, attn_selector_config: Any, *args: Any, **kwargs: Any) -> str:
    if selected.name != BACKEND if selected else not _by_default:
        return choose(selected, attn_selector_config, *args, **kwargs)
    ours = _ours(attn_selector_config) if _is_hopper else None
    return ours or choose(None, attn_selector_config, *args, **kwargs)


def _ours(layer: Any) -> str | None:
    with optional("attention"):
        part, name = _BACKENDS.get((layer.use_mla, layer.use_sparse), _BACKENDS[False, False])
        with optional(part):
            backend = import_module(f"{__package__}.{name}").backend_for(layer)
            capability = current_platform.get_device_capability()
            if reasons := backend.validate_configuration(device_capability=capability, **layer._asdict()):
                logger.info_once("Tilewright leaves some %s to vLLM: %s", part, ", ".join(reasons))
                return None
            return f"{backend.__module__}.{backend.__qualname__}"
    return None


def _choose_prefill(choose: Any, layer: Any) -> Any:
    with optional("MLA's prefill"):
        from tilewright.compat._engines.vllm.mla_prefill import TilewrightPrefill

        if not TilewrightPrefill.validate_configuration(current_platform.get_device_capability(), layer):
            return TilewrightPrefill
    return choose(layer)


def adopt(module: nn.Module, config: Any) -> Layer | None:
    parts: list[Any] = [getattr(module, name, None) for name in ("impl", "prefill_backend")]
    layers = [part.tilewright_layer(module, config) for part in parts if hasattr(part, "tilewright_layer")]
    return Layer(layers[0].kind, [each for layer in layers for each in layer.workloads]) if layers else None
