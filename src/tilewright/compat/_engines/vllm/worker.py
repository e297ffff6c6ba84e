"""Our part in the start of a worker: choosing its layers' kernels, and having them ready before it serves."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

from torch import nn
from vllm.logger import init_logger

from tilewright import __version__
from tilewright._ops.route import has_kernels
from tilewright.compat._engines.hooks import optional, warn_once, wrap
from tilewright.compat._engines.startup import Layer, Startup
from tilewright.compat._engines.vllm import selection

logger = init_logger("vllm.tilewright")  # vLLM shows the messages of its own loggers alone

# Each module has `attach(config)`, for before the model is built, and `adopt(module, config)`, which gives a `Layer`
# if that module of the model is ours.
_PARTS = {"indexer": "the indexer"}
_PRODUCTS = {
    "linear": "16-bit linear layers",
    "fp8_linear": "block-FP8 linear layers",
    "gated_linear": "gated activations",
    "experts": "the experts",
}
_WARMING = "the warming up of its kernels"


def take_over(worker: Any, wants_all: bool) -> Callable[[], None] | None:
    """Call it before the model is built, and its result afterwards. Without `wants_all`, attention alone is ours."""
    config, is_hopper = worker.vllm_config, has_kernels(worker.device)
    with optional("attention"):
        selection.attach(by_default=wants_all, is_hopper=is_hopper)
    if not is_hopper:
        warn_once("Tilewright leaves all layers to the engine: its kernels need a Hopper GPU")
        return None

    adopters = {"attention": selection.adopt}
    for name, part in (_PARTS | _PRODUCTS if wants_all else _PARTS).items():
        with optional(part):
            module = import_module(f"{__package__}.{name}")
            if name in _PRODUCTS:
                _keep_graphs_apart(config, name)
            module.attach(config)
            adopters[part] = module.adopt

    startup = Startup(worker.device)

    def layers() -> Iterator[Layer]:
        modules = _modules(worker)
        for part, adopt in adopters.items():
            with optional(part):
                yield from filter(None, (adopt(module, config) for module in modules))

    def prepare(is_last: bool, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with optional(_WARMING):
            startup.prepare(layers())
            if is_last:
                logger.info("%s", startup.summary())
        return step(*args, **kwargs)

    def finish() -> None:
        list(layers())
        # The page size is settled between loading and the first of these, and the cache exists before the second.
        for step, is_last in ("determine_available_memory", False), ("compile_or_warm_up_model", True):
            with optional(_WARMING):
                wrap(worker, step, partial(prepare, is_last))

    return finish


def _keep_graphs_apart(config: Any, part: str) -> None:
    """vLLM keys its compiled graphs by its settings, and would otherwise hand stock's to us, and ours to stock."""
    config.additional_config[f"tilewright_{part}"] = __version__


def _modules(worker: Any) -> list[nn.Module]:
    models = worker.get_model(), getattr(worker, "get_draft_model", lambda: None)()
    return list(dict.fromkeys(module for model in models if model is not None for module in model.modules()))
