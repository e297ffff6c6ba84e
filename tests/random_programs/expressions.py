"""Random scalar expressions."""

import math
from typing import NamedTuple

from reference.dtypes import BOOL, DTYPES, FLOAT32, INT32, common_type, literal_type
from reference.functions import APPROXIMATE

from random_programs.arguments import extremes

ALL_TYPES = list(DTYPES.values())
INTEGERS = [dtype for dtype in ALL_TYPES if not dtype.is_float and dtype is not BOOL]
FLOATS = [dtype for dtype in ALL_TYPES if dtype.is_float and dtype.bits > 8]
_COMPARISONS = "<", "<=", ">", ">=", "==", "!="
_ONE_OPERAND = [name for name in APPROXIMATE if name != "pow"] + ["sqrt", "floor", "ceil", "rint"] * 2
_ONE_OPERAND += ["trunc", "nearbyint"]
_TWO_OPERANDS = ["pow", "rounded_mul", "copysign", "ieee_add", "ieee_sub", "ieee_mul"]


class Term(NamedTuple):
    text: str
    dtype: object

    def __str__(self):
        return self.text


def spelled(number):
    if isinstance(number, float) and not math.isfinite(number):
        return f'float("{number}")'
    return f"({number!r})" if repr(number).startswith("-") else repr(number)


def cast(term, dtype):
    return Term(f"T.{dtype.name}({term})", dtype)


def _result_type(*terms):
    dtype = terms[0].dtype
    for term in terms[1:]:
        dtype = common_type(dtype, term.dtype)
    return dtype


def _arithmetic(text, *terms):
    dtype = _result_type(*terms)
    return Term(text, INT32 if dtype is BOOL else dtype)


