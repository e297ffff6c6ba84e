"""The DeepGEMM drop-in's FP8 products, einsum and layouts of scales, against float64."""

import pytest
import torch
from fp8_problems import assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP32, integers

from tilewright.compat import deep_gemm


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """These calls only translate arguments, so on a CPU plain PyTorch serves."""
    return request.param


def operand(device, *shape, rows=1):
    """A pair, and what it stands for."""
    *outer, m, k = shape
    pair = values(*shape, device=device), scales(*outer, -(-m // rows), blocks(k), device=device, exponent=-9)
    return pair, dequantized(*pair)


def turned(pair):
    return [x.mT for x in pair]


def nans(device, *shape, dtype=BF16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def ints(device, *numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("recipe", [{}, {"recipe": (1, 1, 128)}, {"recipe_a": (1, 128), "recipe_b": (1, 128)}])
def test_dense(place, layout, recipe):
    (a, left), (b, right) = operand(place, 9, 272), operand(place, 136, 272, rows=1 if recipe else 128)
    c, d = torch.randn(9, 136, device=place), nans(place, 9, 136, dtype=FP32)
    a, b = turned(a) if layout[0] == "t" else a, turned(b) if layout[1] == "n" else b
    getattr(deep_gemm, f"fp8_gemm_{layout}")(a, b, d, c, **recipe)
    assert_product(d, left, right.T, c.double())


@pytest.mark.parametrize("prefix_sums", [False, True])
def test_contiguous_groups_ignore_their_padding(device, prefix_sums):
    (a, left), (b, right) = operand(device, 256, 144), operand(device, 3, 24, 144, rows=128)
    a[0].view(torch.uint8)[5:100], a[1][5:100], a[0].view(torch.uint8)[100:128] = 127, torch.nan, 0
    layout = ints(device, 5, 128, 256) if prefix_sums else ints(device, *[0] * 5, *[-1] * 123, *[2] * 128)
    d = nans(device, 256, 24)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, d, layout, use_psum_layout=prefix_sums)
    assert_product(d[:5], left[:5], right[0].T)
    assert_product(d[128:], left[128:], right[2].T)
    assert not d[100:128].any()


def test_masked(place):
    (a, left), (b, right) = operand(place, 2, 8, 144), operand(place, 2, 136, 144, rows=128)
    d = nans(place, 2, 8, 136)
    deep_gemm.fp8_m_grouped_gemm_nt_masked(a, b, d, ints(place, 0, 3), 2)
    assert_product(d[1, :3], left[1, :3], right[1].T)


def test_groups_along_k(place):
    ks = [256, 0, 128]
    a, b = ([operand(place, rows, k) for k in ks] for rows in (12, 16))
    flat = [
        (
            torch.cat([x.view(torch.uint8).flatten() for (x, _), _ in parts]).view(torch.float8_e4m3fn),
            torch.cat([scale for (_, scale), _ in parts], 1),
        )
        for parts in (a, b)
    ]
    d = torch.ones(3, 12, 16, device=place)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(*flat, d, ks, ints(place, *ks), d)
    for out, (_, left), (_, right) in zip(d, a, b, strict=True):
        assert_product(out, left, right.T, 1.0)


@pytest.mark.parametrize(("first", "gap", "last"), [(128, 64, 128), (72, 8, 24)])
def test_skip_head_mid(place, first, gap, last):
    (a, left), (b, right) = operand(place, 5, 256), operand(place, 2 * (first + last), 256, rows=128)
    d = nans(place, 5, 2 * (first + gap + last))
    deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, d, (first, gap, last))
    head, skipped, tail = d.view(5, 2, -1).split([first, gap, last], 2)
    assert skipped.isnan().all()
    assert_product(torch.cat([head, tail], 2).flatten(1), left, right.T)


def test_fp8_einsum(place):
    (a, left), (b, right) = operand(place, 5, 3, 256), operand(place, 3, 136, 256, rows=128)
    d = nans(place, 5, 3, 136)
    deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, d)
    assert_product(d.transpose(0, 1), left.transpose(0, 1), right.mT)


@pytest.mark.parametrize(
    ("expr", "a_shape"), [("bhr,hdr->bhd", (5, 3, 24)), ("bhd,hdr->bhr", (5, 3, 16)), ("bmk,bnk->mn", (3, 8, 24))]
)
def test_einsum(place, expr, a_shape):
    a, b = integers(*a_shape, device=place), integers(3, 16, 24, device=place, padding=8)
    exact = torch.einsum(expr, a.double(), b.double())
    d = nans(place, *exact.shape)
    deep_gemm.einsum(expr, a, b, d)
    assert torch.equal(d, exact.to(BF16))


def test_a_sum_over_more_matrices_than_parts(device, monkeypatch):
    monkeypatch.setattr("tilewright._ops.gemm.api.batch_parts", lambda *_: 4)  # of 2, 2, 1 and no matrices
    a, b, d = integers(5, 8, 136, device=device), integers(5, 16, 136, device=device), torch.ones(8, 16, device=device)
    deep_gemm.einsum("bmk,bnk->mn", a, b, d, c=d)
    assert torch.equal(d.double(), (a.double() @ b.double().mT).sum(0) + 1)


def test_scales_by_column():
    rows, by_block = torch.rand(2, 5, 3), torch.rand(2, 3)
    laid = deep_gemm.transform_sf_into_required_layout(rows, 5, 300, (1, 128, 128), num_groups=2, is_sfa=True)
    assert (torch.equal(laid, rows), laid.stride()) == (True, (24, 1, 8))
    assert deep_gemm.transform_sf_into_required_layout(by_block, 130, 300, (1, 128, 128), is_sfa=False) is by_block


def check_packed_exponents(device):
    powers = torch.tensor([[1.0, 2.0, 0.5, 4.0, 8.0]] * 3, device=device)
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers)
    assert (packed.tolist(), packed.stride()) == ([[0x817E807F - 2**32, 0x82]] * 3, (1, 4))
    ks = [128, 0, 512]
    packed = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(powers.T, ints(device, *ks), ks)
    assert packed.tolist() == [[0x7F] * 3, [0x82817E80 - 2**32] * 3]


