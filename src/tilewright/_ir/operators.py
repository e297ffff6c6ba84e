"""The table of scalar operators: each entry's CUDA text and its meaning, which also folds constants."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from tilewright._ir import dtypes
from tilewright._ir.dtypes import DType
from tilewright._ir.target import Feature


@dataclass(frozen=True)
class Operator:
    """`cuda` is a C++ expression of {0}, {1}, ..., in which {f} is "f" for float32; `ptx` replaces it with assembly.

    `error` bounds the GPU's distance from `compute`, relative to the larger of 1 and the result.
    `helper` defines the function that `cuda` calls, if CUDA has none.
    """

    compute: Callable[..., Any]
    cuda: str = ""
    ptx: str = ""
    result: DType | None = None
    error: float = 0.0
    helper: str = ""
    feature: Feature | None = None


def _truncated_quotient(a: Any, b: Any) -> Any:
    return (a - np.fmod(a, b)) // b


def _ceiled_quotient(a: Any, b: Any) -> Any:
    return a // b + (a % b != 0)


def _flushing(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """As with `.ftz`, a subnormal argument or result counts as zero."""

    def flush(x: Any) -> Any:
        return x * (np.abs(x) >= np.float32(2.0**-126))

    return lambda x: flush(function(flush(x)))


def _fused_in_float64(a: float, b: float, c: float) -> float:
    """No wider float holds the product."""
    if not (math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact) if exact else a * b + c  # a Fraction's zero has no sign
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fused_multiply_add(a: Any, b: Any, c: Any) -> Any:
    if np.result_type(a) == np.float64:
        return np.vectorize(_fused_in_float64, otypes=[np.float64])(a, b, c)[()]
    return (np.float64(a) * b + c).astype(np.result_type(a))


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.result_type(x)])(x)[()]


def _narrowed(dtype: DType, x: Any) -> Any:
    if dtype.bits == 8:  # the hardware saturates
        largest = np.float32(448 if dtype is dtypes.float8_e4m3fn else 57344)
        x = np.clip(x, -largest, largest)
    return x.astype(dtype.numpy)


def _truncated_to_float16(x: Any) -> Any:
    nearest = np.asarray(x).astype(np.float16)
    return np.where(np.abs(nearest) > np.abs(x), np.nextafter(nearest, np.float16(0)), nearest)[()]


def _packed(dtype: DType, low: Any, high: Any) -> Any:
    bits, pair = dtypes.UNSIGNED[dtype.bits].numpy, dtypes.UNSIGNED[2 * dtype.bits].numpy
    low, high = (np.asarray(_narrowed(dtype, x)).view(bits).astype(pair) for x in (low, high))
    return low | high << dtype.bits


def _saturated(x: Any) -> Any:
    return np.rint(np.clip(np.nan_to_num(x), -128, 127)).astype(np.int8)


def _saturated_word(*values: Any) -> Any:
    return np.uint32(sum(np.uint32(_saturated(x).view(np.uint8)) << 8 * place for place, x in enumerate(values)))


def _picked_bytes(low: Any, high: Any, selector: Any) -> Any:
    both = np.uint64(high) << np.uint64(32) | low
    return np.uint32(sum((both >> 8 * (selector >> 4 * place & 7) & 255) << 8 * place for place in range(4)))


def _set_bits(x: Any) -> Any:
    return np.unpackbits(np.asarray(x)[..., None].view(np.uint8), axis=-1).sum(-1, dtype=np.int32)


def _bfloat16_pairs(product: Callable[[int], Any]) -> Any:
    """`product` takes a half's shift, and gives its float32 value. The hardware has one NaN."""
    halves = [np.asarray(product(shift)) for shift in (0, 16)]
    low, high = (np.where(np.isnan(x), 0x7FFF, x.astype(dtypes.bfloat16.numpy).view(np.uint16)) for x in halves)
    return (low.astype(np.uint32) | high.astype(np.uint32) << 16)[()]


def _half_of(word: Any, shift: int) -> Any:
    return np.asarray(word >> shift << 16, np.uint32).view(np.float32)


