"""Arithmetic happens in the right type, at the ends of its range too, and folds to what it gives at run time."""

import math
from fractions import Fraction
from itertools import product

import pytest
import torch
from small_kernels import expect

import tilewright as tw
import tilewright.language as T

INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
NAN, INF = math.nan, math.inf


def tensor(values, dtype):
    return torch.tensor(values, dtype=getattr(torch, dtype))


def limits(dtype):
    info = torch.iinfo(getattr(torch, dtype))
    return info.min, info.max


def both_ways(device, function, rows, source, right):
    """`function` on each row, with the operands from memory and again as constants."""

    @expect(device, tensor(rows, source), torch.stack([right, right]), threads=32)
    def kernel(X, Out):
        for i in T.Parallel(len(rows)):
            Out[0, i] = function(*[X[i, column] for column in T.static_range(len(rows[0]))])
        if T.elect():
            for i, row in enumerate(rows):
                Out[1, i] = function(*[T.cast(value, source) for value in row])

    return kernel


def to_integer(value, dtype):
    low, high = limits(dtype)
    return 0 if math.isnan(value) else high if value >= high else low if value <= low else int(value)


@pytest.mark.parametrize("source", ["float16", "float32", "float64"])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_saturate_on_their_way_to_integers(device, source, dtype):
    values = tensor([NAN, INF, -INF, -0.9, -1.5, 127.9, 300, -300, 7e4, 2.0**31, 2.0**63, 2.0**64], source).tolist()
    right = tensor([to_integer(value, dtype) for value in values], dtype)
    both_ways(device, lambda x: x, [[value] for value in values], source, right)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_float_division_is_pythons(device, dtype):
    pairs = tensor([*product([1000, -7.5, 1, 6e4, 0], [6.28125, -3, 0.1, INF, -INF])], dtype).tolist()
    both_ways(device, lambda a, b: a % b, pairs, dtype, tensor([a % b for a, b in pairs], dtype))
    both_ways(device, lambda a, b: a // b, pairs, dtype, tensor([a // b for a, b in pairs], dtype))
    both_ways(device, T.ceildiv, pairs, dtype, tensor([-(-a // b) for a, b in pairs], dtype))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64"])
def test_a_choice_of_minus_one_saturates_too(device, dtype):
    """ptxas keeps such a choice as an integer mask."""

    @expect(device, tensor([0, 1, 0, 1], "int32"), tensor([0, 0, 0, 0], dtype))
    def _(X, Out):
        for i in T.Parallel(4):
            Out[i] = (X[i] > 0) + -1.0


@pytest.mark.parametrize("dtype", INTEGERS)
def test_ceildiv_does_not_overflow(device, dtype):
    low, high = limits(dtype)
    pairs = [*product([low, 0, 1, high - 1, high], [1, 2, 7, high, *([-3] if low else [])])]
    both_ways(device, T.ceildiv, pairs, dtype, tensor([math.ceil(Fraction(a, b)) for a, b in pairs], dtype))
    for size in 7, 64:
        right = tensor([math.ceil(Fraction(a, size)) for a, _ in pairs], dtype)
        both_ways(device, lambda a, _, size=size: T.ceildiv(a, size), pairs, dtype, right)


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32", "int64", "uint64"])
def test_shifts_by_any_count(device, dtype):
    (low, high), bits = limits(dtype), T.dtype(dtype).bits
    pairs = [*product([low, 5, high], [0, 1, bits - 1, bits, 100])]
    left = [((a << b) - low) % 2**bits + low for a, b in pairs]
    both_ways(device, lambda a, b: a << b, pairs, dtype, tensor(left, dtype))
    both_ways(device, lambda a, b: a >> b, pairs, dtype, tensor([a >> b for a, b in pairs], dtype))


def test_a_literal_widens_a_narrow_integer(device):
    @expect(device, tensor([100], "int8"), tensor([100, 4], "int32"), threads=1)
    def _(X, Out):
        Out[0] = (X[0] << 3) >> 3
        Out[1] = T.int8(X[0] << 3) >> 3


def test_constants_round_as_their_types_do(device):
    rounded = tensor(0.1, "float32").item()

    @expect(device, tensor([1.0], "float64"), tensor([rounded, 0.1, 0.1, 2**24, 1 + 2**-39], "float64"), threads=1)
    def _(X, Out):
        Out[0] = T.float32(0.1)
        Out[1] = X[0] * 0.1
        Out[2] = 0.1 if X[0] > 0 else X[0]
        Out[3] = T.float32(2**24 + 1)
        Out[4] = T.rounded_mul(X[0] + 2**-39, X[0])


def test_a_float_function_converts_each_integer_by_itself(device):
    @expect(device, tensor([4], "uint32"), torch.tensor([0.25]), tolerance=1e-6, threads=1)
    def _(X, Out):
        Out[0] = T.pow(X[0], -1)


def test_a_constant_nan_keeps_its_bits(device):
    @expect(device, tensor([0], "int32"), tensor([-1, 0x7FC00001], "int32"), threads=1)
    def _(X, Out):
        floats = T.view(Out, dtype="float32")
        floats[0], floats[1] = T.reinterpret(-1, "float32"), T.reinterpret(0x7FC00001, "float32")


def test_extremes_skip_nan_among_python_numbers_too(device):
    pairs = [(NAN, 1.0), (1.0, NAN), (NAN, NAN)]
    for function in T.max, T.min, lambda a, b: T.clamp(a, b, b):
        results = [function(a, b) for a, b in pairs]
        torch.testing.assert_close(torch.tensor(results), torch.tensor([1, 1, NAN]), equal_nan=True)
        both_ways(device, function, pairs, "float32", torch.tensor([1, 1, NAN]))


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_folded_test_keeps_the_type_of_both_sides(device, blocks):
    @expect(device, tensor([100], "int8"), torch.tensor([200.0, 0]), threads=1, blocks=blocks)
    def _(X, Out):
        block = T.get_block_binding()
        first = X[0] if block == 0 else 0.5
        if block == 0:
            Out[0] = first + first
            Out[1] = ~(not block)


REDUCTIONS = [
    (T.reduce_sum, [0.5] * 6, "float32", 3, "int32"),
    (T.reduce_sum, [2**31 - 1] * 6, "int32", 6 * (2**31 - 1), "int64"),
    (T.reduce_sum, [2048, 1, 1, 1, 1, 0], "float16", 2052, "float16"),
    (T.reduce_sum, [1e10 + 1, -1e10, 0, 0, 0, 0], "float64", 1, "float32"),
    (T.reduce_min, [2**32 + 1, 7, 8, 9, 10, 11], "int64", 7, "int32"),
    (T.reduce_min, [2**32 - 1, 7, 8, 9, 10, 11], "uint32", 7, "int32"),
    (T.reduce_max, [NAN] * 6, "float32", NAN, "float32"),
    (T.reduce_absmax, [-128, 1, 2, 3, 4, 5], "int8", 128, "int32"),
    (T.reduce_abssum, [-(2**31), 1, 0, 0, 0, 0], "int32", 2**31 + 1, "int64"),
]


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
@pytest.mark.parametrize(("reduce", "values", "source", "right", "target"), REDUCTIONS)
def test_a_reduction_converts_once(device, allocate, reduce, values, source, right, target):
    @expect(device, tensor(values, source), tensor([right], target), threads=32)
    def _(X, Out):
        held, result = allocate(6, source), allocate(1, target)
        T.copy(X, held)
        reduce(held, result)
        T.copy(result, Out)


@pytest.mark.parametrize("allocate", [T.alloc_fragment, T.alloc_local])
@pytest.mark.parametrize(("reduce", "source"), [(T.reduce_absmax, "int64"), (T.reduce_max, "uint64")])
def test_a_negative_old_result_stays_negative(device, allocate, reduce, source):
    @expect(device, tensor([1, 2], source), tensor([2], "int64"), threads=32)
    def _(X, Out):
        held, result = allocate(2, source), allocate(1, "int64")
        T.copy(X, held)
        T.fill(result, -3)
        reduce(held, result, clear=False)
        T.copy(result, Out)


def test_propagating_nan_changes_nothing_else(device):
    @expect(device, tensor([[-0.0], [NAN], [-1]], "float32"), tensor([-INF, NAN, -1, 1, NAN, 1], "float32"))
    def _(X, Out):
        top, ones = T.alloc_fragment(3, "float32"), T.alloc_fragment((3, 1), "int8")
        T.reduce_max(X, top, nan_propagate=True)
        for i in T.Parallel(3):
            Out[i] = 1 / top[i]  # which shows the sign of a zero
        T.fill(ones, 1)
        T.reduce_max(ones, top, clear=False, nan_propagate=True)
        T.copy(top, Out[3])


@pytest.mark.parametrize(
    ("value", "source", "target"),
    [(True, "bool", "int32"), (100, "int8", "int16"), (2**30, "int32", "int64"), (0.5, "float16", "int32")],
)
def test_a_scan_is_as_wide_as_its_result(device, value, source, target):
    @expect(device, tensor([value] * 70, source), tensor([int(value * n) for n in range(1, 71)], target), threads=32)
    def _(X, Out):
        tile, sums = T.alloc_shared(70, source), T.alloc_fragment(70, target)
        T.copy(X, tile)
        T.cumsum(tile, sums)
        T.copy(sums, Out)


@pytest.mark.parametrize(
    ("value", "operands", "old", "result"),
    [
        (2**20, "int64", 1, "int64"),
        (2**20, "int32", 1, "int64"),
        (3, "int8", 2**40, "int64"),
        (3, "int8", 0.5, "float32"),
        (3, "float16", 2.0**-30, "float64"),
    ],
)
def test_a_gemm_loses_no_digits_of_its_result(device, value, operands, old, result):
    @expect(device, tensor([[value] * 32] * 32, operands), tensor([[32 * value**2 + old] * 32] * 32, result))
    def _(X, Out):
        tile, acc = T.alloc_shared((32, 32), operands), T.alloc_fragment((32, 32), result)
        T.copy(X, tile)
        T.fill(acc, old)
        T.gemm(tile, tile, acc)
        T.copy(acc, Out)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_bfloat16_atomics_on_every_gpu(device, target):
    @expect(device, torch.ones(128).bfloat16(), torch.full((4,), 32.0).bfloat16(), target=target)
    def _(X, Out):
        for i in T.Parallel(128):
            T.atomic_add(Out[i % 4], X[i])


@pytest.mark.nvrtc
@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90a"])
def test_all_this_arithmetic_compiles(target):
    @T.prim_func
    def kernel(X: T.Tensor(4, "float64"), Half: T.Tensor(4, "bfloat16"), β1: T.float32):
        with T.Kernel(1):
            for _0 in T.Parallel(4):
                T.atomic_add(Half[_0], β1 % X[1].astype("float32") + β1 // 3 + T.rounded_mul(X[2] % X[3], X[2] // 3))
                for dtype in INTEGERS:
                    a, b = T.cast(X[_0], dtype), T.cast(β1, dtype)
                    X[_0] += T.ceildiv(a, b) + (a << b) + (a >> b)

    assert tw.compile(kernel).get_resources(target)["registers"] > 0


@pytest.mark.parametrize("dtype", ["int8", "int16", "int64", "float64", "float8_e4m3fn"])
def test_tma_adds_only_the_types_that_the_hardware_has(dtype):
    with pytest.raises(tw.KernelError, match=f"TMA adds .* but not {dtype}"):

        @T.prim_func
        def _(Out: T.Tensor((8, 16), dtype)):
            with T.Kernel(1):
                T.tma_store(T.alloc_shared((8, 16), dtype), Out, add=True)


def test_a_fused_multiply_add_of_float64_rounds_once(device):
    rows = [
        [1 + 2.0**-30, 1 - 2.0**-30, -1.0],
        [2.0**1023, 2.0, -(2.0**1023)],
        [2.0**1023, -4.0, 1.0],
        [2.0**1023, 4.0, -INF],
    ]
    both_ways(device, T.fma, rows, "float64", tensor([-(2.0**-60), 2.0**1023, -INF, -INF], "float64"))