def test_packed_exponents(device):
    check_packed_exponents(device)


def test_packed_exponents_in_plain_pytorch():
    check_packed_exponents("cpu")


@pytest.mark.parametrize("packed", [False, True])
def test_fp4_comes_back(packed):
    x = torch.tensor([[6.0, -0.5, 0.0, 1.5, -24.0, 4.0]])
    codes, scale = deep_gemm.per_token_cast_to_fp4(x, True, 4, packed)
    assert torch.equal(deep_gemm.utils.math.cast_back_from_fp4(codes, scale, 4, packed), x)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (r"a\[1\]", {"a": (values(4, 256), torch.ones(4, 3))}),
        (r"a\[1\]", {"a": (values(4, 256), torch.ones(4, 2, dtype=torch.int32))}),
        (r"b\[1\]", {"recipe": (1, 1, 128)}),
        ("a", {"a": values(4, 256)}),
        ("recipe", {"recipe_a": (1, 128)}),
        ("d", {"d": torch.ones(4, 9)}),
    ],
)
def test_a_wrong_argument_is_named(name, change):
    right = {"a": operand("cpu", 4, 256)[0], "b": operand("cpu", 8, 256, rows=128)[0], "d": torch.ones(4, 8)}
    with pytest.raises(RuntimeError, match=rf"^{name} "):
        deep_gemm.fp8_gemm_nt(**right | change)


def test_a_result_of_groups_along_k_may_overlap_the_addend(place):
    ones = torch.ones(2 * 8 * 128, device=place).to(torch.float8_e4m3fn), torch.ones(8, 2, device=place)
    both = torch.arange(3.0, device=place).view(3, 1, 1).repeat(1, 8, 8)
    deep_gemm.k_grouped_fp8_gemm_nt_contiguous(ones, ones, both[1:], [128, 128], ints(place, 128, 128), both[:2])
    assert both[:, 0, 0].tolist() == [0, 128, 129]


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_cast_keeps_a_nan_in_its_element(place, needs_gradient):
    x = torch.full((1, 128), 448.0, device=place)
    x[0, 5] = torch.nan
    codes, scale = deep_gemm.per_token_cast_to_fp8(x.requires_grad_(needs_gradient), False)
    assert (scale.item(), codes.float().isnan().nonzero().tolist()) == (pytest.approx(1), [[0, 5]])
