"""Tiles that pass from one block to another keep the bits of whole ones."""

from contextlib import contextmanager

import pytest
import torch
from fp8_problems import assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP32, Guarded, expected, integers, tiled
from sampling import slow

import tilewright as tw
from tilewright._kernels.gemm.config import Tiling
from tilewright._ops import counters
from tilewright._ops.gemm.api import aligned_grouped_matmul
from tilewright._ops.gemm.torch_ops import gemm_op
from tilewright._ops.plan import LaunchOptions

PLAIN = Tiling(2, 64, 32)
MULTICAST = Tiling(3, 64, 32, multicast="a")
PING_PONG = Tiling(2, 128, 32, ping_pong=True)


@contextmanager
def streaming(tiling, device, sms=4):
    """Fails unless some sums were handed over, and the flags were left zero."""
    scratch, allocate = [], torch.empty_strided

    def noting(shape, *arguments, **options):
        tensor = allocate(shape, *arguments, **options)
        if len(shape) == 4 and not tensor.is_meta:
            scratch.append(tensor.fill_(torch.nan))
        return tensor

    with tiled(tiling._replace(stream_k=True)), pytest.MonkeyPatch.context() as patches:
        patches.setattr(gemm_op, "options", LaunchOptions(sm_limit=sms))
        patches.setattr(torch, "empty_strided", noting)
        yield
    assert any(sums.isfinite().any() for sums in scratch)
    assert not counters.counters(device).any()


@pytest.mark.parametrize(
    ("tiling", "m", "n", "k"),
    [
        (PLAIN, 130, 72, 600),
        (MULTICAST, 70, 136, 520),
        (PING_PONG, 9, 264, 456),
        pytest.param(PLAIN, 9, 136, 2056, id="k in four parts"),
        slow(Tiling(2, 128, 208, multicast="b"), 1030, 208, 1000),
        slow(Tiling(2, 128, 192, multicast="b", ping_pong=True), 1030, 192, 1000),
    ],
    ids=str,
)
def test_16_bit_products(device, tiling, m, n, k):
    a, b = torch.randn(m, k, dtype=BF16, device=device), torch.randn(n, k, dtype=BF16, device=device).T
    with streaming(tiling, device):
        streamed = tw.matmul(a, b, out_dtype=FP32)
    torch.testing.assert_close(streamed.double(), a.double() @ b.double(), rtol=1e-4, atol=1e-3)
    with tiled(tiling):
        assert torch.equal(tw.matmul(a, b, out_dtype=FP32), streamed)


def test_what_is_added_is_added_once(device):
    a, b, out = integers(9, 520, device=device), integers(520, 136, device=device), Guarded((9, 136), FP32, device)
    right = expected("dense", a, b, None, out.view.fill_(2), out.view)
    with streaming(PLAIN, device):
        tw.matmul(a, b, add=out.view, out=out.view)
    out.check(right)


@pytest.mark.parametrize(
    ("tiling", "n", "k", "by_column"),
    [
        (Tiling(2, 64, 32, 128), 136, 1100, False),
        pytest.param(Tiling(2, 64, 32, 128), 136, 2100, False, id="an empty last part of k"),
        slow(Tiling(2, 64, 128, 128), 600, 1100, True),
        slow(Tiling(2, 64, 256, 128, "a"), 1100, 1100, False),
    ],
    ids=str,
)
def test_fp8_products(device, tiling, n, k, by_column):
    a, b = values(9, k, device=device), values(k, n, device=device, transposed=True)
    of_a = scales(9, blocks(k), device=device, exponent=-9)
    of_b = scales(blocks(k), n if by_column else blocks(n), device=device, exponent=-9)
    with streaming(tiling, device):
        streamed = tw.matmul(a, b, a_scale=of_a, b_scale=of_b, out_dtype=FP32)
    assert_product(streamed, dequantized(a, of_a), dequantized(b, of_b))
    with tiled(tiling):
        assert torch.equal(tw.matmul(a, b, a_scale=of_a, b_scale=of_b, out_dtype=FP32), streamed)


@pytest.mark.parametrize("ends", [[5, 5, 140], [70, -3, 75]], ids=["an empty group", "rows of no group"])
def test_groups_of_rows(device, ends):
    a, b, add = integers(140, 520, device=device), integers(3, 520, 64, device=device), integers(1, 64, device=device)
    ends, out = torch.tensor(ends, dtype=torch.int32, device=device), Guarded((140, 64), BF16, device)
    with streaming(PLAIN, device):
        tw.grouped_matmul(a, b, ends, add=add, out=out.view)
    out.check(expected("ends", a, b, ends, add, out.view))


@pytest.mark.slow
def test_masked_groups(device):
    a, b = integers(3, 140, 520, device=device), integers(3, 520, 64, device=device)
    counts, out = torch.tensor([130, 0, 7], dtype=torch.int32, device=device), Guarded((3, 140, 64), BF16, device)
    with streaming(PING_PONG, device):
        tw.masked_matmul(a, b, counts, out=out.view)
    out.check(expected("counts", a, b, counts, None, out.view))


@pytest.mark.slow
def test_labelled_rows_with_tiles_of_padding(device):
    a, b = integers(640, 520, device=device), integers(2, 520, 32, device=device)
    labels = torch.tensor([1, 0, -1, 0, 1], dtype=torch.int32, device=device).repeat_interleave(128)
    out = Guarded((640, 32), BF16, device)
    with streaming(PLAIN._replace(multicast="b"), device):
        aligned_grouped_matmul(a, b, labels, out.view, alignment=128, labels=True)
    out.check(expected("labels", a, b, labels, None, out.view, 128))


def test_a_batch(device):
    a, b = integers(5, 9, 520, device=device), integers(5, 520, 32, device=device)
    with streaming(PLAIN, device):
        assert torch.equal(tw.matmul(a, b, out_dtype=FP32), a.float() @ b.float())
