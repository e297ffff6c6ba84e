"""Our part in the start of a model runner, which has its weights and its cache by now, but has not run them."""

import logging
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from tilewright._ops.route import has_kernels
from tilewright.compat._engines.hooks import optional, warn_once
from tilewright.compat._engines.startup import Layer, Startup

logger = logging.getLogger("sglang.tilewright")

# Each module has `attach()`, for before the attention back ends are built, and `adopt(module, runner)`, which gives a
# `Layer` if that module of the model is ours.
_PARTS = {"attention": "attention and MLA", "sparse_mla": "sparse MLA and its indexer"}
_PRODUCTS = {"linear": "linear layers", "gated_linear": "gated activations", "experts": "the experts"}


def take_over(runner: Any, wants_all: bool) -> Callable[[], None] | None:
    """Call it before the back ends are built, and its result after. Without `wants_all`, attention alone is ours."""
    device = torch.device(runner.device, runner.gpu_id)
    if not has_kernels(device):
        warn_once("Tilewright leaves all layers to the engine: its kernels need a Hopper GPU")
        return None
    adopters = {}
    for name, part in (_PARTS | _PRODUCTS if wants_all else _PARTS).items():
        if name != "sparse_mla" or hasattr(runner.model_config.hf_text_config, "index_topk"):  # it is slow to import
            with optional(part):
                module = import_module(f"{__package__}.{name}")
                module.attach()
                adopters[part] = module.adopt

    def finish() -> None:
        layers: list[Layer] = []
        for part, adopt in adopters.items():
            with optional(part):
                layers += filter(None, (adopt(module, runner) for module in runner.model.modules()))
        with optional("the warming up of its kernels"):
            startup = Startup(device)
            startup.prepare(layers)
            logger.info("%s", startup.summary())

    return finish
