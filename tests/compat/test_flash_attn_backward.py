"""Training through the FlashAttention drop-ins, and through `scaled_dot_product_attention`."""

import pytest
import torch
import torch.nn.functional as F
from attention_gradients import assert_accurate_gradients, gradients
from attention_oracle import oracle, prefix_sums, randn
from sampling import slow
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, restore_flash_attention_impl, sdpa_kernel

import tilewright.compat.sdpa  # noqa: F401
from tilewright._ops.route import served
from tilewright.compat import flash_attn_interface as flash3
from tilewright.compat.flash_attn import flash_attn_interface as flash2


def check(found, tensors, dout, function):
    exact, plain = (
        gradients(lambda *x: function(*x, x[0].dtype), [x.to(dtype) for x in tensors], dout)
        for dtype in (torch.float64, tensors[0].dtype)
    )
    assert_accurate_gradients(found, exact, plain)


@pytest.mark.parametrize("library", [flash2, flash3])
def test_the_packed_functions_have_gradients(library):
    qkv, dout = randn(2, 40, 3, 2, 16), randn(2, 40, 2, 16)
    (found,) = gradients(lambda x: (library.flash_attn_qkvpacked_func(x, causal=True), None), [qkv], dout)
    check(found.unbind(2), qkv.unbind(2), dout, lambda *x: oracle(*x, causal=True))


@pytest.mark.parametrize("version", [2, 3, "2.8.3"])
def test_ring_attention_passes_one_shard_with_the_results_of_all(version):
    q, k, v, dout = (randn(2, 48, 2, 16) for _ in range(4))
    out, lse = flash3.flash_attn_func(q, k, v, return_attn_probs=True)
    dq, dkv = torch.zeros_like(q, dtype=torch.float32), torch.full((2, 48, 2, 2, 16), torch.nan, dtype=q.dtype)
    for keys in slice(0, 20), slice(20, 48):
        tensors, targets = (dout, q, k[:, keys], v[:, keys], out, lse), (torch.empty_like(q), *dkv[:, keys].unbind(2))
        if version == 2:
            delta = flash2._flash_attn_backward(*tensors, *targets, 0.0, 0.25, False, -1, -1, 0.0, None, False)
        elif version == 3:
            delta = flash3._flash_attn_backward(*tensors, **dict(zip(("dq", "dk", "dv"), targets, strict=True)))
        else:
            *_, delta = flash3._flash_attn_backward(*tensors, *[None] * 6, *targets, causal=False, window_size=(-1, -1))
        dq += targets[0]
    exact = gradients(oracle, [x.double() for x in (q, k, v)], dout)
    torch.testing.assert_close([x.double() for x in (dq, *dkv.unbind(2))], list(exact), atol=2e-2, rtol=0)
    torch.testing.assert_close(delta, F.pad((dout.float() * out).sum(-1).mT, (0, 80)))


def test_a_gradient_may_be_written_over_its_input(device):
    q, k, v, dout = (randn(1, 30, 1, 64, device=device) for _ in range(4))
    out, lse, *_ = flash2._flash_attn_forward(q, k, v, 0.0, 0.125, True, -1, -1, 0.0, None, False)
    tensors = q.clone(), k.clone(), v.clone()
    flash3._flash_attn_backward(dout, *tensors, out, lse, *[None] * 6, *tensors, None, True)
    check(tensors, (q, k, v), dout, lambda *x: oracle(*x, causal=True))


def test_the_underscore_functions_pass_dropouts_state_on():
    (q, k, v, dout), starts = (randn(50, 2, 16) for _ in range(4)), prefix_sums([20, 30])
    options = starts, starts, 30, 30, 0.4, 0.25, False, -1, -1, 0.0, None
    out, lse, weights, rng_state = flash2._flash_attn_varlen_forward(q, k, v, *options, True)
    found = [torch.empty_like(q) for _ in range(3)]
    flash2._flash_attn_varlen_backward(dout, q, k, v, out, lse, *found, *options, False, rng_state)

    def defined(q, k, v, dtype):
        kept = torch.stack([torch.block_diag(weights[0, h, :20, :20], weights[1, h, :30, :30]) for h in range(2)])
        scores = (q.transpose(0, 1) @ k.permute(1, 2, 0) * 0.25).masked_fill(kept == 0, -torch.inf)
        return ((scores.softmax(-1) * (kept > 0) / 0.6) @ v.transpose(0, 1)).transpose(0, 1), None

    check(found, (q, k, v), dout, defined)


