import pytest
import torch
from gemm_problems import BF16, FP16, FP32, Guarded, integers, tiled
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._kernels.gemm.config import Tiling

STACKS = [((3,), (3,)), ((), (2,)), ((3,), ()), ((2, 1), (3,)), ((1,), (2, 2)), ((2, 2), ()), ((0,), (1,))]


@settings(max_examples=20 if torch.cuda.is_available() else 8)
@given(st.data())
def test_leading_axes_broadcast_as_in_pytorch(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    (a_stack, b_stack), dtype, (m, n, k) = draw(*STACKS), draw(BF16, FP16), (draw(24, 1, 70, 0) for _ in range(3))
    a = integers(*a_stack, m, k, dtype=dtype, device=device, transposed=draw(False, True))
    b = integers(*b_stack, k, n, dtype=dtype, device=device, transposed=draw(False, True))
    exact = a.double() @ b.double()
    out, kind = Guarded(exact.shape, draw(dtype, FP32), device), draw("none", "row", "matrix", "whole", "out")
    add = None
    if kind != "none":
        add = integers(*{"row": (1, n), "matrix": (m, n)}.get(kind, exact.shape), dtype=dtype, device=device)
        exact, add = exact + add, out.view.copy_(add) if kind == "out" else add
    assert tw.matmul(a, b, add=add, out=out.view) is out.view
    out.check(exact.to(out.view.dtype))


@pytest.mark.parametrize("tiling", [Tiling(2, 64, 32, 64, "b"), Tiling(2, 128, 128, 64, ping_pong=True)], ids=str)
def test_heads_between_the_rows_need_no_copy(device, tiling):
    x, weights = integers(140, 5, 72, device=device), integers(5, 40, 72, device=device)
    out = torch.full((140, 5, 40), torch.nan, device=device)
    with tiled(tiling):
        tw.matmul(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
    assert torch.equal(out, torch.einsum("bhr,hdr->bhd", x.double(), weights.double()).float())


def test_an_output_whose_leading_axes_do_not_merge(device):
    a, b = integers(2, 3, 8, 8, device=device), integers(2, 3, 8, 8, device=device)
    out = torch.ones(3, 2, 8, 8, device=device).transpose(0, 1)
    tw.matmul(a, b, add=out, out=out)
    assert torch.equal(out.double(), a.double() @ b.double() + 1)


@pytest.mark.parametrize(("a_stack", "b_stack"), STACKS[:4])
def test_gradients_sum_over_what_was_broadcast(device, a_stack, b_stack):
    shapes = (*a_stack, 4, 8), (*b_stack, 8, 8), (1, 8)
    ours = [integers(*shape, device=device).requires_grad_() for shape in shapes]
    wide = [x.detach().double().requires_grad_() for x in ours]
    result = tw.matmul(*ours[:2], add=ours[2])
    gradient = integers(*result.shape, device=device)
    result.backward(gradient)
    (wide[0] @ wide[1] + wide[2]).backward(gradient.double())
    for found, exact in zip(ours, wide, strict=True):
        assert torch.equal(found.grad.double(), exact.grad)


@pytest.mark.parametrize(
    ("name", "shape"), [("b", (2, 8, 16)), ("b", (3, 9, 16)), ("b", (8,)), ("add", (2, 4, 16)), ("out", (12, 16))]
)
def test_a_wrong_shape_is_named(name, shape):
    shapes = {"a": (3, 4, 8), "b": (3, 8, 16), name: shape}
    with pytest.raises(RuntimeError, match=rf"^{name}\b"):
        tw.matmul(**{key: torch.zeros(size, dtype=BF16) for key, size in shapes.items()})


def test_the_gradient_of_a_shared_matrix_is_rounded_once(device):
    weight = torch.ones(1, 1, dtype=FP16, device=device, requires_grad=True)
    result = tw.matmul(weight, torch.tensor([[[300]], [[-299]]], dtype=FP16, device=device))
    result.backward(torch.full_like(result, 300))
    assert weight.grad.item() == 300


def test_a_batched_output_compiles_for_any_size():
    weight = integers(16, 8)
    multiply = torch.compile(lambda a, out: tw.matmul(a, weight, out=out), backend="aot_eager", fullgraph=True)
    for m in 5, 9:
        a, out = integers(2, m, 16), torch.empty(2, m, 8)
        multiply(a, out)
        assert torch.equal(out.double(), a.double() @ weight.double())
