"""The DeepGEMM drop-in's products, on our kernels and on plain PyTorch. Small integers make every sum exact."""

from itertools import accumulate

import pytest
import torch
from attention_oracle import ints

import tilewright as tw
from tilewright.compat import deep_gemm

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(params=["pytorch", "simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def anywhere(request):
    if request.param == "simulator":
        with tw.simulate():
            yield "cpu"
    else:
        yield "cuda" if request.param == "gpu" else "cpu"


@pytest.fixture(autouse=True)
def default_settings():
    yield
    deep_gemm.set_mk_alignment_for_contiguous_layout(128)
    deep_gemm.set_num_sms(0)
    deep_gemm.set_tc_util(0)
    deep_gemm.set_pdl(False)


def small(*shape, device="cpu", dtype=BF16):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def nans(*shape, device="cpu", dtype=BF16):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def product(a, b):
    return (a.double() @ b.double()).float()


def dense_function(library, layout, device):
    if library == "cublaslt" and device == "cuda":
        pytest.importorskip("nvmath.bindings.cublasLt")
    return getattr(deep_gemm, f"{library}_gemm_{layout}")


@pytest.mark.parametrize("library", ["bf16", "cublaslt"])
@pytest.mark.parametrize("layout", ["nt", "nn", "tn", "tt"])
@pytest.mark.parametrize("views", [False, True])
def test_dense_layouts(anywhere, library, layout, views):
    m, n, k = 24, 40, 72
    a, b, frame = small(m, k, device=anywhere), small(k, n, device=anywhere), nans(m + 2, n + 16, device=anywhere)
    d = frame[1:-1, 8:-8]
    named = [a.T if layout[0] == "t" else a, b.T if layout[1] == "t" else b]
    stored = [x.T.contiguous().T if views else x.contiguous() for x in named]
    assert dense_function(library, layout, anywhere)(*stored, d) is None
    assert torch.equal(d, product(a, b).to(BF16))
    assert frame.isnan().sum() == frame.numel() - d.numel()


@pytest.mark.parametrize("library", ["bf16", "cublaslt"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("addend", ["d", "a view of d", "separate"])
def test_dense_accumulates(anywhere, library, dtype, addend):
    a, b, c = small(9, 64, device=anywhere), small(16, 64, device=anywhere), small(9, 16, device=anywhere, dtype=dtype)
    d, before = torch.full_like(c, torch.nan) if addend == "separate" else c.clone(), c.clone()
    dense_function(library, "nt", anywhere)(a, b, d, {"d": d, "a view of d": d[:], "separate": c}[addend])
    assert torch.equal(d, (product(a, b.T) + before).to(dtype))
    assert torch.equal(c, before)


@pytest.mark.parametrize("library", ["bf16", "cublaslt"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (1, 7, 13), (5, 1, 3)])
def test_dense_edge_sizes(anywhere, library, m, n, k):
    a, b, d = small(m, k, device=anywhere), small(n, k, device=anywhere), nans(m, n, device=anywhere, dtype=FP32)
    function = dense_function(library, "nt", anywhere)
    function(a, b, d)
    function(a, b, d, c=d)
    assert torch.equal(d, 2 * product(a, b.T))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["bf16", "cublaslt"])
@pytest.mark.parametrize(("m", "n", "k"), [(256, 1076, 1152), (256, 1152, 1076), (576, 16, 7168)])
def test_dense_sizes_that_break_others(library, m, n, k):
    a, b, d = small(m, k, device="cuda"), small(n, k, device="cuda"), nans(m, n, device="cuda")
    dense_function(library, "nt", "cuda")(a, b, d)
    assert torch.equal(d, product(a, b.T).to(BF16))


def test_weights_that_want_gradients_are_taken_as_data(anywhere):
    a, b, d = small(8, 16, device=anywhere), small(8, 16, device=anywhere), nans(8, 8, device=anywhere)
    deep_gemm.bf16_gemm_nt(a, torch.nn.Parameter(b), d)
    assert torch.equal(d, product(a, b.T).to(BF16)) and not d.requires_grad


@pytest.mark.parametrize("prefix_sums", [False, True])
@pytest.mark.parametrize(("alignment", "order"), [(64, "nt"), (128, "nt"), (128, "nn"), (256, "nn")])
def test_m_contiguous(anywhere, prefix_sums, alignment, order):
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    sizes, n, k = [70, 0, alignment, 3], 24, 64
    starts = list(accumulate((deep_gemm.align(size, alignment) for size in sizes), initial=0))
    m = starts[-1] + alignment  # a last block of padding alone
    a, b, d = nans(m, k, device=anywhere), small(len(sizes), k, n, device=anywhere), nans(m, n, device=anywhere)
    labels, expected = ints([-1] * m, anywhere), torch.zeros(starts[-1], n, device=anywhere)
    a[: starts[-1]] = 0
    for group, size in enumerate(sizes):
        rows = slice(starts[group], starts[group] + size)
        a[rows], labels[rows] = small(size, k), group
        expected[rows] = product(a[rows], b[group])
    layout = ints([*map(sum, zip(starts, sizes, strict=False))], anywhere) if prefix_sums else labels
    function = getattr(deep_gemm, f"m_grouped_bf16_gemm_{order}_contiguous")
    weights = b.mT.contiguous() if order == "nt" else b
    function(a, weights, d, layout, use_psum_layout=prefix_sums, ensure_zero_padding=True)
    assert torch.equal(d[: starts[-1]], expected.to(BF16))


def test_masked(anywhere):
    counts, n, k = [5, 0, 80, 64], 24, 64
    a, b, d = nans(4, 80, k, device=anywhere), small(4, n, k, device=anywhere), nans(4, 80, n, device=anywhere)
    for group, count in enumerate(counts):
        a[group, :count] = small(count, k)
    deep_gemm.bf16_m_grouped_gemm_nt_masked(a, b, d, ints(counts, anywhere), 40)
    for group, count in enumerate(counts):
        assert torch.equal(d[group, :count], product(a[group, :count], b[group].T).to(BF16))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 8), (128, 0, 8), (128, 8, 0)])
