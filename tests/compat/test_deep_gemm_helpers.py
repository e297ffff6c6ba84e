"""`deep_gemm.utils` and `deep_gemm.testing`."""

import json
import os

import pytest
import torch

from tilewright._runtime.timing import KernelTime
from tilewright.compat import deep_gemm
from tilewright.compat.deep_gemm import testing, utils

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def unpack(packed):
    return torch.stack([E2M1[packed.long() & 15], E2M1[packed.long() >> 4 & 15]], dim=2).flatten(1)


def test_rounding_takes_numbers_and_tensors():
    assert [deep_gemm.align(x, 128) for x in (0, 1, 128, 129)] == [0, 128, 128, 256]
    rounded = utils.align(torch.tensor(130, dtype=torch.int32), 64)
    assert (rounded.item(), rounded.dtype, utils.ceil_div(7, 2)) == (192, torch.int32, 4)


@pytest.mark.parametrize(("kind", "height", "width"), [("token", 1, 32), ("channel", 32, 1), ("block", 32, 32)])
@pytest.mark.parametrize("powers_of_two", [False, True])
def test_fp8_casts(kind, height, width, powers_of_two):
    x = torch.randn(40, 70).bfloat16()
    x[:32, :32], x[32, 32] = 0, 448
    values, scales = getattr(utils, f"per_{kind}_cast_to_fp8")(x, powers_of_two, 32)
    largest = [[block.abs().max().item() for block in rows.split(width, 1)] for rows in x.split(height)]
    expected = torch.tensor(largest).clamp_min(1e-4) / 448
    assert torch.equal(scales, expected.double().log2().ceil().exp2().float() if powers_of_two else expected)
    each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:40, :70]
    assert torch.equal(values.float(), (x.float() * (1 / each)).to(torch.float8_e4m3fn).float())
    assert values.dtype == torch.float8_e4m3fn and values.is_contiguous()


def test_a_cast_multiplies_by_the_reciprocal():
    x = torch.randn(256, 128).bfloat16()
    values, scales = utils.per_token_cast_to_fp8(x, False)
    multiplied, divided = (y.to(torch.float8_e4m3fn).float() for y in (x * (1 / scales), x / scales))
    assert torch.equal(values.float(), multiplied) and not torch.equal(multiplied, divided)


def test_fp4_cast_takes_the_nearest_code_and_transposes():
    x = torch.tensor([[12, -12, 0.4, -0.6, 2.9, 5.2, -7.2, 9.8], [6, 0, -0.2, 1.1, 1.3, -1.8, 2.4, 5.1]])
    packed, scales = utils.per_token_cast_to_fp4(x, False, 8)
    assert (packed.dtype, scales.tolist()) == (torch.int8, [[2], [1]])
    assert unpack(packed).tolist() == [[6, -6, 0, -0.5, 1.5, 3, -4, 4], [6, 0, 0, 1, 1.5, -2, 2, 6]]
    assert torch.equal(unpack(utils.transpose_packed_fp4(packed)), unpack(packed).T)
    with pytest.raises(RuntimeError, match="even number of columns"):
        utils.per_token_cast_to_fp4(x[:, :7], False)


def test_packed_scales_hold_four_exponents():
    _, packed = utils.per_token_cast_to_fp8(torch.tensor([[448.0, 896, 224, 449]]), True, 1, use_packed_ue8m0=True)
    assert packed.dtype == torch.int32 and packed.view(torch.uint8).tolist() == [[127, 128, 126, 128]]


def test_calc_diff_and_count_bytes():
    x = torch.tensor([1.0, 2.0])
    assert [testing.calc_diff(x, y) for y in (x, -x, 2 * x)] == pytest.approx([0, 2, 0.2])
    assert testing.calc_diff(0 * x, 0 * x) == 0
    assert not testing.calc_diff(x, x * torch.nan) < 1e-5
    assert testing.count_bytes(x, None, [x.half(), (x.double(), None)]) == 28


def test_kernels_are_matched_by_the_start_of_their_names():
    rows = [("a_gemm", 2, 10.0), ("b_gemm", 3, 40.0), ("x" * 100 + "reduce", 1, 1.0)]
    kernels = [KernelTime(name, total / count) for name, count, total in rows for _ in range(count)]
    assert testing._mean_seconds(kernels, "a_", False) == pytest.approx(5e-6)
    assert testing._mean_seconds(kernels, "gemm", True) == pytest.approx(10e-6)
    assert testing._mean_seconds(kernels, "reduce", False) == 0
    with pytest.raises(AssertionError, match="more than one kernel"):
        testing._mean_seconds(kernels, "gemm", False)


def test_silence_ends_even_after_an_error(capfd):
    with pytest.raises(KeyError), testing._silence():
        os.write(2, b"hidden")
        raise KeyError
    os.write(2, b"shown")
    assert capfd.readouterr().err == "shown"


def test_bench_kineto_stands_back_for_nvidia_tools(monkeypatch):
    monkeypatch.setenv("DG_USE_NVIDIA_TOOLS", "1")
    assert (testing.bench_kineto(pytest.fail, "a"), testing.bench_kineto(pytest.fail, ("a", "b"))) == (1, (1, 1))


@pytest.mark.gpu
def test_the_timers_find_our_kernel(tmp_path):
    a = torch.randn(256, 256, dtype=torch.bfloat16, device="cuda")
    d, calls, trace = torch.empty_like(a), [], tmp_path / "trace.json"

    def call():
        calls.append(deep_gemm.bf16_gemm_nt(a, a, d))

    ours, other = testing.bench_kineto(call, ("bf16_gemm", "nvjet"), 3, True, str(trace), barrier=lambda: None)
    assert (ours > 0, other, len(calls), testing.get_arch_major()) == (True, 0, 7, 9)
    assert json.loads(trace.read_text())["traceEvents"]
    assert testing.bench(call, high_precision=True) > 0