class Expressions:
    """`leaf()` gives a run-time operand. A wild expression may have any operator and any constant. A tame one keeps
    small integers small and exact, so that branches, indices and matrix products can use its value."""

    def __init__(self, choices, leaf, is_wild):
        self.choices, self.leaf, self.is_wild = choices, leaf, is_wild

    def value(self, depth):
        if depth <= 0:
            term = self.constant() if self.is_wild and self.choices.chance(12) else self.leaf()
            is_only_stored = term.dtype.is_float and term.dtype.bits == 8
            return cast(term, self.choices.pick(FLOATS)) if is_only_stored else term
        forms = {self.sum: 6, self.division: 3, self.extreme: 2, self.selection: 2, self.sign: 1, self.comparison: 1}
        forms |= {self.conversion: 3 if self.is_wild else 1, self.bits: 2 if self.is_wild else 1}
        if self.is_wild:
            forms |= {self.shift: 2, self.function: 3, self.reinterpretation: 1, self.folded: 1, self.float4: 1}
        return self.choices.weighted(forms)(depth - self.choices.pick((1, 1, 2)))

    def integer(self, depth):
        term = self.value(depth)
        return cast(term, self.choices.pick(INTEGERS) if self.is_wild else INT32) if term.dtype.is_float else term

    def constant(self):
        dtype = self.choices.pick([*INTEGERS, *FLOATS, BOOL])
        if dtype is not BOOL and self.choices.chance(15):
            return Term(f'T.{self.choices.pick(("max", "min"))}_value("{dtype.name}")', dtype)
        return cast(spelled(self.choices.pick(extremes(dtype))), dtype)

    def literal(self, may_be_float=True):
        if not self.is_wild or self.choices.chance(50):
            number = self.choices.pick((1, 2, 3, 0, -1, 4, 5, -2, 8))
        elif may_be_float and self.choices.chance(50):
            number = self.choices.pick(extremes(FLOAT32))
        else:
            number = self.choices.pick(extremes(DTYPES["int64"] if self.choices.chance(15) else INT32))
        return Term(spelled(number), literal_type(number))

    def pair(self, depth, only_integers=False):
        """Two operands, of which one at least is a run-time value. Half of the pairs share a type."""
        operand = self.integer if only_integers else self.value
        first = operand(depth)
        if self.choices.chance(30):
            second = self.literal(may_be_float=not only_integers)
        else:
            second = operand(depth)
            if self.is_wild and second.dtype is not first.dtype and self.choices.chance(35):
                second = cast(second, first.dtype)
        return (second, first) if self.choices.chance(25) else (first, second)

    def sum(self, depth):
        a, b = self.pair(depth)
        return _arithmetic(f"({a} {self.choices.pick('+-*')} {b})", a, b)

    def division(self, depth):
        if self.is_wild and self.choices.chance(65):
            a, b = self.pair(depth)
            b = Term("7", INT32) if b.text == "0" else b
        else:
            a, b = self.value(depth), Term(spelled(self.choices.pick((2, 3, 4, 7, 16, -3, -4, 1))), INT32)
        forms = ["({} % {})", "({} // {})"]
        if not _result_type(a, b).is_float:
            forms += [f"T.{name}({{}}, {{}})" for name in ("ceildiv", "truncdiv", "truncmod")]
        elif self.is_wild:
            forms += ["({} / {})"]
        return _arithmetic(self.choices.pick(forms).format(a, b), a, b)

    def extreme(self, depth):
        if self.choices.chance(20):
            x, low = self.value(depth), self.choices.between(0, 3)
            return _arithmetic(f"T.clamp({x}, {low}, {low + self.choices.between(0, 9)})", x, Term("", INT32))
        a, b = self.pair(depth)
        return _arithmetic(f"T.{self.choices.pick(('max', 'min'))}({a}, {b})", a, b)

    def comparison(self, depth):
        a, b = self.pair(depth)
        return Term(f"({a} {self.choices.pick(_COMPARISONS)} {b})", BOOL)

    def condition(self, depth):
        form = self.choices.between(0, 13)
        if form == 12:
            name, a, b = self.choices.pick(("And", "Or")), self.comparison(depth), self.comparison(depth)
            return Term(self.choices.pick(("T.{}({}, {})", "T.Not(T.{}({}, {}))")).format(name, a, b), BOOL)
        if form == 13:
            return Term(f"T.{self.choices.pick(('isnan', 'isinf', 'isfinite'))}({self.value(depth)})", BOOL)
        if form < 7:
            return self.comparison(depth)
        if form == 7:
            return Term(f"(not {self.value(depth)})", BOOL)
        if form == 8 and not self.is_wild:
            return Term(f"({self.literal()} <= {self.value(depth)} < {self.value(depth)})", BOOL)
        return Term(f"({self.comparison(depth)} {self.choices.pick(('and', 'or'))} {self.comparison(depth)})", BOOL)

    def selection(self, depth):
        a, b = self.pair(depth)
        if self.choices.chance(6):
            a = self.value(depth)
            return Term(f"({a} {self.choices.pick(('or', 'and'))} {b})", _result_type(a, b))
        form = self.choices.pick(("T.if_then_else({0}, {1}, {2})", "({1} if {0} else {2})", "T.Select({0}, {1}, {2})"))
        return Term(form.format(self.condition(depth - 1), a, b), _result_type(a, b))

    def sign(self, depth):
        x = self.value(depth)
        if x.dtype is BOOL:
            return Term(f"(not {x})", BOOL)
        return Term(self.choices.pick(("(-{})", "T.abs({})")).format(x), x.dtype)

    def conversion(self, depth):
        x = self.value(depth)
        dtype = self.choices.pick(ALL_TYPES if self.is_wild else [INT32, FLOAT32, DTYPES["int64"], DTYPES["float16"]])
        form = self.choices.pick(("T.{1}({0})", 'T.cast({0}, "{1}")', "{0}.astype(T.{1})"))
        term = Term(form.format(x, dtype.name), dtype)
        return cast(term, self.choices.pick(FLOATS)) if dtype.is_float and dtype.bits == 8 else term

    def bits(self, depth):
        if self.choices.chance(20):
            x = self.integer(depth)
            return Term(self.choices.pick(("(~{})", "T.bitwise_not({})")).format(x), x.dtype)
        a, b = self.pair(depth, only_integers=True)
        forms = [f"({a} {sign} {b})" for sign in "&|^"] + [f"T.bitwise_{x}({a}, {b})" for x in ("and", "or", "xor")]
        return Term(self.choices.pick(forms), _result_type(a, b))

    def shift(self, depth):
        x = self.integer(depth)
        if self.choices.chance(50):
            count = Term(str(self.choices.pick((1, 0, 3, 7, 15, 24, max(x.dtype.bits, 32) - 1))), INT32)
        elif self.choices.chance(30):
            count = self.integer(depth)
        else:
            dtype = self.choices.pick([INT32, x.dtype if x.dtype is not BOOL else INT32])
            count = cast(f"{self.integer(depth)} & {min(x.dtype.bits, 32) - 1}", dtype)
        return _arithmetic(f"({x} {self.choices.pick(('>>', '<<'))} {count})", x, count)

    def function(self, depth):
        name = self.choices.pick(_ONE_OPERAND + _TWO_OPERANDS + ["fma", "fma", "pow"])
        operands = [self.value(depth) for _ in range(3 if name == "fma" else 2 if name in _TWO_OPERANDS else 1)]
        if name.startswith("fast_"):
            operands = [cast(operands[0], FLOAT32)]
        dtype = _result_type(*operands)
        return Term(f"T.{name}({', '.join(map(str, operands))})", dtype if dtype.is_float else FLOAT32)

    def float4(self, depth):
        return cast(f"T.float4_e2m1fn({self.value(depth)})", FLOAT32)

    def reinterpretation(self, depth):
        x = self.value(depth)
        if x.dtype is BOOL:
            return x
        dtype = self.choices.pick([other for other in INTEGERS + FLOATS if other.bits == x.dtype.bits])
        return Term(f'T.reinterpret({x}, "{dtype.name}")', dtype)

    def folded(self, depth):
        """A function of Python numbers alone, which the tracer computes."""
        if self.choices.chance(50):
            name = self.choices.pick(("ceildiv", "truncdiv", "truncmod", "floordiv", "floormod"))
            operands = self.choices.between(-9, 9), self.choices.pick((2, 3, -2, -3))
            return cast(f"T.{name}{operands}", INT32)
        a, b = (spelled(self.choices.pick((1.0, -2.5, math.inf, math.nan))) for _ in range(2))
        return cast(f"T.{self.choices.pick(('max', 'min'))}({a}, {b})", FLOAT32)
