import pytest
import torch
from fp8_problems import E4M3, assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP16, FP32, Guarded, tiled
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._kernels.gemm.config import Tiling

WHOLE = [
    Tiling(1, 64, 16, 512),
    Tiling(3, 64, 48, 128),
    Tiling(2, 64, 176, 128, "a", out_panels=3),
    Tiling(2, 64, 256, 128, "b"),
    Tiling(2, 128, 96, 128),
]
SPLIT = [
    Tiling(1, 64, 16, 256, cluster_split_k=True),
    Tiling(2, 64, 48, 128, cluster_split_k=True),
    Tiling(2, 64, 64, 256),
]
# The shapes of a's and of b's scales, from m, n and the blocks of k.
RECIPES = {
    "blocks": lambda m, n, runs: ((m, runs), (runs, blocks(n))),
    "runs": lambda m, n, runs: ((m, runs), (runs, n)),
    "lines": lambda m, n, runs: ((m, 1), (1, n)),
    "tensors": lambda m, n, runs: ((1, 1), (1, 1)),
}


class Problem:
    def __init__(
        self, device, m, n, k, recipe="blocks", a_stack=(), b_stack=(), exponents=(-9, -9), turned=(0, 1, 0, 0)
    ):
        a_shape, b_shape = RECIPES[recipe](m, n, blocks(k))
        self.a = values(*a_stack, m, k, device=device, transposed=turned[0])
        self.b = values(*b_stack, k, n, device=device, transposed=turned[1])
        self.a_scale = scales(*a_stack, *a_shape, device=device, exponent=exponents[0], transposed=turned[2])
        self.b_scale = scales(*b_stack, *b_shape, device=device, exponent=exponents[1], transposed=turned[3])
        self.left, self.right = dequantized(self.a, self.a_scale), dequantized(self.b, self.b_scale)

    def run(self, function=tw.matmul, *arguments, **options):
        return function(self.a, self.b, *arguments, a_scale=self.a_scale, b_scale=self.b_scale, **options)


def in_ci(*cases, slow=()):
    """The `slow` cases run too on a GPU, and under `make test-all`."""
    return [*cases, *(pytest.param(*case, marks=pytest.mark.slow) for case in slow)]


@pytest.mark.parametrize(
    ("tiling", "recipe"),
    in_ci(
        (WHOLE[1], "runs"),
        (WHOLE[2], "blocks"),
        slow=[*((WHOLE[i], "blocks") for i in (0, 1, 3, 4)), *((WHOLE[i], "runs") for i in (0, 4))],
    ),
    ids=str,
)
def test_each_kind_of_tiling_handles_ragged_edges(device, tiling, recipe):
    m, n = tiling.block_m * tiling.cluster_m + 8, max(tiling.block_n * tiling.cluster_n, 128) + 24
    problem, out = Problem(device, m, n, 650, recipe), Guarded((m, n), FP32, device)
    with tiled(tiling):
        problem.run(out=out.view)
    assert_product(out.view, problem.left, problem.right)
    out.check(out.view.clone())


