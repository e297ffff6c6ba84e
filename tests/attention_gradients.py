"""Holds attention's gradients to those that autograd finds through the oracle."""

import random

import torch
from attention_oracle import oracle
from attention_problems import random_problem

import tilewright as tw

TRAINABLE_LAYOUTS = ("dense", "dense", "lengths", "packed")


def gradients(function, tensors, dout, dlse=None):
    """`function` takes the tensors, and returns (out, lse). Rows without keys have no gradient of lse."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out, lse = function(*leaves)
    pairs = [(out, dout.to(out.dtype))]
    if dlse is not None:
        pairs.append((lse, dlse.to(lse.dtype).masked_fill(lse.isinf(), 0)))
    if not out.requires_grad:
        return [torch.zeros_like(x) for x in leaves]
    return torch.autograd.grad([x for x, _ in pairs], leaves, [x for _, x in pairs], materialize_grads=True)


def assert_accurate_gradients(found, exact, plain, names="q k v"):
    """At most twice the error of plain PyTorch in the same dtype, or of rounding the exact gradient."""
    for name, ours, wanted, theirs in zip(names.split(), found, exact, plain, strict=False):
        assert ours.shape == wanted.shape
        if ours.numel():
            errors = [(x.double() - wanted).nan_to_num(0).abs().max() for x in (theirs, wanted.to(plain[0].dtype))]
            error = (ours.double() - wanted).abs().max()
            assert error <= 2 * max(errors) + 1e-5, f"d{name}: {error:.3g}, and PyTorch's {errors[0]:.3g}"


def _assert_accurate_sink(found, exact, sink, dout, out, lse):
    """A few numbers, in which PyTorch's error may be nothing by luck. So the bound is from rounding the terms."""
    weights = (sink[:, None] - lse).exp().nan_to_num(0, 0).mT[..., None]
    terms = (weights * dout * out).movedim(-2, 0).flatten(1)
    assert (
        (found - exact).abs() <= 2 * torch.finfo(dout.dtype).eps * terms.norm(dim=1) + 1e-3 * exact.abs() + 1e-5
    ).all()


def check_gradients(q, k, v, *, with_lse=False, deterministic=None, **options):
    sinks = [options.pop("sink")] if "sink" in options else []
    dout = torch.randn(*q.shape[:-1], v.shape[-1]).to(q)
    dlse = torch.randn(q.shape[:-1]).mT.to(q.device) if with_lse else None

    def ours(q, k, v, sink=None):
        return tw.attention(q, k, v, sink=sink, return_lse=True, deterministic=deterministic, **options)

    def by_definition(dtype):
        tensors = [x.nan_to_num(0).to(dtype) for x in (q, k, v, *sinks)]
        return gradients(lambda q, k, v, sink=None: oracle(q, k, v, dtype, sink=sink, **options), tensors, dout, dlse)

    found = gradients(ours, (q, k, v, *sinks), dout, dlse)
    exact = by_definition(torch.float64)
    assert_accurate_gradients(found, exact, by_definition(q.dtype))
    if sinks:
        _assert_accurate_sink(found[3], exact[3], sinks[0], dout, *oracle(q, k, v, sink=sinks[0], **options))
    return found


def check_random_gradients(seed, device, sizes, longest=300):
    rng, dtypes = random.Random(-seed), [torch.bfloat16, torch.float16]
    tensors, options = random_problem(
        seed, device, sizes=sizes, dtypes=dtypes, layouts=TRAINABLE_LAYOUTS, longest=longest
    )
    check_gradients(*tensors, with_lse=rng.random() < 0.3, deterministic=rng.random() < 0.5, **options)
