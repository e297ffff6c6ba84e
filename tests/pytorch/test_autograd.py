"""The products' gradients, attention's under PyTorch's transforms, and the error where there are none."""

import re

import pytest
import torch
from public_calls import CALLS, dense, halves, integers
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw
from tilewright._ops.route import served

CUTS = [(0, 5), (5, 5), (5, 70)]  # an empty group, and two rows of none


def rows_in_float(a, b):
    return torch.cat([a[first:end] @ b[g] for g, (first, end) in enumerate(CUTS)] + [a.new_zeros(2, b.shape[2])])


def depths_in_float(a, b):
    return torch.stack([a[:, first:end] @ b[first:end] for first, end in CUTS])


def grouped(a, b, add):
    return tw.grouped_matmul(a, b, integers(a.device, 5, 5, 70), add=add)


PRODUCTS = {
    "dense": (lambda a, b, add: tw.matmul(a, b, add=add), torch.matmul, (72, 40), (40, 24)),
    "float32": (lambda a, b, add: tw.matmul(a, b, add=add, out_dtype=torch.float32), torch.matmul, (9, 41), (41, 24)),
    "rows": (grouped, rows_in_float, (72, 40), (3, 40, 24)),
    "depths": (grouped, depths_in_float, (40, 72), (72, 24)),
}


def leaves(tensors, dtype=None):
    return [x.detach().to(dtype).requires_grad_() for x in tensors]


