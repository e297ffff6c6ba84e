"""The function that Transformers calls for each layer of experts."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tilewright._kernels.common.activation import SHARES, Activation
from tilewright._ops.errors import ArgumentError
from tilewright._ops.moe.api import moe
from tilewright._ops.moe.call import Layer, halves
from tilewright._ops.moe.reference import activated
from tilewright.compat._hooks.drop_in import NotOffered

_INTERFACES = {"moe": "ExpertsInterface", "finegrained_fp8": "FP8ExpertsInterface"}


def register() -> None:
    for module, name in _INTERFACES.items():
        try:
            getattr(import_module(f"transformers.integrations.{module}"), name).register("tilewright", experts)
        except (ImportError, AttributeError):  # an older release
            continue


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    call = translated(module, hidden_states, top_k_index, top_k_weights)
    try:
        return moe(
            call.x, call.gate_up, call.down, call.ids, call.weights,
            activation=call.activation, limit=call.limit, interleaved=call.interleaved,
            gate_up_scale=call.gate_up_scale, down_scale=call.down_scale,
            gate_up_bias=call.gate_up_bias, down_bias=call.down_bias,
        )  # fmt: skip
    except ArgumentError as error:
        raise NotOffered(f"{type(module).__name__}, for which {error},") from error


def translated(module: Any, x: Tensor, ids: Tensor, weights: Tensor) -> Layer:
    if not module.has_gate or getattr(module, "has_post_expert_norm", False):
        feature = "a norm behind each expert" if module.has_gate else "no gate"
        raise NotOffered(f"{type(module).__name__}, with {feature},")
    activation, limit = _activation(module)
    if not activation:
        raise NotOffered(f"the activation of {type(module).__name__}")
    if (blocks := getattr(module, "block_size", None)) is not None and tuple(blocks) != (128, 128):
        raise NotOffered(f"{type(module).__name__}, with blocks of {tuple(blocks)},")

    def matrices(name: str) -> Any:
        tensor = getattr(module, name, None)
        if tensor is not None and name.endswith("_scale_inv"):
            tensor = tensor.float()
        return tensor.mT if tensor is not None and module.is_transposed else tensor

    biases = (module.gate_up_proj_bias, module.down_proj_bias) if module.has_bias else (None, None)
    return Layer(
        x, matrices("gate_up_proj"), matrices("down_proj"), ids, weights, biases[0], biases[1],
        activation, limit, not module.is_concatenated, False,
        matrices("gate_up_proj_scale_inv"), matrices("down_proj_scale_inv"),
    )  # fmt: skip


def _activation(module: Any) -> tuple[str, float | None]:
    """Ours that equals the module's own, or no name. Kept in the module, where any Dynamo can read and guard it."""
    if (known := getattr(module, "_tilewright_activation", None)) is None:
        known = _recognised(module)
        if not torch.compiler.is_compiling():
            module._tilewright_activation = known
    return known


@torch.compiler.assume_constant_result
def _recognised(module: Any) -> tuple[str, float | None]:
    with torch.no_grad(), torch.device("cpu"), torch.utils._python_dispatch._disable_current_modes():
        return _by_values(module)


def _by_values(module: Any) -> tuple[str, float | None]:
    """Models spell their activations in many ways, so it is tried on numbers."""
    steps = torch.cat([torch.linspace(0, 4, 9), torch.logspace(2.1, 20, 30, base=2)])
    values = torch.cat([-steps, steps]).float()
    pairs = torch.cartesian_prod(values, values)
    sums = torch.empty(1, pairs.numel(), dtype=torch.float32)
    halves(sums, 1, not module.is_concatenated).copy_(pairs.T[None])
    try:
        found = module._apply_gate(sums.clone())
    except RuntimeError:  # it has parameters
        return "", None
    known = [x for name, x in vars(module).items() if "limit" in name and isinstance(x, int | float) and x > 0]
    for name in SHARES:
        for limit in *(() if name == "gpt_oss" else (None,)), *map(float, known):
            ours = activated(Activation(name, limit), pairs.T[None])[0]
            if (
                found.shape == ours.shape
                and ((found - ours).abs() <= 1e-5 * (ours.abs() + pairs[:, 1].abs() + 1)).all()
            ):
                return name, limit
    return "", None