def test_m_grouped_with_an_empty_dimension(anywhere, m, n, k):
    a, b, d = small(m, k, device=anywhere), small(1, n, k, device=anywhere), nans(3, m, n, device=anywhere)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d[0], ints([0] * m, anywhere))
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d[1], ints([m], anywhere), "nk", True, 128)
    deep_gemm.m_grouped_bf16_gemm_nt_masked(a[None], b, d[2:], ints([m], anywhere), 1)
    assert torch.equal(d, torch.zeros_like(d))


@pytest.mark.parametrize("names", [("ks", "ks_tensor"), ("ks_cpu", "grouped_layout")])
@pytest.mark.parametrize("in_place", [False, True])
def test_k_grouped(anywhere, names, in_place):
    ks, m, n = [128, 0, 256], 24, 40
    a, b = small(384, m, device=anywhere), small(384, n, device=anywhere)
    c = small(3, m, n, device=anywhere, dtype=FP32)
    expected = c + torch.stack([product(x.T, y) for x, y in zip(a.split(ks), b.split(ks), strict=True)])
    d = c if in_place else torch.full_like(c, torch.nan)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, c=c, **{names[0]: ks, names[1]: ints(ks, anywhere)})
    assert torch.equal(d, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("ks", "m", "n"), [([384, 256], 1408, 1408), ([128, 256], 192, 3072)])
def test_k_grouped_with_an_odd_tile_count(ks, m, n):
    a, b, d = small(sum(ks), m, device="cuda"), small(sum(ks), n, device="cuda"), torch.zeros(2, m, n, device="cuda")
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, b, d, ks, ints(ks, "cuda"), d)
    assert torch.equal(d, torch.stack([product(x.T, y) for x, y in zip(a.split(ks), b.split(ks), strict=True)]))


def valid_call(kind):
    """A function and good arguments for it."""
    a, b, d, total = small(128, 16), small(2, 8, 16), nans(128, 8), torch.zeros(2, 16, 16)
    return {
        "dense": (deep_gemm.bf16_gemm_nt, {"a": a, "b": b[0], "d": d}),
        "cublaslt": (deep_gemm.cublaslt_gemm_nt, {"a": a, "b": b[0], "d": d}),
        "contiguous": (
            deep_gemm.m_grouped_bf16_gemm_nt_contiguous,
            {"a": a, "b": b, "d": d, "grouped_layout": ints([0] * 128)},
        ),
        "masked": (
            deep_gemm.m_grouped_bf16_gemm_nt_masked,
            {"a": a.view(2, 64, 16), "b": b, "d": d.view(2, 64, 8), "masked_m": ints([3, 4]), "expected_m": 4},
        ),
        "k_grouped": (
            deep_gemm.k_grouped_bf16_gemm_tn_contiguous,
            {"a": a, "b": a, "d": total, "ks": [128, 0], "ks_tensor": ints([128, 0]), "c": total},
        ),
    }[kind]


