"""A dense gated layer, whose activation long steps take from the epilogue of its first product."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import tilewright as tw
from tilewright.compat._engines import workloads
from tilewright.compat._engines.startup import Layer, workload

FUSED_ROWS = 1024  # on an H200, two kernels take up to a fifth less time below 512 rows, and 5% more from 2,048

# Their `forward` hands the result of `gate_up_proj` to `act_fn`, and to nothing else.
_KNOWN_LAYERS = {"LlamaMLP", "Qwen2MLP", "Qwen3MLP", "Qwen2MoeMLP", "Qwen3MoeMLP"}


def gated_product(engine: str, activate: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """`silu(x @ gate.T) * (x @ up.T)`, where short steps use the engine's kernel `activate`."""

    def run(x: Tensor, gate_up: Tensor) -> Tensor:
        return tw.gated_linear(x, gate_up) if len(x) >= FUSED_ROWS else activate(tw.matmul(x, gate_up.t()))

    # The engines trace a model once for all row counts, so the choice must be hidden from them.
    operator = torch.library.custom_op(f"tilewright_{engine}::gated_product", run, mutates_args=())
    operator.register_fake(lambda x, gate_up: x.new_empty(x.shape[0], gate_up.shape[0] // 2))

    def product(x: Tensor, gate_up: Tensor) -> Tensor:
        function = operator if torch.compiler.is_compiling() else run
        if x.dim() == 2:
            return function(x, gate_up)
        return function(x.flatten(0, -2), gate_up).unflatten(0, x.shape[:-1])

    return product


def fuse(module: Any, activation: type, plain: type, fused: type) -> Layer | None:
    """Moves a layer's `activation` into its first product, whose method's class changes from `plain` to `fused`."""
    if type(module).__name__ not in _KNOWN_LAYERS:
        return None
    product = getattr(module, "gate_up_proj", None)
    method = getattr(product, "quant_method", None)
    if product is None or method is None or product.bias is not None or product.gather_output:
        return None
    if type(method) is plain and type(module.act_fn) is activation and len(product.weight) % 16 == 0:
        method.__class__, module.act_fn = fused, nn.Identity()
    if type(method) is not fused:
        return None
    (n, k), dtype = product.weight.shape, product.weight.dtype
    needs = workload(workloads.gated_linear, tokens=FUSED_ROWS, d=k, f=n // 2, dtype=dtype)
    return Layer("gated activation", [needs, workload(workloads.linear, n=n, k=k, dtype=dtype, bias=False)])
