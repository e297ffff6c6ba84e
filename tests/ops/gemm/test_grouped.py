import pytest
import torch
from gemm_problems import BF16, FP16, FP32, Guarded, expected, integers, tiled
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright._kernels.gemm.config import Tiling
from tilewright._ops.gemm.api import aligned_grouped_matmul

ANY_INT32 = st.one_of(st.integers(0, 150), st.sampled_from([-1, -(2**31), 2**31 - 1, 64, 128]))
TILINGS = [Tiling(1, 64, 64, 128), Tiling(2, 64, 64, 64, "a"), Tiling(2, 128, 128, 64, ping_pong=True)]


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def test_the_reference_cuts_as_documented():
    a, b, ends = integers(6, 4), integers(3, 4, 2), ints([2, 1, 5], "cpu")
    rows = torch.cat([a[:2] @ b[0], a[2:5] @ b[2], torch.zeros(1, 2, dtype=BF16)])
    assert torch.equal(tw.grouped_matmul(a, b, ends), rows)
    depths = torch.stack([a[:, :2] @ b[0, :2], torch.zeros(6, 2, dtype=BF16), a[:, 2:] @ b[0, 2:]])
    assert torch.equal(tw.grouped_matmul(a, b[0], ends), depths)


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@settings(max_examples=5)
@given(st.lists(ANY_INT32, min_size=1, max_size=4), st.booleans())
def test_groups_of_rows_whatever_the_ends(device, tiling, ends, adds):
    a, b = integers(140, 72, device=device), integers(len(ends), 72, 88, device=device, transposed=adds)
    a[max(0, *ends) :] = torch.nan  # no group takes these
    add, ends = integers(1, 88, device=device) if adds else None, ints(ends, device)
    out = Guarded((140, 88), BF16, device)
    with tiled(tiling):
        tw.grouped_matmul(a, b, ends, add=add, out=out.view)
    out.check(expected("ends", a, b, ends, add, out.view))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_tile_that_accumulates_reads_no_row_of_the_next_group(device, dtype):
    a, b = integers(140, 72, device=device), integers(3, 72, 88, device=device)
    out, ends = Guarded((140, 88), dtype, device), ints([8, 75, 140], device)
    right = expected("ends", a, b, ends, out.view.copy_(integers(140, 88, device=device)), out.view)
    tw.grouped_matmul(a, b, ends, add=out.view, out=out.view)
    out.check(right)


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@settings(max_examples=4)
@given(st.lists(ANY_INT32, min_size=1, max_size=3), st.booleans())
def test_groups_along_k_whatever_the_ends(device, tiling, ends, accumulates):
    a, b = integers(72, 140, dtype=FP16, device=device, transposed=True), integers(140, 88, dtype=FP16, device=device)
    b[max(0, *ends) :] = torch.nan
    out, ends = Guarded((len(ends), 72, 88), FP32, device), ints(ends, device)
    add = out.view.fill_(2) if accumulates else None
    right = expected("depth_ends", a, b, ends, add, out.view)
    with tiled(tiling):
        tw.grouped_matmul(a, b, ends, add=add, out=out.view)
    out.check(right)


@pytest.mark.parametrize("tiling", TILINGS, ids=str)
@settings(max_examples=4)
@given(st.lists(ANY_INT32, min_size=1, max_size=3))
def test_masked_rows_whatever_the_counts(device, tiling, counts):
    a, b = integers(len(counts), 140, 72, device=device), integers(len(counts), 72, 88, device=device, transposed=True)
    for matrix, count in zip(a, counts, strict=True):
        matrix[max(count, 0) :] = torch.nan
    out, counts = Guarded((len(a), 140, 88), BF16, device), ints(counts, device)
    with tiled(tiling):
        tw.masked_matmul(a, b, counts, out=out.view)
    out.check(expected("counts", a, b, counts, None, out.view))


@pytest.mark.parametrize(
    "tiling", [Tiling(1, 64, 64), Tiling(2, 64, 64, 64, "b"), Tiling(2, 128, 128, 64, "b", True)], ids=str
)
def test_neighbouring_blocks_with_any_labels(device, tiling):
    labels = ints([1, 1, 0, 2, -1, 2, 1, 7, -1, -1, 2], device).repeat_interleave(128)
    labels.view(-1, 128)[:, 3:] = -1  # padding that shares a block with real rows is written too
    a, b = integers(len(labels), 72, device=device), integers(3, 72, 40, device=device, transposed=True)
    out = Guarded((len(a), 40), BF16, device)
    with tiled(tiling):
        aligned_grouped_matmul(a, b, labels, out.view, alignment=128, labels=True)
    out.check(expected("labels", a, b, labels, None, out.view, alignment=128))


@pytest.mark.parametrize(("groups", "m", "n", "k"), [(2, 37, 13, 21), (2, 0, 8, 8), (2, 9, 8, 0), (0, 5, 8, 8)])
def test_odd_and_empty_sizes(device, groups, m, n, k):
    a, b = integers(groups + 1, m, k, device=device), integers(groups + 1, k, n, device=device)
    sizes = ints([5, 19][:groups], device)
    for form, left, right in ("ends", a[0], b[1:]), ("depth_ends", a[0], b[0]), ("counts", a[1:], b[1:]):
        shape = (m, n) if form == "ends" else (groups, m, n)
        out = Guarded(shape, BF16, device, margin=1)
        (tw.masked_matmul if form == "counts" else tw.grouped_matmul)(left, right, sizes, out=out.view)
        out.check(expected(form, left, right, sizes, None, out.view))


def test_a_grouped_row_has_the_same_bits_wherever_it_lies(device):
    a, b = torch.randn(90, 136, dtype=BF16, device=device), torch.randn(1, 136, 72, dtype=BF16, device=device)
    alone = tw.grouped_matmul(a[70:71], b, ints([1], device), out_dtype=FP32)
    among = tw.grouped_matmul(a, b.repeat(3, 1, 1), ints([3, 69, 90], device), out_dtype=FP32)
    assert torch.equal(among[70:71], alone)


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_group_sizes():
    a, b = integers(4, 700, 520, device="cuda"), integers(4, 520, 264, device="cuda")
    sizes = ints([0] * 4, "cuda")
    cases = [("ends", a[0], b), ("depth_ends", a[0].T.contiguous().T, b[0]), ("counts", a, b)]

    def products():
        return [(tw.masked_matmul if form == "counts" else tw.grouped_matmul)(x, y, sizes) for form, x, y in cases]

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = products()
    for new in [100, 101, 400, 700], [0, 0, 513, 520], [700, 3, -5, 9999]:
        sizes.copy_(ints(new, "cuda"))
        for result in results:
            result.fill_(torch.nan)
        graph.replay()
        for (form, x, y), result in zip(cases, results, strict=True):
            torch.testing.assert_close(
                result, expected(form, x, y, sizes, None, result), rtol=0, atol=0, equal_nan=True
            )


@pytest.mark.gpu
def test_weights_past_32_bit_offsets():
    a, b = integers(70, 4096, device="cuda"), torch.zeros(80, 14336, 4096, dtype=BF16, device="cuda")
    b[-1] = torch.randint(-3, 4, b.shape[1:], device="cuda")
    out = tw.grouped_matmul(a, b.mT, ints([0] * 79 + [70], "cuda"))
    assert torch.equal(out, expected("dense", a, b[-1].T, None, None, out))
