"""Sparse attention refuses a bad argument by name, before any launch."""

import math

import pytest
import torch
from sparse_problems import problem

import tilewright as tw


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def odd_pitch(tensor):
    return torch.cat([tensor, tensor[..., :4]], -1)[..., :-4]


def odd_start(tensor):
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape)


MISTAKES = [
    ("q", "must be a tensor", lambda q: None),
    ("q", "dtype", torch.Tensor.half),
    ("q", "shape", lambda q: q[0]),
    ("q", "512 or 576", lambda q: q[..., :128]),
    ("q", "last stride", every_other),
    ("q", "16-byte", odd_pitch),
    ("q", "16-byte", odd_start),
    ("kv", "dtype", torch.Tensor.float),
    ("kv", "shape", lambda kv: kv[:, 0]),
    ("kv", "shape", lambda kv: kv.expand(-1, 2, -1)),
    ("kv", "shape", lambda kv: kv[..., :512]),
    ("kv", "last stride", every_other),
    ("kv", "16-byte", odd_pitch),
    ("kv", "16-byte", odd_start),
    ("kv", "must be on cpu", lambda kv: kv.to("meta")),
    ("indices", "must be a tensor", torch.Tensor.tolist),
    ("indices", "dtype", torch.Tensor.long),
    ("indices", "shape", lambda indices: indices[:1]),
    ("indices", "shape", lambda indices: indices[:, 0]),
    ("indices", "last stride", every_other),
    ("lengths", "must be a tensor", lambda lengths: 5),
    ("lengths", "dtype", torch.Tensor.long),
    ("lengths", "shape", lambda lengths: lengths[:1]),
    ("lengths", "last stride", every_other),
    ("sink", "dtype", torch.Tensor.bfloat16),
    ("sink", "shape", lambda sink: sink[None]),
    ("sink", "last stride", every_other),
    ("sink", "must be on cpu", lambda sink: sink.to("meta")),
    ("scale", "positive", lambda scale: 0.0),
    ("scale", "positive", lambda scale: -scale),
    ("scale", "positive", lambda scale: math.nan),
    ("scale", "positive", lambda scale: math.inf),
    ("scale", "positive", lambda scale: None),
    ("out", "dtype", torch.Tensor.float),
    ("out", "shape", lambda out: out[:1]),
    ("out", "last stride", every_other),
    ("out", "16-byte", odd_pitch),
    ("out", "16-byte", odd_start),
    ("out", "must not overlap", lambda out: out[:1].expand_as(out)),
]


@pytest.mark.parametrize(("name", "cause", "spoil"), MISTAKES)
def test_a_mistake_is_named(name, cause, spoil):
    arguments = problem("cpu", lengths=True, sink=True).tensors()
    arguments |= {"scale": 0.5, "out": torch.empty(2, 16, 512, dtype=torch.bfloat16)}
    tw.sparse_attention(**arguments)  # what a good call leaves cached must not let a bad one through
    arguments[name] = spoil(arguments[name])
    with tw.simulate() as simulation, pytest.raises(RuntimeError, match=f"^{name} .*{cause}"):
        tw.sparse_attention(**arguments)
    assert not simulation.launches
