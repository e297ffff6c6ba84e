"""Run-time scalars, their conversions and their operators. Python's own numbers stand for build-time values."""

import math
import operator
from contextvars import ContextVar
from fractions import Fraction
from functools import partial, reduce

from reference.dtypes import BOOL, DTYPES, FLOAT32, INT32, Undefined, common_type, literal_type

# Set on a side of a selection that does not run, and only lends its type to the result: "not picked" or "undecided".
skipping = ContextVar("skipping", default=None)


class Value:
    """A correct result lies within `error` of `number`. `slack` is what a product lost in rounding: a sum that takes
    the product may fuse with it, and then does not lose that."""

    __slots__ = ("dtype", "error", "number", "slack")

    def __init__(self, number, dtype, error=0.0, slack=0.0):
        self.number, self.dtype, self.error, self.slack = number, dtype, error, slack

    def exact(self):
        if self.error and not skipping.get():
            raise Undefined("the result depends on bits that the language does not fix")
        return self.number

    def __bool__(self):
        return self.exact() != 0

    def __index__(self):
        return self.exact()

    def __repr__(self):
        return f"{self.dtype.name}({self.number})"

    def astype(self, dtype):
        return convert(self, DTYPES[dtype])

    def __neg__(self):
        return apply(partial(_signed, operator.neg), arithmetic_type(self), self)

    def __abs__(self):
        return apply(partial(_signed, abs), self.dtype, self)

    def __invert__(self):
        return apply(lambda dtype, x: Value(dtype.wrap(~x.number), dtype), self.dtype, self)


class CastLiteral(Value):
    """Such as `T.int32(-1)`. As an index it counts from the end, like the Python integer."""


class EitherZero(Value):
    """0.0 or -0.0, as the order of a sum or of a maximum decides."""

    def __init__(self, dtype):
        super().__init__(0.0, dtype)


def unknown(dtype):
    """The result of an overflow or the like. It may be anything, and so may all that is computed from it."""
    return Value(1, dtype, math.inf)


def either(a, b):
    if a.number != b.number:
        return a if math.isnan(a.number) and math.isnan(b.number) else unknown(a.dtype)
    if a.number == 0 and a.dtype.is_float and not a.error and (type(a), repr(a)) != (type(b), repr(b)):
        return EitherZero(a.dtype)
    return a


def apply(function, dtype, *operands):
    """`function(dtype, *operands)`, where that is defined."""
    if skipping.get():
        return unknown(dtype)
    for position, operand in enumerate(operands):
        if operand.error == math.inf:
            return unknown(dtype)
        if type(operand) is EitherZero:
            before, after = operands[:position], operands[position + 1 :]
            return either(*(apply(function, dtype, *before, Value(x, operand.dtype), *after) for x in (0.0, -0.0)))
    try:
        return function(dtype, *operands)
    except Undefined:
        return unknown(dtype)


def skips_effects():
    if skipping.get() == "undecided":
        raise Undefined("a side effect depends on an undefined condition")
    return skipping.get() is not None


def type_of(x):
    return x.dtype if isinstance(x, Value) else literal_type(x)


def common(*operands):
    return reduce(common_type, map(type_of, operands))


def arithmetic_type(*operands):
    dtype = common(*operands)
    return INT32 if dtype is BOOL else dtype


def float_type(*operands):
    dtype = common(*operands)
    return dtype if dtype.is_float else FLOAT32


def integer(number, dtype):
    if dtype.min <= number <= dtype.max:
        return Value(number, dtype)
    if dtype.signed and dtype.bits >= 32:
        raise Undefined(f"{dtype.name} overflows")
    return Value(dtype.wrap(number), dtype)


def rounded(number, dtype, error=0.0):
    result = dtype.round(FLOAT32.round(number) if dtype.bits < 32 else number)  # narrow floats go through float32
    if not error:
        return Value(result, dtype)
    if not abs(number) + 2 * error < dtype.max:
        raise Undefined("an inexact result may overflow")
    return Value(result, dtype, error + dtype.ulp(abs(number) + error))


def _converted(dtype, x):
    if dtype.is_float:
        return rounded(x.number, dtype, x.error)
    number = x.exact()
    if dtype is BOOL:
        return Value(int(number != 0), BOOL)
    if isinstance(number, float):
        return Value(0 if math.isnan(number) else int(min(max(number, dtype.min), dtype.max)), dtype)
    return Value(dtype.wrap(number), dtype)


def convert(x, dtype):
    if not isinstance(x, Value):
        x = Value(x, None)  # a literal rounds once, to the type that it meets
    return x if x.dtype is dtype else apply(_converted, dtype, x)


def _signed(function, dtype, x):
    return Value(function(x.number), dtype, x.error, x.slack) if dtype.is_float else integer(function(x.number), dtype)


def _sum(dtype, a, b):
    return rounded(a.number + b.number, dtype, a.error + a.slack + b.error + b.slack)


