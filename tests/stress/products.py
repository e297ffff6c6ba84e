"""Trials of the matrix products, and of the cast to FP8."""

import torch
from fp8_problems import E4M3, assert_product, blocks, dequantized, scales, values
from gemm_problems import BF16, FP16, FP32, expected, integers
from torch.nn import functional

import tilewright as tw
from stress.memory import guarded
from stress.trials import Trial, described
from tilewright.compat import deep_gemm


def _cuts(dice, count, length, *, rising):
    """Group ends or row counts, some of them out of range."""
    cuts = [dice.choice([dice.randint(0, length)] * 6 + [0, length]) for _ in range(count)]
    cuts = sorted(cuts) if rising else cuts
    if dice.chance(0.1):
        cuts[dice.randrange(count)] = dice.choice([-1, -(2**31), 2**31 - 1, length + 1])
    return cuts


def _sizes(dice, form, is_large=False):
    """A function that draws m, n, k and the groups. Most are multiples of 8, which need no copy."""
    most = 3072 if form == "dense" else 1280
    tops = dice.between(4, most, small=72), dice.between(64, most, small=136), dice.between(64, 2 * most, small=272)
    if is_large:  # a few waves on a long k, so that blocks hand sums to each other
        tops = (
            dice.between(2500, 5000, small=72),
            dice.between(2500, 4000, small=136),
            dice.between(6000, 9000, small=272),
        )
    groups = dice.between(2, 12, small=2)
    return lambda: (*(dice.near(top, 1 if dice.chance(0.15) else 8) for top in tops), dice.randint(groups // 2, groups))


def _multiply(form, a, b, groups, **options):
    if form in ("dense", "stacks"):
        return tw.matmul(a, b, **options)
    return (tw.masked_matmul if form == "counts" else tw.grouped_matmul)(a, b, groups, **options)


def _stacks(form, count):
    """The leading axes of a, of b and of the result."""
    return [[count] * (form in ("stacks", "counts", *more)) for more in ((), ("ends",), ("depth_ends",))]


def products(dice, form, is_large=False):
    dtype, turns = dice.choice([BF16, BF16, FP16]), [dice.chance(0.3), dice.chance(0.6)]
    out_dtype, sizes = dice.choice([dtype, dtype, FP32]), _sizes(dice, form, is_large)
    adds = "none" if form == "counts" else dice.choice(["none", "none", "whole", "row", "out"])

    def operand(*shape, dtype=dtype, transposed=False):
        padding, offset = dice.choice([(0, 0)] * 4 + [(8, 0)] * 4 + [(3, 0), (7, 1)])
        with dice.device:
            view = integers(
                *shape, dtype=dtype, device=dice.device, transposed=transposed, padding=padding, offset=offset
            )
        return view.normal_()  # so that the order of a sum shows in its bits

    def draw():
        m, n, k, count = sizes()
        of_a, of_b, of_out = _stacks(form, count)
        a, b, shape = (
            operand(*of_a, m, k, transposed=turns[0]),
            operand(*of_b, k, n, transposed=turns[1]),
            (*of_out, m, n),
        )
        cuts = _cuts(dice, count, k if form == "depth_ends" else m, rising=form != "counts")
        add = None if adds == "none" else operand(*((1, n) if adds == "row" else shape), dtype=out_dtype)
        groups, margin = dice.ints(cuts), dice.choice([8] * 9 + [1])

        def call():
            out = guarded(shape, out_dtype, dice.device, margin)
            options = {} if add is None else {"add": out.copy_(add) if adds == "out" else add}
            return (_multiply(form, a, b, groups, out=out, **options),)

        def check(out):
            if form == "stacks":
                right = a.double() @ b.double() + (0 if add is None else add)
            else:
                right = expected(form, a, b, groups, add, out.double())
            tolerances = {"rtol": torch.finfo(out_dtype).eps, "atol": 1e-5 + 2e-6 * k}
            torch.testing.assert_close(out.double(), right, equal_nan=True, **tolerances)

        return Trial(described(a=a, b=b, add=add, cuts=cuts, out=out_dtype, margin=margin), call, check)

    return draw


def fp8_products(dice, form):
    out_dtype, recipe = dice.choice([BF16, BF16, FP32]), dice.choice(["blocks", "blocks", "runs", "lines"])
    sizes = _sizes(dice, form)

    def draw():
        m, n, k, count = sizes()
        (of_a, of_b, of_out), runs = _stacks(form, count), 1 if recipe == "lines" else blocks(k)
        with dice.device:
            a, b = values(*of_a, m, k, device=dice.device), values(*of_b, k, n, device=dice.device, transposed=True)
            a_scale, b_scale = (
                scales(*shape, device=dice.device, exponent=-9, transposed=dice.chance(0.5))
                for shape in ((*of_a, m, runs), (*of_b, runs, blocks(n) if recipe == "blocks" else n))
            )
        cuts = _cuts(dice, count, m, rising=form != "counts")
        groups = dice.ints(cuts)

        def call():
            out = guarded((*of_out, m, n), out_dtype, dice.device)
            return (_multiply(form, a, b, groups, a_scale=a_scale, b_scale=b_scale, out=out),)

        def check(out):
            left, right, start = dequantized(a, a_scale), dequantized(b, b_scale), 0
            if form == "ends":
                for matrix, cut in zip(right, cuts, strict=True):
                    rows = slice(start, start := min(max(cut, start), m))
                    assert_product(out[rows], left[rows], matrix)
                assert not out[start:].any()
            elif form == "counts":
                is_spare = (torch.arange(m, device=dice.device) >= groups[:, None])[..., None]
                assert (out.isnan() == is_spare).all()
                assert_product(out.masked_fill(is_spare, 0), left.masked_fill(is_spare, 0), right)
            else:
                assert_product(out, left, right)

        return Trial(described(a=a, b=b, a_scale=a_scale, b_scale=b_scale, cuts=cuts, out=out_dtype), call, check)

    return draw


def casts(dice, block):
    dtype, power_of_two = dice.choice([BF16, FP16, FP32]), dice.chance(0.5)

    def draw():
        rows, columns = (
            dice.between(1, 1500, small=40),
            dice.near(dice.between(8, 4096, small=256), dice.choice([1, 8])),
        )
        x = (dice.randn(rows, columns) * dice.randn(rows, 1).exp()).to(dtype)

        def check(codes, found):
            padded = functional.pad(x.double().abs(), (0, -columns % block[1], 0, -rows % block[0]))
            largest = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0])).amax((1, 3))
            least = (largest / 448).clamp_min(2.0**-126)
            assert codes.dtype == E4M3 and found.shape == least.shape
            assert ((found >= least * (1 - 2**-22)) & (found <= least * (2 if power_of_two else 1 + 2**-22))).all()
            half_a_step = torch.maximum(x.double().abs() * 2**-4, dequantized(torch.ones_like(x), found) * 2**-10)
            assert ((dequantized(codes, found) - x.double()).abs() <= half_a_step * 1.0001).all()

        options = {"block": block, "power_of_two": power_of_two}
        return Trial(described(x=x, **options), lambda: tw.quantize(x, **options), check)

    return draw


def packed_exponents(dice):
    def draw():
        shape = dice.between(1, 5000, small=40), 4 * dice.randint(1, 14)
        exponents = torch.randint(1, 255, shape, dtype=torch.int32, device=dice.device)
        powers = (exponents << 23).view(FP32)

        def check(packed):
            assert torch.equal(packed, exponents.byte().view(torch.int32))

        pack = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor
        return Trial(described(powers=powers), lambda: (pack(powers),), check)

    return draw
