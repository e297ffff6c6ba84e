"""The scalar functions of `T`. A new one is an entry in `FUNCTIONS`, or a row in `APPROXIMATE`."""

import math
import operator
from fractions import Fraction
from functools import partial

import numpy as np

from reference.dtypes import BOOL, DTYPES, FLOAT32, INT32, Undefined
from reference.scalars import (
    ON_INTEGERS,
    Value,
    apply,
    arithmetic,
    arithmetic_type,
    convert,
    divide,
    either,
    float_type,
    rounded,
)

TINY = 2.0**-126  # instructions that flush lose what is below this

# The function in float64, and its error: in ulps of float32 or float64, and absolute. CUDA's own bounds are 4 ulps at
# most, and NumPy's float32 functions, which the simulator uses, are as good.
APPROXIMATE = {
    "exp": (np.exp, 8, 0),
    "exp2": (np.exp2, 8, TINY),
    "log": (np.log, 8, 0),
    "log2": (np.log2, 8, 0),
    "log1p": (np.log1p, 8, 0),
    "expm1": (np.expm1, 8, 0),
    "tan": (np.tan, 8, 0),
    "atan": (np.arctan, 8, 0),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 8, 0),
    "pow": (np.power, 8, 0),
    "tanh": (np.tanh, 8, 0),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 16, TINY),
    "sin": (np.sin, 8, 0),
    "cos": (np.cos, 8, 0),
    "erf": (math.erf, 8, 0),
    "fast_log2": (np.log2, 8, 2.0**-21),
    "fast_rcp": (partial(divide, 1), 8, TINY),
    "fast_tanh": (np.tanh, 2**14, TINY),
}


def _on_floats(function):
    """Gives `function` the result's type, and its operands as exact Python floats."""

    def on_values(dtype, *operands):
        with np.errstate(all="ignore"):
            return function(dtype, *(x.exact() for x in operands))

    def call(*operands):
        dtype = float_type(*operands)
        return apply(on_values, dtype, *(convert(x, dtype) for x in operands))

    return call


def _approximate(name, dtype, *numbers):
    function, ulps, absolute = APPROXIMATE[name]
    is_one_instruction = name.startswith("fast_")
    if is_one_instruction and any(0 < abs(x) < TINY or FLOAT32.max < abs(x) < math.inf for x in numbers):
        raise Undefined(f"T.{name} of a number outside float32's normal range")
    result = float(function(*numbers))
    if not math.isfinite(result):
        return rounded(result, dtype)
    working_type = dtype if dtype.bits == 64 and not is_one_instruction else FLOAT32
    return rounded(result, dtype, ulps * working_type.ulp(result) + absolute)


def _correctly_rounded(function):
    return _on_floats(lambda dtype, *numbers: rounded(float(function(*numbers)), dtype))


def _fma(dtype, a, b, c):
    if not (math.isfinite(a) and math.isfinite(b)):
        return rounded(a * b + c, dtype)
    if not math.isfinite(c):
        return rounded(c, dtype)
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return rounded(exact or a * b + c, dtype)  # a Fraction's zero has no sign


def _extreme_value(pick, dtype, a, b):
    if math.isnan(a.number) or math.isnan(b.number):
        return b if math.isnan(a.number) else a
    if a.number == b.number and not a.error + a.slack + b.error + b.slack:
        return either(a, b)
    number = pick(a.number, b.number)
    return Value(number, dtype, max(a.error, b.error) if math.isfinite(number) else 0.0, max(a.slack, b.slack))


def extreme(pick, a, b):
    """The greater or the lesser of two, which is NaN only if both are."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        return b if math.isnan(a) else a if math.isnan(b) else pick(a, b)
    dtype = arithmetic_type(a, b)
    return apply(partial(_extreme_value, pick), dtype, convert(a, dtype), convert(b, dtype))


def _integer_function(name, a, b):
    if isinstance(a, Value) or isinstance(b, Value):
        return arithmetic(name, a, b)
    return ON_INTEGERS[name](a, b, DTYPES["int64"])


def _reinterpreted(dtype, x):
    if math.isnan(x.exact()):
        raise Undefined("the bits of a NaN")
    return values_of(np.array([x.number], x.dtype.numpy).view(dtype.numpy))[0]


def values_of(array):
    dtype = DTYPES[array.dtype.name]
    with np.errstate(invalid="ignore"):
        plain = array.astype(np.float64 if dtype.is_float else INT32.numpy if dtype is BOOL else dtype.numpy)
    return [Value(number, dtype) for number in plain.ravel().tolist()]


def _copysign(a, b):
    if math.isnan(b):
        raise Undefined("the sign of a NaN")
    return math.copysign(a, b)


def _test(function):
    return lambda x: apply(lambda dtype, value: Value(int(function(value.exact())), dtype), BOOL, x)


def _limit(sign, name):
    dtype = DTYPES[name]
    return Value(sign * dtype.max if dtype.is_float else dtype.max if sign > 0 else dtype.min, dtype)


def _nearest_float4(x):
    """As a float32. A tie goes to the even place among the magnitudes."""
    magnitudes = 0, 0.5, 1, 1.5, 2, 3, 4, 6
    place = min(range(8), key=lambda at: (abs(magnitudes[at] - min(abs(x), 6)), at % 2))
    return 6.0 if math.isnan(x) else math.copysign(magnitudes[place], x)


FUNCTIONS = {
    **{name: _on_floats(partial(_approximate, name)) for name in APPROXIMATE},
    **{name: partial(_integer_function, name) for name in ("ceildiv", "truncdiv", "truncmod")},
    "sqrt": _correctly_rounded(np.sqrt),
    "floor": _correctly_rounded(np.floor),
    "ceil": _correctly_rounded(np.ceil),
    "rint": _correctly_rounded(np.rint),
    "nearbyint": _correctly_rounded(np.rint),
    "trunc": _correctly_rounded(np.trunc),
    "copysign": _correctly_rounded(_copysign),
    "rounded_mul": _correctly_rounded(operator.mul),
    "ieee_mul": _correctly_rounded(operator.mul),
    "ieee_add": _correctly_rounded(operator.add),
    "ieee_sub": _correctly_rounded(operator.sub),
    "float4_e2m1fn": lambda x: _correctly_rounded(_nearest_float4)(convert(x, FLOAT32)),
    **{name: _test(getattr(math, name)) for name in ("isnan", "isinf", "isfinite")},
    "max_value": partial(_limit, 1),
    "min_value": partial(_limit, -1),
    "And": lambda a, b: convert(a, BOOL) & convert(b, BOOL),
    "Or": lambda a, b: convert(a, BOOL) | convert(b, BOOL),
    "Not": lambda a: convert(a, BOOL) == 0,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "fma": _on_floats(_fma),
    "infinity": lambda dtype: Value(math.inf, DTYPES[dtype]),
    "floordiv": operator.floordiv,
    "floormod": operator.mod,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "abs": abs,
    "max": partial(extreme, max),
    "min": partial(extreme, min),
    "clamp": lambda x, low, high: extreme(min, extreme(max, x, low), high),
    "cast": lambda x, dtype: convert(x, DTYPES[dtype]),
    "Cast": lambda dtype, x: convert(x, DTYPES[dtype]),
    "reinterpret": lambda x, dtype: apply(_reinterpreted, DTYPES[dtype], x),
}