def assert_rounded(found, exact):
    for ours, wanted in zip(found, exact, strict=True):
        torch.testing.assert_close(ours.double(), wanted, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_run_on_our_kernels(device, name, transposed):
    ours, plain, *shapes = PRODUCTS[name]
    a, b, add = halves(device, *shapes, (24,))
    inputs = leaves([x.mT.contiguous().mT if transposed else x for x in (a, b)] + [add])
    exact = leaves(inputs, torch.float64)
    result = ours(*inputs)
    (gradient,) = halves(device, result.shape)
    launched = served["kernel"]
    found = torch.autograd.grad(result, inputs, gradient.to(result.dtype))
    assert served["kernel"] == launched + 2
    assert_rounded(found, torch.autograd.grad(plain(*exact[:2]) + exact[2], exact, gradient.double()))
    assert name == "depths" or name == "float32" or found[1].stride() == inputs[1].stride()


def test_rows_past_the_counts_have_no_part_in_gradients(device):
    a, b, gradient = halves(device, (2, 20, 40), (2, 40, 24), (2, 20, 24))
    a[0, 7:], gradient[0, 7:] = 0, 0
    exact = leaves((a, b), torch.float64)
    wanted = torch.autograd.grad(exact[0] @ exact[1], exact, gradient.double())
    a[0, 7:], gradient[0, 7:] = torch.nan, torch.nan
    inputs = leaves((a, b))
    assert_rounded(torch.autograd.grad(tw.masked_matmul(*inputs, integers(device, 7, 99)), inputs, gradient), wanted)


def test_second_derivative():
    def second(product, a, b):
        (of_a,) = torch.autograd.grad(product(a, b).sum(), a, create_graph=True)
        return torch.autograd.grad((of_a * a.detach()).sum(), b)

    inputs = dense("cpu", 8)[:2]
    assert_rounded(second(tw.matmul, *leaves(inputs)), second(torch.mm, *leaves(inputs, torch.float64)))


def test_float32_weights_train_under_autocast():
    x, weight = leaves(dense("cpu", 8)[:2], torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        results = tw.matmul(x, weight), x @ weight
    found, wanted = (torch.autograd.grad(result.sum(), weight)[0] for result in results)
    torch.testing.assert_close(found, wanted, rtol=2**-7, atol=1e-4)


def test_out_refuses_gradients():
    a, b, out = dense("cpu", 8)
    with pytest.raises(ValueError, match="out cannot be used where gradients are wanted"):
        tw.matmul(a, b.requires_grad_(), out=out)
    with torch.no_grad():
        assert tw.matmul(a, b, out=out) is out


def test_overwriting_a_saved_tensor_is_noticed():
    a, b, saved = dense("cpu", 8)
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    tw.matmul(a, b, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


TRAINED = ["attention", "attention by length", "sparse_attention", "mindiesd", "flash_attn", "flash_attn stacked"]
TRAINED += ["flash_attn packed", "flash_attn_3", "flash_attn_3 packed"]
OTHER_KINDS = "matmul|gemm|moe|gated_linear|top_indices|store_latent"
FORWARD_ONLY = [name for name in CALLS if name not in TRAINED and not re.search(OTHER_KINDS, name)]


@pytest.mark.parametrize("name", TRAINED)
def test_attention_s_gradients_are_the_same_under_transforms(name):
    function, make = CALLS[name]
    first, *others = make("cpu", 24)

    def loss(first):
        return tree_leaves(function(first, *others))[0].float().square().sum()

    transformed = torch.func.grad(loss)(first)
    (expected,) = torch.autograd.grad(loss(first.requires_grad_()), first)
    torch.compiler.reset()
    (compiled,) = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(first), first)
    with FlopCounterMode(display=False):
        (counted,) = torch.autograd.grad(loss(first), first)
    assert expected.any() and all(torch.equal(found, expected) for found in (transformed, compiled, counted))


@pytest.mark.parametrize("name", FORWARD_ONLY)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_missing_backward_pass_raises(name, compiled):
    function, make = CALLS[name]
    first, *others = make("cpu", 24)
    expected = tree_leaves(function(first, *[x.clone() for x in others]))[0]
    torch.compiler.reset()
    function = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    result = tree_leaves(function(first.requires_grad_(), *others))[0]
    assert torch.equal(result.float(), expected.float())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        result.float().sum().backward()


def test_a_sink_alone_may_want_gradients():
    """With one key and a score of 0, the result is v / (1 + exp(sink)), whose slope at 0 is -v / 4."""
    v, sink = torch.ones(1, 1, 2, 16, dtype=torch.bfloat16), torch.zeros(2, requires_grad=True)
    tw.attention(0 * v, v, v, sink=sink).sum().backward()
    assert sink.grad.tolist() == [-4, -4]


@pytest.mark.parametrize("name", PRODUCTS)
def test_torch_func_gives_autograd_s_gradients(name):
    ours, plain, *shapes = PRODUCTS[name]
    inputs = halves("cpu", *shapes, (24,))
    exact = leaves(inputs, torch.float64)
    found = torch.func.grad(lambda *tensors: ours(*tensors).float().sum(), (0, 1, 2))(*inputs)
    assert_rounded(found, torch.autograd.grad((plain(*exact[:2]) + exact[2]).sum(), exact))


def test_a_gradient_for_each_sample():
    def per_sample(product, samples, weight):
        return torch.vmap(torch.func.grad(lambda weight, x: product(x, weight).sum()), (None, 0))(weight, samples)

    samples, weight = halves("cpu", (3, 8, 64), (64, 32))
    assert_rounded([per_sample(tw.matmul, samples, weight)], [per_sample(torch.mm, samples.double(), weight.double())])


def test_torch_func_names_a_missing_backward_pass():
    function, make = CALLS["latent_attention"]
    q, *others = make("cpu", 24)
    with pytest.raises(NotImplementedError, match="has no backward pass"):
        torch.func.grad(lambda q: function(q, *others)[0].sum())(q)


@pytest.mark.parametrize("of", [0, 1])
def test_torch_func_reaches_a_bias(of):
    def loss(q, bias):
        return tw.attention(q, q, q, bias=bias, mask_mod=lambda b, h, i, j: j <= i).float().square().sum()

    inputs = torch.randn(1, 5, 1, 16, dtype=torch.bfloat16), torch.randn(5, 5)
    found = torch.func.grad(loss, of)(*inputs)
    (expected,) = torch.autograd.grad(loss(*(x.requires_grad_() for x in inputs)), inputs[of])
    assert expected.any() and torch.equal(found, expected)
