import pytest
import torch
from gemm_problems import BF16, FP16, FP32, Guarded, expected, integers, tiled
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._kernels.gemm.config import Tiling

WHOLE = [
    Tiling(1, 64, 16, 128),
    Tiling(1, 64, 48, 128, "a"),
    Tiling(2, 64, 256, 64, "b"),
    Tiling(2, 128, 112, 64, "a"),
    Tiling(3, 64, 144, 64),
    Tiling(2, 128, 128, 64, "b", ping_pong=True),
]
SPLIT = [
    Tiling(1, 64, 16, 128, cluster_split_k=True),
    Tiling(2, 64, 48, 64, cluster_split_k=True),
    Tiling(2, 64, 144, 64, "b"),
]


@pytest.mark.parametrize("tiling", WHOLE, ids=str)
@pytest.mark.parametrize(("turned", "out_dtype"), [(False, BF16), (True, FP32)])
def test_each_kind_of_tiling_handles_ragged_edges(device, tiling, turned, out_dtype):
    a = integers(264, 136, device=device, transposed=turned, padding=8)
    b = integers(136, 280, device=device, transposed=not turned, padding=8)
    out = Guarded((264, 280), out_dtype, device)
    with tiled(tiling):
        tw.matmul(a, b, out=out.view)
    out.check(expected("dense", a, b, None, None, out.view))


@pytest.mark.parametrize(
    ("tiling", "n", "k"),
    [
        (Tiling(2, 64, 160), 488, 72),
        (Tiling(2, 64, 160, multicast="a"), 152, 72),
        (Tiling(1, 64, 80), 488, 72),
        (Tiling(2, 128, 112, 64, "b", ping_pong=True), 600, 72),
        (Tiling(1, 64, 96, 128, cluster_split_k=True), 184, 2056),
    ],
    ids=str,
)
def test_tiles_that_share_lines_take_each_column_once(device, tiling, n, k):
    """Their last group is short, or lies past the edge."""
    a, b, bias = integers(9, k, device=device), integers(k, n, device=device), integers(1, n, device=device)
    out = Guarded((9, n), FP32, device)
    with tiled(tiling):
        tw.matmul(a, b, add=bias, out=out.view)
        tw.matmul(a, b, add=out.view, out=out.view)
    out.check(2 * a.float() @ b.float() + bias)


@settings(max_examples=25)
@given(st.data())
def test_any_sizes_strides_and_types(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    def operand(*shape, dtype):
        layout = {"transposed": draw(False, True), "padding": draw(0, 8, 3), "offset": draw(0, 0, 1)}
        return integers(*shape, dtype=dtype, device=device, **layout)

    m, n, k = (draw(72, 1, 8, 9, 0, 64, 130) for _ in range(3))
    dtype = draw(BF16, FP16)
    a, b = operand(m, k, dtype=dtype), operand(k, n, dtype=dtype)
    out = Guarded((m, n), draw(dtype, FP32), device, margin=draw(8, 1))
    kind = draw("none", "whole", "row", "out")
    add = operand(1 if kind == "row" else m, n, dtype=draw(dtype, FP32)) if kind != "none" else None
    add = out.view.copy_(add) if kind == "out" else add
    right = expected("dense", a, b, None, add, out.view)
    assert tw.matmul(a, b, add=add, out=out.view) is out.view
    out.check(right)


@pytest.mark.parametrize(("m", "n", "k"), [(5, 21, 61), (70, 45, 40), (3, 20, 2056)])
def test_rows_that_end_between_16_byte_boundaries(device, m, n, k):
    a = integers(m, k, device=device, padding=-k % 8)
    b = integers(k, n, device=device, padding=-n % 8)
    out = Guarded((m, n + -n % 8), BF16, device)
    tw.matmul(a, b, out=out.view[:, :n])
    right = torch.full_like(out.view, torch.nan)
    right[:, :n] = expected("dense", a, b, None, None, right[:, :n])
    out.check(right)


def test_sums_are_rounded_once(device):
    a, b = torch.tensor([[256.0, 1.0]], dtype=BF16, device=device), torch.ones(2, 8, dtype=BF16, device=device)
    assert (tw.matmul(a, b, add=torch.ones(8, device=device)) == 258).all()  # 257 would round to 256, twice


def test_the_output_may_be_an_operand(device):
    a, b = integers(64, 64, device=device), integers(64, 64, device=device)
    tw.matmul(a.clone(), b, out=torch.empty_like(a))  # a remembered plan must notice the overlap too
    right = expected("dense", a, b, None, None, a)
    assert torch.equal(tw.matmul(a, b, out=a), right)


@pytest.mark.parametrize(("k", "tilings"), [(200, WHOLE), (2056, SPLIT)], ids=["whole", "split"])
def test_the_tiling_changes_no_bit(device, k, tilings):
    a, b = torch.randn(40, k, dtype=BF16, device=device), torch.randn(48, k, dtype=BF16, device=device).T
    one_row = tw.matmul(a[7:8], b, out_dtype=FP32)
    first = tw.matmul(a, b, out_dtype=FP32)
    torch.testing.assert_close(first.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-3)
    assert torch.equal(first[7:8], one_row)
    for tiling in tilings:
        with tiled(tiling):
            assert torch.equal(tw.matmul(a, b, out_dtype=FP32), first), tiling


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2112, 7168), (7168, 2048)])
def test_a_row_has_the_same_bits_in_any_batch(n, k):
    a, b = torch.randn(4099, k, dtype=BF16, device="cuda"), torch.randn(n, k, dtype=BF16, device="cuda").T
    whole = tw.matmul(a, b, out_dtype=FP32)
    for m in 1, 8, 9, 64, 100, 128, 300, 1000, 2048, 4096:
        assert torch.equal(tw.matmul(a[3 : 3 + m], b, out_dtype=FP32), whole[3 : 3 + m]), m
    for left, right in (a[:256].T.contiguous().T, b), (a[:256], b.contiguous()):
        assert torch.equal(tw.matmul(left, right, out_dtype=FP32), whole[:256])


@pytest.mark.gpu
def test_offsets_past_32_bits():
    a, b = torch.zeros(2**21 + 5, 2048, dtype=BF16, device="cuda"), integers(2048, 2048, device="cuda")
    a[-5:] = integers(5, 2048, device="cuda")
    out = tw.matmul(a, b)
    assert torch.equal(out[-5:], expected("dense", a[-5:], b, None, None, out[-5:]))
    assert not out[:5].any()


def test_plain_pytorch_serves_cpu_tensors():
    a, b = integers(5, 7), integers(7, 3)
    assert torch.equal(tw.matmul(a, b, add=torch.ones(3), out_dtype=FP32), a.float() @ b.float() + 1)
