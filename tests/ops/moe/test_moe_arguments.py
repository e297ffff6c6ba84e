"""A bad argument of a gated layer raises before any launch, under its own name."""

import pytest
import torch
from moe_problems import in_fp8, layer

import tilewright as tw

BAD = [
    ("x", lambda x: x.float()),
    ("x", lambda x: x[None]),
    ("gate_up", lambda x: x.half()),
    ("gate_up", lambda x: x[:, :, :8]),
    ("gate_up", lambda x: x[:, :20]),
    ("gate_up", lambda x: x[:0]),
    ("gate_up", lambda x: x[:1].expand(5000, -1, -1)),
    ("down", lambda x: x.mT),
    ("down", lambda x: None),
    ("ids", lambda x: x.short()),
    ("ids", lambda x: x[1:]),
    ("ids", lambda x: x.to("meta")),
    ("weights", lambda x: x[:, :1]),
    ("weights", lambda x: x.double()),
    ("gate_up_bias", lambda x: x[0]),
    ("down_bias", lambda x: x.half()),
    ("gate_up_scale", lambda x: torch.ones(3, 2, 1)),
    ("activation", lambda x: "relu"),
    ("limit", lambda x: -1.0),
    ("out", lambda x: torch.empty(5, 16)),
    ("out", lambda x: torch.empty(16, dtype=torch.bfloat16).expand(5, 16)),
]
BAD_IN_FP8 = [
    ("gate_up", lambda x: x[:, :128]),
    ("down", lambda x: x.bfloat16()),
    ("gate_up_scale", lambda x: None),
    ("gate_up_scale", lambda x: x[0]),
    ("down_scale", lambda x: x.expand(-1, 16, -1)),
    ("down_scale", lambda x: x.bfloat16()),
    ("interleaved", lambda x: True),
]


@pytest.mark.parametrize(("is_fp8", "name", "spoil"), [(False, *x) for x in BAD] + [(True, *x) for x in BAD_IN_FP8])
def test_the_argument_is_named(is_fp8, name, spoil):
    tensors = layer("cpu", 5, 3, 2, 16, 128, biased=True)
    tensors = in_fp8(tensors) if is_fp8 else tensors
    with tw.simulate() as simulation, pytest.raises(ValueError, match=rf"^\W?{name}\b"):
        tw.moe(**tensors | {name: spoil(tensors.get(name))})
    assert not simulation.launches


def test_fp8_has_no_gradient():
    tensors = in_fp8(layer("cpu", 5, 3, 2, 16, 128))
    tensors["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no backward pass"):
        tw.moe(**tensors).sum().backward()