def _product(dtype, a, b):
    error = 0.0
    if a.error or b.error:
        error = abs(a.number) * b.error + abs(b.number) * a.error + a.error * b.error + math.ulp(0)
    result = rounded(a.number * b.number, dtype, error)
    if dtype.bits >= 32 and math.isfinite(a.number) and math.isfinite(b.number):
        fits_a_double = dtype.bits < 64
        exact = a.number * b.number if fits_a_double else Fraction(a.number) * Fraction(b.number)
        if exact != result.number:
            result.slack = dtype.ulp(result.number) if abs(exact) < dtype.max else math.inf
        if a.slack or b.slack:  # a factor of 1 or -1 is folded away
            result.slack += a.slack + b.slack
    return result


def divide(a, b):
    """IEEE's quotient, where Python would raise."""
    if b != 0:
        return a / b
    return math.nan if a == 0 or math.isnan(a) else math.copysign(math.inf, a) * math.copysign(1, b)


def _quotient(dtype, a, b):
    result = rounded(divide(a.exact(), b.exact()), dtype)
    result.slack = a.slack
    is_product = dtype.bits >= 32 and abs(math.frexp(b.number)[0]) == 0.5  # by a power of two, and so it may fuse
    if is_product and math.isfinite(a.number) and result.number * b.number != a.number:
        result.slack += dtype.ulp(result.number) if math.isfinite(result.number) else math.inf
    return result


def _nonzero(divisor):
    if divisor == 0:
        raise Undefined("division by zero")
    return divisor


def _float_floordiv(dtype, a, b):
    quotient = a.exact() // _nonzero(b.exact())
    if not abs(quotient) < 2 ** (dtype.precision - 2):
        raise Undefined("a float's floor division has more digits than its type")
    return rounded(quotient, dtype)


def _remainder(a, b, dtype):
    integer(a // _nonzero(b), dtype)  # as in C, the quotient must exist too
    return a % b


ON_INTEGERS = {
    "add": lambda a, b, dtype: a + b,
    "sub": lambda a, b, dtype: a - b,
    "mul": lambda a, b, dtype: a * b,
    "floordiv": lambda a, b, dtype: a // _nonzero(b),
    "mod": _remainder,
    "ceildiv": lambda a, b, dtype: -(-a // _nonzero(b)),
    "truncdiv": lambda a, b, dtype: math.trunc(Fraction(a, _nonzero(b))),
    "truncmod": lambda a, b, dtype: _remainder(a, b, dtype) and a - b * math.trunc(Fraction(a, b)),
    "lshift": lambda a, b, dtype: a << b if 0 <= b < dtype.bits else 0,
    "rshift": lambda a, b, dtype: a >> (b if 0 <= b < dtype.bits else dtype.bits),
}
ON_FLOATS = {
    "add": _sum,
    "sub": lambda dtype, a, b: _sum(dtype, a, -b),
    "mul": _product,
    "truediv": _quotient,
    "floordiv": _float_floordiv,
    "mod": lambda dtype, a, b: rounded(a.exact() % _nonzero(b.exact()), dtype),
}


def _on_integers(name, dtype, a, b):
    return integer(ON_INTEGERS[name](a.number, b.number, dtype), dtype)


def arithmetic(name, a, b):
    dtype = arithmetic_type(a, b)
    function = ON_FLOATS[name] if dtype.is_float else partial(_on_integers, name)
    return apply(function, dtype, convert(a, dtype), convert(b, dtype))


def _reflected(name, b, a):
    return arithmetic(name, a, b)


def _bitwise(operation, a, b):
    dtype = common(a, b)
    operands = convert(a, dtype), convert(b, dtype)
    return apply(lambda _, x, y: Value(operation(x.number, y.number), dtype), dtype, *operands)


def _comparison(operation, a, b):
    dtype = common(a, b)
    operands = convert(a, dtype), convert(b, dtype)
    return apply(lambda _, x, y: Value(int(operation(x.exact(), y.exact())), BOOL), BOOL, *operands)


def _method(function, argument):
    return lambda a, b: function(argument, a, b)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift"):
    setattr(Value, f"__{_name}__", _method(arithmetic, _name))
    setattr(Value, f"__r{_name}__", _method(_reflected, _name))
for _name in ("and", "or", "xor"):
    setattr(Value, f"__{_name}__", _method(_bitwise, getattr(operator, f"__{_name}__")))
    setattr(Value, f"__r{_name}__", getattr(Value, f"__{_name}__"))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Value, f"__{_name}__", _method(_comparison, getattr(operator, _name)))


def _skipped(side, reason):
    token = skipping.set(skipping.get() or reason)
    try:
        return side()
    finally:
        skipping.reset(token)


def select(condition, if_true, if_false):
    """Runs only the side that it picks. Each side is a function of no arguments."""
    if not isinstance(condition, Value):
        return if_true() if condition else if_false()
    if condition.error:
        return unknown(common(_skipped(if_true, "undecided"), _skipped(if_false, "undecided")))
    picked, other = (if_true, if_false) if condition else (if_false, if_true)
    result = picked()
    return convert(result, common(result, _skipped(other, "not picked")))


def logical_and(a, b):
    return select(a, b, lambda: a)


def logical_or(a, b):
    return select(a, lambda: a, b)


def logical_not(a):
    return a == 0 if isinstance(a, Value) else not a
