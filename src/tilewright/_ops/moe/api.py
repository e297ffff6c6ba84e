"""The public gated layers."""

from torch import Tensor, is_grad_enabled

from tilewright._ops.moe.call import Gated, Layer
from tilewright._ops.moe.torch_ops import gated_op, layer_op


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A layer of experts, from the router's choices to the summed `[tokens, d]`.

    Token t gets the sum over j of `weights[t, j] * down[e] @ (f(gate[e] @ x[t]) * (up[e] @ x[t]))`, where e is
    `ids[t, j]`. Its bits do not depend on the other tokens. The host never reads `ids`.

    Args:
        x: bfloat16 or float16 `[tokens, d]`.
        gate_up: `[experts, 2f, d]`, with the gate's rows first. It has the type of `x`, or float8_e4m3fn.
        down: `[experts, d, f]`, of the same type.
        ids: int32 or int64 `[tokens, topk]`. An id outside `[0, experts)` adds nothing, whatever its weight.
        weights: float32, bfloat16 or float16 `[tokens, topk]`.
        activation: "silu", "gelu", "gelu_tanh", or "gpt_oss" for `gate * sigmoid(1.702 * gate) * (up + 1)`.
        limit: The gate is first cut to at most this, and `up` to this magnitude. For "gpt_oss" the default is 7.
        interleaved: The rows of the gate and of `up` alternate, in `gate_up` and in its bias.
        gate_up_scale, down_scale: For FP8 weights, a float32 scale for each block of 128 by 128. An axis of 1
            broadcasts. Both products' inputs are then quantised as by `quantize`, and there are no gradients.
        gate_up_bias, down_bias: `[experts, 2f]` and `[experts, d]`, of the type of `x` or float32.
        out: To be filled and returned. It may be `x`.
    """
    keeps = gate_up_scale is None and out is None and _trains(x, gate_up, down, weights, gate_up_bias, down_bias)
    options = activation, limit, interleaved, keeps
    call = Layer(x, gate_up, down, ids, weights, gate_up_bias, down_bias, *options, gate_up_scale, down_scale, out)
    return layer_op.call(call)[0]


def gated_linear(
    x: Tensor,
    gate_up: Tensor,
    *,
    activation: str = "silu",
    limit: float | None = None,
    interleaved: bool = False,
    gate_up_scale: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`f(x @ gate.T) * (x @ up.T)`, as `[tokens, f]`, from one kernel on `x[tokens, d]` and `gate_up[2f, d]`.

    The arguments are those of `moe`'s first product, without the axis of experts.
    """
    keeps = gate_up_scale is None and out is None and _trains(x, gate_up, bias)
    return gated_op.call(Gated(x, gate_up, bias, activation, limit, interleaved, keeps, gate_up_scale, out))[0]


def _trains(*tensors: Tensor | None) -> bool:
    return is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)
