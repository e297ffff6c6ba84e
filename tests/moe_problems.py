"""Layers of experts to test with, and what they give in float64, written apart from the library."""

import torch
from torch.nn import functional

FP8 = torch.float8_e4m3fn
# Of a row's norm. bfloat16 rounds the hidden row, each expert's result and the sum, and gradients twice more.
TOLERANCE, GRADIENT_FACTOR = {torch.bfloat16: 8e-3, torch.float16: 1e-3}, 2.5
ACTIVATIONS = {
    "silu": lambda gate, up: functional.silu(gate) * up,
    "gelu": lambda gate, up: functional.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: functional.gelu(gate, approximate="tanh") * up,
    "gpt_oss": lambda gate, up: gate * torch.sigmoid(1.702 * gate) * (up + 1),
}


def layer(device, tokens, experts, topk, d, f, dtype=torch.bfloat16, biased=False):
    """The tensors of a call, by name."""

    def random(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    tensors = {
        "x": random(tokens, d),
        "gate_up": random(experts, 2 * f, d, scale=d**-0.5),
        "down": random(experts, d, f, scale=f**-0.5),
        "ids": torch.randint(experts, (tokens, topk), device=device),
        "weights": torch.rand(tokens, topk, device=device),
    }
    return tensors | ({"gate_up_bias": random(experts, 2 * f), "down_bias": random(experts, d)} if biased else {})


def in_fp8(tensors):
    """Blocks get scales of very different sizes, so that a wrong one shows."""
    result = dict(tensors)
    for name in {"gate_up", "down"} & set(tensors):
        matrices = tensors[name]
        shape = *matrices.shape[:-2], *(-(-size // 128) for size in matrices.shape[-2:])
        scale = 2 ** (-4 - 5 * torch.rand(shape, device=matrices.device))
        result[name], result[f"{name}_scale"] = (matrices / spread(scale, matrices)).clamp(-448, 448).to(FP8), scale
    return result


def spread(scale, matrices):
    rows, columns = matrices.shape[-2:]
    return scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]


def _through_fp8(x):
    blocks = functional.pad(x, (0, -x.shape[1] % 128)).unflatten(1, (-1, 128)).float()
    scales = blocks.abs().amax(2, keepdim=True).clamp_min(1e-30) / blocks.new_full((), 448)  # a true division
    return ((blocks * (1 / scales)).to(FP8).double() * scales).flatten(1)[:, : x.shape[1]]


def _linear(x, weight, scale, bias):
    x, weight = (x, weight.double()) if scale is None else (_through_fp8(x), weight.double() * spread(scale, weight))
    return x.double() @ weight.T + (0 if bias is None else bias.double())


def gated(x, gate_up, activation="silu", limit=None, interleaved=False, gate_up_scale=None, bias=None):
    sums = _linear(x, gate_up, gate_up_scale, bias)
    gate, up = (sums[:, ::2], sums[:, 1::2]) if interleaved else sums.chunk(2, 1)
    if limit := limit or (7 if activation == "gpt_oss" else None):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return ACTIVATIONS[activation](gate, up)


def moe(
    x, gate_up, down, ids, weights, *, gate_up_scale=None, down_scale=None, gate_up_bias=None, down_bias=None, **how
):
    total = x.new_zeros(x.shape, dtype=torch.float64)
    for expert, (first, second) in enumerate(zip(gate_up.unbind(), down.unbind(), strict=True)):
        tokens, choices = (ids == expert).nonzero().unbind(1)
        scales_and_biases = gate_up_scale, gate_up_bias, down_scale, down_bias
        scale, bias, *of_down = (None if x is None else x[expert] for x in scales_and_biases)
        hidden = gated(x[tokens], first, gate_up_scale=scale, bias=bias, **how)
        hidden = hidden if scale is None else hidden.bfloat16()
        total = total.index_add(0, tokens, _linear(hidden, second, *of_down) * weights[tokens, choices, None])
    return total


def with_gradients(function, tensors, upstream, wide=False, **options):
    """The result under the name "out", and the gradient of each float tensor under its own."""
    leaves = {
        name: (x.double() if wide else x).detach().requires_grad_()
        for name, x in tensors.items()
        if x.is_floating_point()
    }
    out = function(**tensors | leaves, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream.to(out.dtype))
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def error(found, expected, quantile=1.0):
    """The worst row's by default, relative to that row or to a typical one, whichever is larger."""
    norms = expected.norm(dim=-1)
    floor = norms.square().mean().sqrt().clamp_min(1e-30)
    return ((found.double() - expected).norm(dim=-1) / norms.maximum(floor)).flatten().quantile(quantile).item()


def _hidden_rows(layer_of, x, gate_up, ids, *, gate_up_scale, **how):
    """Each pair's quantised activation, `[tokens, topk, f]`: the result of a layer whose `down` is an identity."""
    experts, f, spare = len(gate_up), gate_up.shape[1] // 2, max(gate_up.shape[1] // 2 - x.shape[1], 0)
    x, gate_up = functional.pad(x, (0, spare)), functional.pad(gate_up.view(torch.uint8), (0, spare)).view(FP8)
    gate_up_scale = functional.pad(gate_up_scale, (0, -(-x.shape[1] // 128) - gate_up_scale.shape[2]), value=1.0)
    identity, ones = torch.eye(x.shape[1], f, device=x.device).repeat(experts, 1, 1).to(FP8), gate_up_scale.new_ones
    pairs = x.repeat_interleave(ids.shape[1], 0), gate_up, identity, ids.reshape(-1, 1), ones(ids.numel(), 1)
    rows = layer_of(*pairs, gate_up_scale=gate_up_scale, down_scale=ones(experts, 1, 1), **how)
    return rows[:, :f].double().unflatten(0, ids.shape)


def _beyond_rounding(taken, right):
    """How much farther each value is from the right one than half a step. A block's largest is not rounded at all."""
    blocks = right.abs().unflatten(1, (-1, 128))
    largest = blocks.amax(2, keepdim=True).clamp_min(1e-30)
    binades = (
        (blocks / largest * 448 * 1.01).log2().floor().clamp_min(-6)
    )  # the kernel's scale may differ by a rounding
    excess = ((taken - right).abs().view_as(blocks) - binades.exp2() * largest / 448 / 16).clamp_min(0)
    of_largest = (taken.abs().view_as(blocks).amax(2, keepdim=True) - largest).abs()
    return torch.where(blocks == largest, excess.maximum(of_largest), excess).flatten(1)


def _assert_rows(errors, expected, stage):
    shares = errors.norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    assert (shares < TOLERANCE[torch.bfloat16]).all(), f"{stage}: a row is off by {shares.max():.3g} of its norm"


def assert_right_in_fp8(found, layer_of, x, gate_up, down, ids, weights, *, down_scale, down_bias=None, **first):
    """Holds every row of both products to the tolerance of bfloat16.

    The tensor cores cut their sums to 14 bits, so an activation near the middle of two codes may take either. One such
    step can move a row by several percent, and a bound from end to end would have to allow that to all rows. So this
    reads the codes that were taken, requires each to be a rounding of the right value, and goes on from them.
    """
    taken = _hidden_rows(layer_of, x, gate_up, ids, **first)
    scales, biases = first.pop("gate_up_scale"), first.pop("gate_up_bias", None)
    total = x.new_zeros(x.shape, dtype=torch.float64)
    for expert in range(len(down)):
        tokens, choices = (ids == expert).nonzero().unbind(1)
        bias, last_bias = (None if x is None else x[expert] for x in (biases, down_bias))
        right = gated(x[tokens], gate_up[expert], gate_up_scale=scales[expert], bias=bias, **first)
        hidden = taken[tokens, choices]
        _assert_rows(_beyond_rounding(hidden, right), right, "the first product")
        rows = _linear(hidden, down[expert].double() * spread(down_scale[expert], down[expert]), None, last_bias)
        total.index_add_(0, tokens, rows * weights[tokens, choices, None])
    _assert_rows(found - total, total, "the second product")
