import pytest
import torch
from fp8_problems import E4M3, dequantized
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw

BLOCKS = (1, 128), (128, 128), (128, 1)


def largest_magnitudes(x, block):
    rows = [
        torch.stack([part.amax((-2, -1)) for part in band.split(block[1], -1)], -1)
        for band in x.abs().split(block[0], -2)
    ]
    return torch.stack(rows, -2)


@settings(max_examples=20 if torch.cuda.is_available() else 10)
@given(st.data())
def test_against_float64(device, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    block, power_of_two, dtype = draw(*BLOCKS), draw(False, True), draw(torch.bfloat16, torch.float16, torch.float32)
    shape = *draw((), (2,), (2, 1)), draw(40, 1, 130), draw(256, 1, 136, 131)
    exponent = draw(0, -12, 10) if dtype == torch.float16 else draw(0, -100, 120)
    x = (torch.randn(shape) * torch.rand(*shape[:-1], 1) * 2.0**exponent).to(device, dtype)
    x = x.mT.contiguous().mT if draw(False, False, True) else x
    values, scales = (result.cpu() for result in tw.quantize(x, block=block, power_of_two=power_of_two))

    x = x.cpu()  # on a GPU, PyTorch's quotients and logarithms miss the powers of two
    exact = (largest_magnitudes(x.double(), block) / 448).clamp_min(2.0**-126).float()
    assert torch.equal(scales, exact.double().log2().ceil().exp2().float() if power_of_two else exact)
    assert (values.dtype, values.shape, values.is_contiguous()) == (E4M3, x.shape, True)
    half_a_step = torch.maximum(x.double().abs() * 2**-4, dequantized(torch.ones_like(x), scales) * 2**-10)
    assert ((dequantized(values, scales) - x.double()).abs() <= half_a_step * 1.0001).all()


@pytest.mark.parametrize("block", BLOCKS)
def test_plain_pytorch_gives_the_kernels_bits(device, block):
    x = torch.randn(130, 256).bfloat16()
    x[:128, :128], x[129, 130] = 0, torch.nan
    values, scales = tw.quantize(x.to(device), block=block)
    with tw.simulate(target="sm_80"):  # which has no kernels
        plain_values, plain_scales = tw.quantize(x, block=block)
    torch.testing.assert_close(values.float().cpu(), plain_values.float(), rtol=0, atol=0, equal_nan=True)
    assert torch.equal(scales.cpu(), plain_scales)
    assert values.float().isnan().nonzero().tolist() == [[129, 130]]
    assert not values[:128, :128].float().any()


def test_an_infinity_is_not_lost(device):
    values, scales = tw.quantize(torch.tensor([[1.0, torch.inf], [1.0, 2.0]], device=device))
    assert dequantized(values, scales).isfinite().tolist() == [[False, False], [True, True]]


def test_rows_scales_lie_column_by_column():
    assert tw.quantize(torch.ones(2, 5, 300))[1].stride() == (24, 1, 8)
    assert [x.shape for x in tw.quantize(torch.ones(0, 300))] == [(0, 300), (0, 3)]


@pytest.mark.parametrize(
    ("name", "value"),
    [("x", torch.ones(4)), ("x", torch.ones(2, 2).double()), ("x", [[1.0]]), ("block", (1, 64)), ("block", 128)],
)
def test_a_wrong_argument_is_named(name, value):
    with pytest.raises(RuntimeError, match=rf"^{name}\b"):
        tw.quantize(**{"x": torch.ones(2, 2), name: value})


def test_scales_keep_their_padding_beside_an_input_of_the_same_layout(device):
    x = torch.empty_strided((2, 3, 1), (4, 1, 4), device=device).copy_(torch.arange(1.0, 7).view(2, 3, 1) * 448)
    assert tw.quantize(x)[1].flatten().tolist() == [1, 2, 3, 4, 5, 6]