def test_version_3_takes_the_forks_keywords():
    (q, k, v), starts, sink = (randn(50, 2, 16) for _ in range(3)), prefix_sums([20, 30]), torch.randn(2)
    expected, out = oracle(q, k, v, q_starts=starts, k_starts=starts, sink=sink), torch.empty_like(q)
    for keywords in (
        {"sinks": sink, "ver": 3, "only_qv": False, "attention_chunk": None},
        {"s_aux": sink, "fa_version": 3},
    ):
        found = flash3.flash_attn_varlen_func(
            q, k, v, starts, starts, 30, 30, out=out, return_softmax_lse=True, **keywords
        )
        assert found[0] is out
        torch.testing.assert_close([x.double() for x in found], list(expected), atol=2e-2, rtol=0)
    with pytest.raises(ValueError, match="sinkz is no keyword"):
        flash3.flash_attn_func(q[None], k[None], v[None], sinkz=sink)


@pytest.fixture
def activated():
    activate_flash_attention_impl("tilewright")
    yield
    restore_flash_attention_impl()


def plain_sdpa(q, k, v, dtype, **options):
    bias = torch.zeros(q.shape[2], k.shape[2], dtype=dtype, device=q.device)
    mask = torch.ones_like(bias, dtype=torch.bool).tril() if options.get("is_causal") else options["attn_mask"]
    bias = torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask.to(dtype)
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return (q @ k.mT * q.shape[-1] ** -0.5 + bias).softmax(-1) @ v, None


@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("kind", ["more keys", *map(slow, ("fewer keys", "bool", "float"))])
def test_sdpa_arrives_both_ways(device, kind):
    keys = 20 if kind == "fewer keys" else 50
    q, k, v, dout = (randn(1, *shape, 64, device=device) for shape in ((2, 30), (1, keys), (1, keys), (2, 30)))
    mask = torch.randn(30, keys, device=device)
    options = {"is_causal": True} if "keys" in kind else {"attn_mask": mask > -1 if kind == "bool" else mask.to(q)}
    before, outs = served["kernel"], []

    def attend(*x):
        outs.append(F.scaled_dot_product_attention(*x, enable_gqa=True, **options))
        return outs[0], None

    found = gradients(attend, (q, k, v), dout)
    assert served["kernel"] == before + 2
    assert outs[0].is_contiguous()
    check(found, (q, k, v), dout, lambda *x: plain_sdpa(*x, **options))


@pytest.mark.usefixtures("activated")
def test_what_we_do_not_serve_stays_pytorchs(device):
    q, before = randn(2, 2, 9, 16, device=device), served["kernel"]
    for tensors in [q.float()] * 3, [q[0]] * 3, [q, q[:1], q[:1]]:
        expected = (tensors[0].double() @ tensors[1].double().mT / 4).softmax(-1) @ tensors[2].double()
        torch.testing.assert_close(F.scaled_dot_product_attention(*tensors).double(), expected, atol=3e-2, rtol=0)
    with sdpa_kernel(SDPBackend.MATH):
        F.scaled_dot_product_attention(q, q, q)
    assert served["kernel"] == before


def test_importing_or_restoring_leaves_sdpa_alone(device):
    q, before = randn(1, 1, 9, 64, device=device), served["kernel"]
    F.scaled_dot_product_attention(q, q, q)
    activate_flash_attention_impl("tilewright")
    restore_flash_attention_impl()
    F.scaled_dot_product_attention(q, q, q)
    assert served["kernel"] == before


@pytest.mark.gpu
@pytest.mark.usefixtures("activated")
@pytest.mark.parametrize("how", ["operator", "compiled", "inference"])
def test_other_ways_to_sdpa_arrive_too(how):
    q, k, v, dout = (randn(2, 4, 300, 64, device="cuda") for _ in range(4))
    before = served["kernel"]
    if how == "inference":
        with torch.inference_mode():
            F.scaled_dot_product_attention(q, k, v)
        assert served["kernel"] == before + 1
        return
    function = torch.ops.aten._scaled_dot_product_flash_attention
    if how == "compiled":
        function = torch.compile(lambda *x, **options: [F.scaled_dot_product_attention(*x, **options)], fullgraph=True)
    found = gradients(lambda *x: (function(*x, is_causal=True)[0], None), (q, k, v), dout)
    assert served["kernel"] == before + 2
    check(found, (q, k, v), dout, lambda *x: plain_sdpa(*x, is_causal=True))