@settings(max_examples=40 if torch.cuda.is_available() else 8)
@given(st.data())
def test_any_sizes_scales_and_strides(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    m, n, k = draw(70, 1, 9, 130, 0), draw(136, 1, 24, 261, 0), draw(272, 1, 128, 129, 0)
    dtype, kind = draw(FP32, BF16, FP16), draw("none", "row", "out")
    total = -18 if dtype == FP16 else draw(-18, -110, 90)
    of_a = total // 2 + draw(0, 60, -60)
    turned = [draw(False, True) for _ in range(4)]
    problem = Problem(device, m, n, k, draw(*RECIPES), exponents=(of_a, total - of_a), turned=turned)
    out = Guarded((m, n), dtype, device, margin=draw(8, 1))
    bias = torch.randn(n, device=device) * 2.0 ** (total + 12)
    add = {"none": None, "row": bias, "out": out.view}[kind]
    before = 0.0 if add is None else (out.view.copy_(bias) if kind == "out" else add).double().clone()
    assert problem.run(add=add, out=out.view) is out.view
    assert_product(out.view, problem.left, problem.right, before)
    out.check(out.view.clone())


@pytest.mark.parametrize(
    ("k", "tilings", "recipe"),
    in_ci(
        (4368, SPLIT[:1], "blocks"),
        slow=[(700, WHOLE, "blocks"), (700, WHOLE, "lines"), (4368, SPLIT, "blocks"), (4368, SPLIT, "lines")],
    ),
)
def test_the_tiling_changes_no_bit(device, k, tilings, recipe):
    problem = Problem(device, 20, 32, k, recipe)
    first = problem.run(out_dtype=FP32)
    assert_product(first, problem.left, problem.right)
    one_row = tw.matmul(
        problem.a[7:8], problem.b, a_scale=problem.a_scale[7:8], b_scale=problem.b_scale, out_dtype=FP32
    )
    assert torch.equal(first[7:8], one_row)
    for tiling in tilings:
        with tiled(tiling):
            assert torch.equal(problem.run(out_dtype=FP32), first), tiling


def test_column_scales_apply_before_an_addition_in_place_under_split_k(device):
    problem, out = Problem(device, 4, 16, 4096, "lines"), torch.ones(4, 16, device=device)
    with tiled(SPLIT[0]):
        problem.run(add=out, out=out)
    assert_product(out, problem.left, problem.right, 1.0)


@pytest.mark.parametrize("recipe", in_ci("blocks", slow=[["runs"], ["lines"], ["tensors"]]))
def test_groups_of_any_size(device, recipe):
    problem, ends = Problem(device, 150, 136, 200, recipe, b_stack=(4,)), [7, 7, 141, -3]
    problem.a.view(torch.uint8)[141:] = 127  # NaN, in the rows that no group takes
    if recipe != "tensors":
        problem.a_scale[141:] = torch.nan
    out = problem.run(tw.grouped_matmul, torch.tensor(ends, dtype=torch.int32, device=device))
    assert_product(out[:7], problem.left[:7], problem.right[0])
    assert_product(out[7:141], problem.left[7:141], problem.right[2])
    assert (out.dtype, out[141:].any()) == (BF16, False)


@pytest.mark.parametrize("tiling", in_ci(Tiling(2, 64, 128, 128, "a"), slow=[[Tiling(1, 64, 64, 256)]]), ids=str)
def test_rows_past_a_count_have_no_effect_and_are_not_written(device, tiling):
    problem, counts = Problem(device, 140, 136, 656, a_stack=(4,), b_stack=(4,)), [3, 0, 999, 70]
    for group, count in enumerate(counts):
        problem.a.view(torch.uint8)[group, count:], problem.a_scale[group, count:] = 127, torch.nan
    out = torch.full((4, 140, 136), 5.0, dtype=BF16, device=device)
    with tiled(tiling):
        problem.run(tw.masked_matmul, torch.tensor(counts, dtype=torch.int32, device=device), out=out)
    for group, count in enumerate(counts):
        assert_product(out[group, :count], problem.left[group, :count], problem.right[group])
        assert (out[group, count:] == 5).all()


@pytest.mark.parametrize(("a_stack", "b_stack"), [((3,), (3,)), ((), (2,)), ((2, 3), ()), ((2, 1), (2,))])
@pytest.mark.parametrize("recipe", in_ci("blocks", slow=[["lines"]]))
def test_scales_follow_their_operands_leading_axes(device, a_stack, b_stack, recipe):
    problem = Problem(device, 9, 136, 144, recipe, a_stack, b_stack)
    assert_product(problem.run(), problem.left, problem.right)


@pytest.mark.parametrize("recipe", RECIPES)
def test_plain_pytorch_serves_cpu_tensors(recipe):
    problem = Problem("cpu", 5, 130, 200, recipe, (2,), (2,))
    assert_product(problem.run(out_dtype=FP32), problem.left, problem.right)
    masked = problem.run(tw.masked_matmul, torch.tensor([0, 3], dtype=torch.int32))
    assert_product(masked[1, :3], problem.left[1, :3], problem.right[1])


def test_a_scale_for_the_whole_tensor_needs_no_axes(device):
    a, b, half = values(3, 32, device=device), values(32, 8, device=device), torch.tensor(0.5, device=device)
    assert_product(tw.matmul(a, b, a_scale=half, b_scale=half[None]), a.double() / 2, b.double() / 2)


def test_scales_are_read_where_they_lie():
    problem = Problem("cpu", 9, 136, 256, turned=(0, 1, 1, 1))
    with tw.simulate() as simulation:
        problem.run()
    assert len(simulation.launches) == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("a_scale", None),
        ("a_scale", 1.0),
        ("a_scale", torch.ones(2)),
        ("a_scale", torch.ones(2, 3)),
        ("a_scale", torch.ones(2, 2, dtype=BF16)),
        ("b_scale", torch.ones(3, 2)),
        ("b_scale", torch.ones(2, 3, device="meta")),
        ("b", torch.zeros(256, 300, dtype=BF16)),
        ("out_dtype", E4M3),
    ],
)
def test_a_wrong_argument_is_named_before_any_launch(name, value):
    right = {"a": values(2, 256), "b": values(256, 300), "a_scale": torch.ones(2, 2), "b_scale": torch.ones(2, 3)}
    tw.matmul(**right)
    with tw.simulate() as simulation, pytest.raises(RuntimeError, match=rf"^{name}\b"):
        tw.matmul(**right | {name: value})
    assert not simulation.launches


