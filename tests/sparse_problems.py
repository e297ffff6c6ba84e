"""Inputs for sparse attention, and the comparison of its results with the reference in float64."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

import tilewright as tw
from tilewright._ops.mla.call import Call
from tilewright._ops.mla.reference import reference

INT32 = torch.iinfo(torch.int32)


@dataclass
class Problem:
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float = 0.5
    lengths: Tensor | None = None
    sink: Tensor | None = None

    def tensors(self):
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, **options):
        return tw.sparse_attention(
            self.q, self.kv, self.indices, scale=self.scale, lengths=self.lengths, sink=self.sink, **options
        )

    def expected(self):
        queries, heads, _ = self.q.shape
        shapes = (queries, heads, 512), (queries, heads), (queries, heads)
        results = [self.q.new_empty(shape, dtype=torch.float64) for shape in shapes]
        reference(Call(self.q, self.kv, self.indices, self.scale, self.lengths, self.sink), *results)
        return results

    def check(self, results=None):
        """Hold the results to the tolerances of FlashMLA's own test, and return them."""
        results = self.run() if results is None else results
        assert [result.dtype for result in results] == [torch.bfloat16, torch.float32, torch.float32]
        out, max_logits, lse = (result.double() for result in results)
        expected_out, expected_max, expected_lse = self.expected()
        assert_within(out, expected_out, absolute=8e-4, relative=3.01 / 128)
        assert_within(max_logits, expected_max, absolute=1e-6, relative=2.01 / 65536)
        assert_within(lse, expected_lse, absolute=1e-6, relative=2.01 / 65536)
        assert (out - expected_out).square().sum() <= 7e-6 * (out.square() + expected_out.square()).sum()
        return results


def by_definition(made, q, kv, sink=None):
    """`out` and `lse` of a problem on these tensors, in a form that autograd can follow."""
    indices = made.indices[:, 0].long()
    dead = (indices < 0) | (indices >= len(kv))
    if made.lengths is not None:
        dead |= torch.arange(indices.shape[1], device=q.device) >= made.lengths[:, None]
    keys = kv[indices.masked_fill(dead, 0), 0]
    is_empty = dead.all(1)[:, None, None]
    logits = (q @ keys.mT * made.scale).masked_fill(dead[:, None] & ~is_empty, -torch.inf)
    extra = logits.new_full((q.shape[1],), -torch.inf) if sink is None else sink.to(q.dtype).clamp(max=3e4)
    weights = torch.cat((logits, extra[:, None].expand(*logits.shape[:2], 1)), -1).softmax(-1)[..., :-1]
    lse = logits.double().logsumexp(-1).masked_fill(is_empty[..., 0], torch.inf)
    return weights.masked_fill(is_empty, 0) @ keys[..., :512], lse


def assert_within(actual, expected, *, absolute, relative):
    assert actual.shape == expected.shape
    error = (actual - expected).abs()
    wrong = ~((actual == expected) | (error < absolute) | (error < relative * expected.abs()))
    assert not wrong.any(), f"at {wrong.nonzero()[:4].tolist()}: {actual[wrong][:4]}, not {expected[wrong][:4]}"


def problem(device, *, queries=2, heads=16, size=576, rows=200, topk=100, dead=0.0, lengths=False, sink=False):
    """Random inputs, in which a share `dead` of the slots holds an index that names no row."""
    made = Problem(
        q=(torch.randn(queries, heads, size) / 10 + 0.03).bfloat16(),
        kv=(torch.randn(rows, 1, size) / 10 + 0.02).bfloat16(),
        indices=torch.randint(max(rows, 1), (queries, 1, topk), dtype=torch.int32),
    )
    strays = torch.tensor([INT32.min, -123456, -1, rows, rows + 1, INT32.max], dtype=torch.int32)
    shape = made.indices.shape
    made.indices = made.indices.where(torch.rand(shape) >= dead, strays[torch.randint(len(strays), shape)])
    if lengths:
        made.lengths = torch.randint(topk + 1, (queries,), dtype=torch.int32)
    if sink:
        made.sink = torch.randn(heads) + 3
        made.sink[1::4], made.sink[2::4] = -math.inf, math.inf
    return made.but(**{name: tensor.to(device) for name, tensor in made.tensors().items()})


def inside_padding(tensor, padding, filler, *, swap=False):
    """An equal tensor inside a buffer of `filler` that is larger on every side, and that buffer."""
    if swap:
        inner, buffer = inside_padding(tensor.transpose(0, 1), padding, filler)
        return inner.transpose(0, 1), buffer
    outer, middle, last = tensor.shape
    buffer = tensor.new_full((outer + 2, middle + 2, last + 2 * padding), filler)
    return buffer[1:-1, 1:-1, padding:-padding].copy_(tensor), buffer


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        torch.testing.assert_close(result, other, rtol=0, atol=0)