@pytest.mark.parametrize("kind", ["dense", "contiguous", "masked", "k_grouped"])
def test_a_call_launches_one_kernel_that_upstream_can_find_by_name(kind):
    function, arguments = valid_call(kind)
    with tw.simulate() as simulation:
        function(**arguments)
    assert ["bf16_gemm" in name[:100] for name in simulation.launches] == [True]


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("dense", "a", small(128, 16, dtype=torch.float16)),
        ("dense", "a", (small(128, 16), small(128, 1))),
        ("dense", "a", small(128, 32)[:, ::2]),
        ("dense", "b", small(8, 24)),
        ("dense", "b", small(1, 8, 16)),
        ("dense", "d", small(8, 128).T),
        ("dense", "d", small(128, 9)),
        ("dense", "d", small(128, 8, dtype=torch.float16)),
        ("dense", "d", small(128, 8).to("meta")),
        ("dense", "c", small(128, 8, dtype=FP32)),
        ("dense", "c", small(1, 8)),
        ("cublaslt", "b", small(8, 16).to("meta")),
        ("contiguous", "a", small(16, 128).T),
        ("contiguous", "d", small(128, 8, dtype=FP32)),
        ("contiguous", "grouped_layout", ints([0, 1])),
        ("contiguous", "grouped_layout", ints([0] * 128).long()),
        ("contiguous", "grouped_layout", ints([0] * 256)[::2]),
        ("contiguous", "expected_m_for_psum_layout", 64),
        ("masked", "b", small(3, 8, 16)),
        ("masked", "masked_m", [3, 4]),
        ("masked", "masked_m", ints([3, 4]).to("meta")),
        ("masked", "expected_m", 0),
        ("k_grouped", "ks", [128, 128]),
        ("k_grouped", "ks", [64, 64]),
        ("k_grouped", "ks", [256, -128]),
        ("k_grouped", "ks_tensor", None),
        ("k_grouped", "c", None),
    ],
)
def test_a_bad_argument_is_named_before_any_launch(kind, name, value):
    function, arguments = valid_call(kind)
    with tw.simulate() as simulation, pytest.raises(RuntimeError, match=f"^{name} "):
        function(**arguments | {name: value})
    assert simulation.launches == []


def test_what_is_not_offered_says_so():
    function, arguments = valid_call("k_grouped")
    with pytest.raises(RuntimeError, match=r"use_psum_layout.* is not offered"):
        function(**arguments, use_psum_layout=True)
    with pytest.raises(AttributeError, match=r"deep_gemm\.tf32_hc_prenorm_gemm is not offered"):
        deep_gemm.tf32_hc_prenorm_gemm()


def test_settings():
    with tw.simulate(sms=6):
        assert (deep_gemm.get_num_sms(), deep_gemm.get_tc_util(), deep_gemm.get_pdl()) == (6, 100, False)
        deep_gemm.set_num_sms(2)
        deep_gemm.set_tc_util(80)
        deep_gemm.set_pdl(True)
        deep_gemm.set_block_size_multiple_of((8, 16))
        deep_gemm.set_ignore_compile_dims(True)
        assert (deep_gemm.get_num_sms(), deep_gemm.get_tc_util(), deep_gemm.get_pdl()) == (2, 80, True)
        for setter, value in ("num_sms", 7), ("num_sms", -1), ("tc_util", 101), ("block_size_multiple_of", 0):
            with pytest.raises(RuntimeError, match="must be an integer from"):
                getattr(deep_gemm, f"set_{setter}")(value)
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    assert deep_gemm.get_m_alignment_for_contiguous_layout() == deep_gemm.get_k_alignment_for_contiguous_layout() == 64
    assert deep_gemm.get_theoretical_mk_alignment_for_contiguous_layout(20) == 128


@pytest.mark.parametrize("sms", [1, 3])
def test_products_are_right_on_few_sms_with_dependent_launch(device, sms):
    deep_gemm.set_num_sms(sms)
    deep_gemm.set_pdl(True)
    a, b, d = small(300, 64, device=device), small(64, 64, device=device), nans(2, 300, 64, device=device)
    deep_gemm.bf16_gemm_nt(a, b, d[0])
    deep_gemm.bf16_gemm_nt(d[0], b, d[1])
    assert torch.equal(d[1], product(product(a, b.T).to(BF16), b.T).to(BF16))


@pytest.mark.parametrize("last", [(100,), (True,), (False, None), (True, 100)])
def test_both_releases_orders_of_arguments(last):
    a, b, d = small(128, 16), small(1, 8, 16), nans(128, 8)
    deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, b, d, ints([128]), "nk", True, *last)
    assert torch.equal(d, product(a, b[0].T).to(BF16))


def test_k_groups_follow_the_alignment(anywhere):
    deep_gemm.set_mk_alignment_for_contiguous_layout(64)
    ks, a, d = [192, 64], small(256, 16, device=anywhere), torch.zeros(2, 16, 16, device=anywhere)
    deep_gemm.k_grouped_bf16_gemm_tn_contiguous(a, a, d, ks, ints(ks, anywhere), d)
    assert torch.equal(d, torch.stack([product(x.T, x) for x in a.split(ks)]))