def test_what_is_not_offered_is_refused():
    x, one = torch.zeros(8, 8, dtype=BF16), torch.ones(1, 1)
    with pytest.raises(RuntimeError, match=r"^b_scale is only for"):
        tw.matmul(x, x, b_scale=one)
    with pytest.raises(RuntimeError, match="groups along k"):
        tw.grouped_matmul(x.to(E4M3), x.to(E4M3), torch.tensor([8], dtype=torch.int32), a_scale=one, b_scale=one)


@pytest.mark.gpu
@pytest.mark.parametrize(("n", "k"), [(576, 7168), (2112, 7168), (7168, 2048)])
@pytest.mark.parametrize("recipe", ["blocks", "runs", "lines"])
def test_a_row_has_the_same_bits_in_any_batch(n, k, recipe):
    problem = Problem("cuda", 4099, n, k, recipe)
    whole = problem.run(out_dtype=FP32)
    assert_product(whole, problem.left, problem.right)
    for m in 1, 8, 9, 64, 128, 300, 1000, 4096:
        a, a_scale = problem.a[3 : 3 + m], problem.a_scale[3 : 3 + m]
        part = tw.matmul(a, problem.b, a_scale=a_scale, b_scale=problem.b_scale, out_dtype=FP32)
        assert torch.equal(part, whole[3 : 3 + m]), m


def test_opposite_scales_of_one_run_cancel_before_they_overflow(device):
    a = torch.full((8, 128), 448.0, device=device).to(E4M3)
    a_scale, b_scale = torch.full((8, 1), 2.0**110, device=device), torch.full((1, 8), 2.0**-110, device=device)
    assert (tw.matmul(a, a.T, a_scale=a_scale, b_scale=b_scale, out_dtype=FP32) == 128 * 448**2).all()


def test_scales_by_column_while_the_stages_wrap_in_a_cluster():
    a, b, a_scale, b_scale = values(128, 1024), values(1024, 256, transposed=True), scales(128, 8), scales(8, 256)
    with tw.simulate(sms=2):
        out = tw.matmul(a, b, a_scale=a_scale, b_scale=b_scale, out_dtype=FP32)
    assert_product(out, dequantized(a, a_scale), dequantized(b, b_scale))