def _multiplied_pairs(a: Any, b: Any) -> Any:
    return _bfloat16_pairs(lambda shift: _half_of(a, shift) * _half_of(b, shift))


def _widened_pair(first_byte: int, word: Any) -> Any:
    def value(shift: int) -> Any:
        code = np.asarray(word >> 8 * first_byte + shift // 2 & 255, np.uint8)
        return np.where(
            code & 127 == 127, np.where(code > 127, -480, 480), _widened(code.view(dtypes.float8_e4m3fn.numpy))
        )

    return _bfloat16_pairs(value)


def _widened(x: Any) -> Any:
    return x.astype(np.float32)


def convert(value: Any, dtype: DType) -> Any:
    """A C cast, in which floats saturate on their way to integers and NaN becomes zero."""
    if not dtype.is_integer or value.dtype.kind != "f":
        return value.astype(dtype.numpy)
    low, high = dtype.limits
    wide = np.nan_to_num(value.astype(np.float64))
    too_high = wide >= float(high + 1)  # `high` itself may be no float64
    truncated = np.where(too_high, 0, np.maximum(wide, low)).astype(dtype.numpy)
    return np.where(too_high, dtype.numpy.type(high), truncated)[()]


_CEIL_DIV = """\
template <class T> INLINE T ceil_div(T a, T b) { T q = a / b; return q + (q * b != a && (a < 0) == (b < 0)); }"""

# Python's algorithms: `fmod` is exact, and the quotient follows from it.
_FLOAT_MOD = """\
template <class T> INLINE T float_mod(T a, T b) {
  T r = fmod(a, b);
  return r == 0 ? copysign((T)0, b) : (r < 0) != (b < 0) ? r + b : r;
}"""
_FLOAT_DIV = """\
template <class T> INLINE T float_div(T a, T b) {
  if (b == 0) return a / b;
  T r = fmod(a, b), q = (a - r) / b;
  if (r != 0 && (r < 0) != (b < 0)) q -= 1;
  if (q == 0) return copysign((T)0, a / b);
  return q - floor(q) > (T)0.5 ? floor(q) + 1 : floor(q);
}"""


_ROUNDING = 2.0**-21
_TEST = dtypes.boolean

OPERATORS: dict[str, Operator] = {
    "add": Operator(np.add, "({0} + {1})"),
    "sub": Operator(np.subtract, "({0} - {1})"),
    "mul": Operator(np.multiply, "({0} * {1})"),
    "div": Operator(np.divide, "({0} / {1})"),
    "neg": Operator(np.negative, "(-{0})"),
    "floordiv": Operator(np.floor_divide, "floor_div({0}, {1})"),
    "floormod": Operator(np.mod, "floor_mod({0}, {1})"),
    "ceildiv": Operator(_ceiled_quotient, "ceil_div({0}, {1})", helper=_CEIL_DIV),
    "float_floordiv": Operator(np.floor_divide, "float_div({0}, {1})", helper=_FLOAT_DIV),
    "float_floormod": Operator(np.mod, "float_mod({0}, {1})", helper=_FLOAT_MOD),
    "truncdiv": Operator(_truncated_quotient, "({0} / {1})"),
    "truncmod": Operator(np.fmod, "({0} % {1})"),
    "shl": Operator(np.left_shift, "({0} << {1})"),
    "shr": Operator(np.right_shift, "({0} >> {1})"),
    "bitand": Operator(np.bitwise_and, "({0} & {1})"),
    "bitor": Operator(np.bitwise_or, "({0} | {1})"),
    "bitxor": Operator(np.bitwise_xor, "({0} ^ {1})"),
    "invert": Operator(np.invert, "(~{0})"),
    "popcount": Operator(_set_bits, "__popc({0})", result=dtypes.int32),
    # Of two words' eight bytes, the four that the selector's hexadecimal digits name.
    "pick_bytes": Operator(_picked_bytes, "__byte_perm({0}, {1}, {2})"),
    "lt": Operator(np.less, "({0} < {1})", result=_TEST),
    "le": Operator(np.less_equal, "({0} <= {1})", result=_TEST),
    "eq": Operator(np.equal, "({0} == {1})", result=_TEST),
    "ne": Operator(np.not_equal, "({0} != {1})", result=_TEST),
    "and": Operator(np.logical_and, "({0} && {1})"),
    "or": Operator(np.logical_or, "({0} || {1})"),
    "not": Operator(np.logical_not, "(!{0})"),
    "select": Operator(lambda test, a, b: np.asarray(np.where(test, a, b))[()], "({0} ? {1} : {2})"),
    "max": Operator(np.fmax, "max({0}, {1})"),
    "min": Operator(np.fmin, "min({0}, {1})"),
    "abs": Operator(np.abs, "abs({0})"),
    "fma": Operator(_fused_multiply_add, "fma{f}({0}, {1}, {2})", error=_ROUNDING),
    "floor": Operator(np.floor, "floor{f}({0})"),
    "ceil": Operator(np.ceil, "ceil{f}({0})"),
    "rint": Operator(np.rint, "rint{f}({0})"),
    "trunc": Operator(np.trunc, "trunc{f}({0})"),
    "copysign": Operator(np.copysign, "copysign{f}({0}, {1})"),
    "sqrt": Operator(np.sqrt, "sqrt{f}({0})"),
    "rsqrt": Operator(lambda x: 1 / np.sqrt(x), "rsqrt{f}({0})", error=_ROUNDING),
    "exp": Operator(np.exp, "exp{f}({0})", error=_ROUNDING),
    "exp2": Operator(np.exp2, "exp2{f}({0})", error=_ROUNDING),
    "log": Operator(np.log, "log{f}({0})", error=_ROUNDING),
    "log2": Operator(np.log2, "log2{f}({0})", error=_ROUNDING),
    "log1p": Operator(np.log1p, "log1p{f}({0})", error=_ROUNDING),
    "expm1": Operator(np.expm1, "expm1{f}({0})", error=_ROUNDING),
    "tan": Operator(np.tan, "tan{f}({0})", error=2 * _ROUNDING),
    "atan": Operator(np.arctan, "atan{f}({0})", error=_ROUNDING),
    "tanh": Operator(np.tanh, "tanh{f}({0})", error=_ROUNDING),
    "sin": Operator(np.sin, "sin{f}({0})", error=_ROUNDING),
    "cos": Operator(np.cos, "cos{f}({0})", error=_ROUNDING),
    "erf": Operator(_erf, "erf{f}({0})", error=_ROUNDING),
    "pow": Operator(np.power, "pow{f}({0}, {1})", error=2 * _ROUNDING),
    # One instruction each on the special function unit, for float32.
    "fast_exp2": Operator(_flushing(np.exp2), ptx="ex2.approx.ftz.f32 $1, $0;", error=_ROUNDING),
    "fast_log2": Operator(_flushing(np.log2), ptx="lg2.approx.ftz.f32 $1, $0;", error=_ROUNDING),
    "fast_rcp": Operator(_flushing(np.reciprocal), ptx="rcp.approx.ftz.f32 $1, $0;", error=_ROUNDING),
    "fast_tanh": Operator(np.tanh, ptx="tanh.approx.f32 $1, $0;", error=2.0**-10),
    # The compiler never fuses this product with a following sum.
    "rounded_mul": Operator(np.multiply, ptx="mul.rn.f32 $2, $0, $1;"),
    "rounded_mul64": Operator(np.multiply, "__dmul_rn({0}, {1})"),
    "rounded_add": Operator(np.add, ptx="add.rn.f32 $2, $0, $1;"),
    "rounded_add64": Operator(np.add, "__dadd_rn({0}, {1})"),
    "truncate_to_float16": Operator(_truncated_to_float16, ptx="cvt.rz.f16.f32 $1, $0;", result=dtypes.float16),
    # ptxas fuses each `cvt.pack` with the conversions before it, which then stay off the special function unit.
    "saturate_int8": Operator(
        _saturated,
        ptx="{.reg .s32 a, b; cvt.rni.s32.f32 a, $0; cvt.rni.s32.f32 b, $0; "
        "cvt.pack.sat.s8.s32.b32 a, b, a, 0; cvt.u16.u32 $1, a;}",
        result=dtypes.int8,
    ),
    "saturate_int8x4": Operator(
        _saturated_word,
        ptx="{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, $0; cvt.rni.s32.f32 b, $1; cvt.rni.s32.f32 c, $2; "
        "cvt.rni.s32.f32 d, $3; cvt.pack.sat.s8.s32.b32 c, d, c, 0; cvt.pack.sat.s8.s32.b32 $4, b, a, c;}",
        result=dtypes.uint32,
    ),
    # The same value, which ptxas now knows to be uniform over the warp and may keep in a uniform register.
    "uniform": Operator(lambda x: x, "__shfl_sync(~0u, {0}, 0)"),
    "float_bits": Operator(lambda x: np.asarray(x).view(np.int32)[()], ptx="mov.b32 $1, $0;", result=dtypes.int32),
    # The same 64-bit integer, but NVRTC cannot regroup the arithmetic before it with the arithmetic after it.
    "opaque": Operator(lambda x: x, ptx="mov.b64 $1, $0;"),
    "within": Operator(lambda x, low, high: x, "{0}"),
    "from_float16": Operator(_widened, ptx="cvt.f32.f16 $1, $0;", result=dtypes.float32),
    "from_bfloat16": Operator(_widened, "__uint_as_float((u32){0} << 16)", result=dtypes.float32),
    # On words that hold two bfloat16. Adding -0 changes nothing, and `fma` needs no more than sm_80.
    "mul_bfloat16x2": Operator(
        _multiplied_pairs, ptx="{.reg .b32 z; mov.b32 z, 0x80008000; fma.rn.bf16x2 $2, $0, $1, z;}"
    ),
}

# Each code's sign is spread over its half, and its other bits move to where they are worth 2**-120 of their value.
for _first_byte, _selector in (0, "0x9180"), (2, "0xb3a2"):
    OPERATORS[f"widen_e4m3x2_{_first_byte}"] = Operator(
        partial(_widened_pair, _first_byte),
        ptx=f"{{.reg .b32 x, f, z; prmt.b32 x, $0, 0, {_selector}; shl.b32 x, x, 4; and.b32 x, x, 0x87f087f0; "
        "mov.b32 f, 0x7b807b80; mov.b32 z, 0x80008000; fma.rn.bf16x2 $1, x, f, z;}",
    )

for _dtype, _name in (dtypes.float16, "f16"), (dtypes.bfloat16, "bf16"):
    OPERATORS[f"to_{_dtype}"] = Operator(partial(_narrowed, _dtype), ptx=f"cvt.rn.{_name}.f32 $1, $0;", result=_dtype)
    OPERATORS[f"pack_{_dtype}"] = Operator(
        partial(_packed, _dtype), ptx=f"cvt.rn.{_name}x2.f32 $2, $1, $0;", result=dtypes.uint32
    )
for _dtype, _name in (dtypes.float8_e4m3fn, "e4m3x2"), (dtypes.float8_e5m2, "e5m2x2"):
    OPERATORS[f"to_{_dtype}"] = Operator(
        partial(_narrowed, _dtype),
        ptx=f"cvt.rn.satfinite.{_name}.f32 $1, 0f00000000, $0;",
        result=_dtype,
        feature=Feature.FP8,
    )
    OPERATORS[f"pack_{_dtype}"] = Operator(
        partial(_packed, _dtype),
        ptx=f"cvt.rn.satfinite.{_name}.f32 $2, $1, $0;",
        result=dtypes.uint16,
        feature=Feature.FP8,
    )
    OPERATORS[f"from_{_dtype}"] = Operator(
        _widened,
        ptx=f"{{.reg .b32 w; .reg .b16 a, b; cvt.rn.f16x2.{_name} w, $0; mov.b32 {{a, b}}, w; cvt.f32.f16 $1, a;}}",
        result=dtypes.float32,
        feature=Feature.FP8,
    )


def meaning(name: str, dtype: DType) -> Callable[..., Any]:
    """The NumPy function for an operator whose result has this type."""
    if name == "cast":
        return lambda x: convert(x, dtype)
    if name == "reinterpret":
        return lambda x: np.asarray(x).view(dtype.numpy)[()]
    return OPERATORS[name].compute
