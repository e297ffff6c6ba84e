"""CUDA C++ for expressions and instructions. Each instruction becomes one small inline function."""

import math
import re
import struct
from collections import Counter
from collections.abc import Collection, Sequence

from tilewright._ir.buffers import Scope
from tilewright._ir.dtypes import DType, boolean, float32, float64, int32, int64, tensor_map, uint32, uint64
from tilewright._ir.expr import Const, Expr, Op, Sum, Var
from tilewright._ir.operators import OPERATORS
from tilewright._ir.statements import BLOCK, CLUSTER_RANK, SHARED_BASE, THREAD, Call, Print, Read, Registers, Run

PRELUDE = """\
typedef signed char i8;
typedef short i16;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
struct __align__(64) TensorMap { u64 opaque[16]; };
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
INLINE int thread_anew() { int x; asm volatile("mov.u32 %0, %%tid.x;" : "=r"(x)); return x & 1023; }
template <class T> INLINE T anew(T x) {
  if constexpr (sizeof(T) == 8) asm volatile("" : "+l"(x)); else asm volatile("" : "+r"(x));
  return x;
}
template <class T> INLINE T floor_div(T a, T b) { T q = a / b; return q - (q * b != a && (a < 0) != (b < 0)); }
template <class T> INLINE T floor_mod(T a, T b) { return a - floor_div(a, b) * b; }
template <class To, class From> INLINE To bit_cast(From x) { To y; memcpy(&y, &x, sizeof y); return y; }
template <class T> INLINE T& in_global(i64 address) { return *(T*)__cvta_global_to_generic(address); }
template <class T> INLINE T& in_shared(int address) { return *(T*)__cvta_shared_to_generic((u32)address); }
template <class T> INLINE T element(const u32* words, int i) {
  return (T)(words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8 & (1u << 8 * sizeof(T)) - 1);
}
template <class T> INLINE void set_element(u32* words, int i, T x) {
  u32 shift = i * sizeof(T) % 4 * 8, mask = (1u << 8 * sizeof(T)) - 1 << shift;
  words[i * sizeof(T) / 4] = words[i * sizeof(T) / 4] & ~mask | (u32)x << shift & mask;
}
"""

# C leaves a shift by the width or more undefined.
_SHIFTS = """\
template <class T> INLINE bool shifts_within(T n) { return n >= 0 && n < (T)(8 * sizeof(T)); }
template <class T> INLINE T shift_left(T a, T n) { return shifts_within(n) ? (T)(a << n) : (T)0; }
template <class T> INLINE T shift_right(T a, T n) { return shifts_within(n) ? (T)(a >> n) : (T)(a < 0 ? -1 : 0); }"""

BUILTINS = {
    THREAD: "threadIdx.x",
    BLOCK[0]: "blockIdx.x",
    BLOCK[1]: "blockIdx.y",
    BLOCK[2]: "blockIdx.z",
    CLUSTER_RANK: "__clusterRelativeBlockRank()",
    SHARED_BASE: "__cvta_generic_to_shared(shared_memory)",
}


def _operand(dtype: DType) -> tuple[str, str]:
    """The C type and the constraint under which a value enters inline assembly."""
    if dtype in (float32, float64):
        return dtype.cuda, "f" if dtype is float32 else "d"
    if dtype is boolean:
        return "int", "r"
    return ("u16" if dtype.bits == 8 else dtype.cuda), {8: "h", 16: "h", 32: "r", 64: "l"}[dtype.bits]


def _constant(value: Const) -> str:
    dtype = value.dtype
    if dtype is boolean:
        return "true" if value.value else "false"
    if dtype is float32:
        rounded = value.value
        if math.isfinite(rounded):
            return f"{rounded:.9e}f" if rounded != int(rounded) or abs(rounded) > 1e9 else f"{rounded}f"
        return f"__uint_as_float({struct.unpack('I', struct.pack('f', rounded))[0]:#x})"
    if dtype is float64:
        if math.isfinite(value.value):
            return repr(value.value)
        return f"bit_cast<double>({struct.unpack('Q', struct.pack('d', value.value))[0]:#x}ull)"
    suffix = {int32: "", uint32: "u", int64: "ll", uint64: "ull"}.get(dtype)
    if suffix is None:
        return f"({dtype.cuda}){value.value}"
    return f"({value.value + 1}{suffix} - 1)" if value.value == dtype.limits[0] < 0 else f"{value.value}{suffix}"


class CudaText:
    """With `read_through`, each read of the `variables` or of an integer array passes through that C++ function."""

    def __init__(
        self, read_through: str | None = None, variables: Collection[Var] = (), narrow_through: str | None = None
    ) -> None:
        self.read_through, self.variables, self.narrow_through = read_through, variables, narrow_through
        self.functions: dict[object, tuple[str, str]] = {}
        self._names: dict[object, str] = {}
        self._uses: Counter[str] = Counter()  # of each stem

    def name(self, thing: object, hint: str) -> str:
        """The author's name with a suffix, which keeps it clear of C++'s and CUDA's words."""
        if thing not in self._names:
            stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).strip("_") or "x"
            stem = f"x{stem}" if stem[0].isdigit() else stem
            self._names[thing] = f"{stem}_{self._uses[stem] or ''}"
            self._uses[stem] += 1
        return self._names[thing]

    def variable(self, var: Var) -> str:
        return self.name(var, var.name)

    def _passed(self, read: Expr, text: str) -> str:
        is_passed = self.read_through and read.dtype in (int32, uint32)
        return f"({read.dtype.cuda}){self.read_through}((int){text})" if is_passed else text

    def expr(self, node: Expr) -> str:
        match node:
            case Const():
                text = _constant(node)
                return f"({text})" if text.startswith("-") else text
            case Var():
                return self._passed(node, self.variable(node)) if node in self.variables else self.variable(node)
            case Sum():
                terms = [
                    self.expr(arg) if factor == 1 else f"{self.expr(arg)} * {self.expr(Const(factor, node.dtype))}"
                    for arg, factor in zip(node.args, node.factors, strict=True)
                ]
                if node.offset:
                    terms.append(self.expr(Const(node.offset, node.dtype)))
                return f"({' + '.join(terms)})"
            case Read():
                return self._passed(node, self._read(node)) if isinstance(node.space, Registers) else self._read(node)
        assert isinstance(node, Op)
        return self._operator(node)

    def _operator(self, node: Op) -> str:
        args, kind = [self.expr(arg) for arg in node.args], node.dtype.cuda
        if node.op == "cast" and node.dtype.is_integer and node.args[0].dtype.is_float:
            return self._to_integer(node, args[0])
        if node.op == "cast":
            return f"({self._converted(node, args[0])})"
        if node.op == "reinterpret":
            return f"bit_cast<{kind}>({args[0]})"
        if node.op in ("floordiv", "floormod", "ceildiv") and (cheaper := self._division(node, *args)):
            return f"({kind})({cheaper})"
        if node.op in ("shl", "shr") and not 0 <= node.args[1].lo <= node.args[1].hi < node.dtype.bits:
            self.functions["shifts"] = "", _SHIFTS
            return f"shift_{'left' if node.op == 'shl' else 'right'}<{kind}>({args[0]}, {args[1]})"
        operator = OPERATORS[node.op]
        if operator.helper:
            self.functions[operator.helper] = "", operator.helper
        if operator.ptx:
            function = self._function(node.op, node.op, operator.ptx, node.args, [node.dtype], pure=True)
            return f"({kind}){function}({', '.join(args)})"
        text = operator.cuda.format(*args, f="f" if node.dtype is float32 else "")
        return self._converted(node, text) if node.dtype.is_integer and node.dtype.bits < 32 else text

    def _converted(self, node: Op, text: str) -> str:
        is_passed = self.narrow_through and node.dtype.is_integer and node.dtype.bits == 16
        return f"({node.dtype.cuda})" + (f"{self.narrow_through}((int){text})" if is_passed else text)

    def _division(self, node: Op, a: str, b: str) -> str | None:
        """By a shift or a mask, or as unsigned, where the operands allow."""
        dividend, divisor = node.args
        is_power_of_two = isinstance(divisor, Const) and divisor.lo > 0 and divisor.lo.bit_count() == 1
        shift, unsigned = divisor.lo.bit_length() - 1, "u64" if node.dtype.bits == 64 else "u32"
        is_natural = dividend.lo >= 0 and divisor.lo >= 0
        if node.op == "ceildiv":  # the sum needs one more bit
            if is_natural and node.dtype in (int32, int64):
                return f"(({unsigned}){a} + ({unsigned}){b} - 1) / ({unsigned}){b}"
            return f"((i64){a} + {divisor.lo - 1}) >> {shift}" if is_power_of_two and node.dtype is int32 else None
        if is_power_of_two:
            mask = self.expr(Const(divisor.lo - 1, node.dtype))
            return f"{a} >> {shift}" if node.op == "floordiv" else f"{a} & {mask}"
        return f"({unsigned}){a} {'/' if node.op == 'floordiv' else '%'} ({unsigned}){b}" if is_natural else None

    def _to_integer(self, cast: Op, value: str) -> str:
        """C leaves a float that is out of range undefined. PTX saturates, but not always to zero for NaN."""
        source, target = cast.args[0].dtype, cast.dtype
        real, (low, high) = f"f{source.bits}", target.limits
        if target.bits == 8:  # in a register of 16 bits
            ptx = f"cvt.rzi.s16.{real} $1, $0; max.s16 $1, $1, {low}; min.s16 $1, $1, {high};"
        elif low == 0:  # without the maximum, ptxas makes all ones of a choice between 0.0 and -1.0
            ptx = f"{{.reg .{real} x; max.{real} x, $0, 0.0; cvt.rzi.u{target.bits}.{real} $1, x;}}"
        else:
            ptx = f"cvt.rzi.s{target.bits}.{real} $1, $0;"
        if source is float64 or target.bits == 64:
            zeroed = f"selp.b{max(target.bits, 16)} $1, 0, $1, p;"
            ptx = f"{{.reg .pred p; setp.nan.{real} p, $0, $0; {ptx} {zeroed}}}"
        function = self._function(ptx, f"to_{target}", ptx, cast.args, [target], pure=True)
        return f"({target.cuda}){function}({value})"

    def _read(self, read: Read) -> str:
        space, where = read.space, self.expr(read.args[0])
        if isinstance(space, Registers):
            array = self.name(space, space.name)
            return f"{array}[{where}]" if read.dtype.bits >= 32 else f"element<{read.dtype.cuda}>({array}, {where})"
        if space is Scope.CLUSTER:
            ptx = f"ld.shared::cluster.b{read.dtype.bits} $1, [$0];"
            return f"({read.dtype.cuda}){self._function(ptx, 'load_remote', ptx, read.args, [read.dtype])}({where})"
        return f"in_{space.value}<{read.dtype.cuda}>({where})"

    def write(self, space: Scope | Registers, where: Expr, value: Expr) -> str:
        place, text = self.expr(where), self.expr(value)
        if isinstance(space, Registers) and value.dtype.bits < 32:
            return f"set_element<{value.dtype.cuda}>({self.name(space, space.name)}, {place}, {text});"
        if space is Scope.CLUSTER:
            ptx = f"st.shared::cluster.b{value.dtype.bits} [$0], $1;"
            return f"{self._function(ptx, 'store_remote', ptx, (where, value), [])}({place}, {text});"
        return f"{self._read(Read(space, where, value.dtype))} = {text};"

    def print(self, line: Print) -> str:
        kinds = [
            ("%g", "double") if x.dtype.is_float else ("%llu", "u64") if x.dtype is uint64 else ("%lld", "i64")
            for x in line.values
        ]
        texts = [text.replace("%", "%%") for text in line.texts]
        form = "".join(text + code for text, (code, _) in zip(texts, [*kinds, ("\n", "")], strict=True))
        letters = "".join(chr(x) if 32 <= x < 127 and chr(x) not in '"\\?' else f"\\{x:03o}" for x in form.encode())
        values = (f", ({kind}){self.expr(value)}" for (_, kind), value in zip(kinds, line.values, strict=True))
        return f'printf("{letters}"{"".join(values)});'

    def call(self, call: Call, guard: Expr | None = None) -> str:
        """With a `guard`, the instruction is predicated, and leaves its registers as they are where that is false."""
        instruction, operands = call.instruction, call.args
        hint = re.sub(r"(?<!^)(?=[A-Z])", "_", type(instruction).__name__).lower()
        results, ptx, outputs = [result.dtype for result in call.results], instruction.ptx(), instruction.outputs
        if guard is not None:
            ptx = f"{{.reg .pred p; setp.ne.b32 p, ${len(operands)}, 0; @p {ptx}}}"
            operands, outputs, hint = (*operands, guard), dict.fromkeys(outputs, "+"), f"{hint}_if"
        function = self._function(instruction, hint, ptx, operands, results, outputs, instruction.touches_memory)
        args = [
            f"{self.name(arg.registers, arg.registers.name)} + {self.expr(arg.start)}"
            if isinstance(arg, Run)
            else self.expr(arg)
            for arg in operands
        ]
        assignment = "".join(f"const {result.dtype.cuda} {self.expr(result)} = " for result in call.results)
        return f"{assignment}{function}({', '.join(args)});"

    def _function(
        self,
        what: object,
        hint: str,
        ptx: str,
        args: Sequence[Expr | Run],
        results: list[DType],
        outputs: dict[int, str] | None = None,
        clobbers: bool = True,
        pure: bool = False,
    ) -> str:
        types = [(arg.registers.word_type, arg.count) if isinstance(arg, Run) else (arg.dtype, 0) for arg in args]
        if (key := (what, *types, *results)) not in self.functions:
            name = self.name(key, hint)
            text = _inline_assembly(name, ptx, types, results, outputs or {}, clobbers and not pure, pure)
            self.functions[key] = name, text
        return self.functions[key][0]


def _inline_assembly(
    name: str,
    ptx: str,
    types: list[tuple[DType, int]],
    results: list[DType],
    outputs: dict[int, str],
    clobbers: bool,
    pure: bool,
) -> str:
    """`types` holds each argument's type, and its length if it is a run of registers."""
    parameters, operands = [], []
    for position, (dtype, count) in enumerate(types):
        if dtype is tensor_map:
            parameters.append(f"const TensorMap& a{position}")
            operands.append([f'"l"(&a{position})'])
            continue
        kind, constraint = _operand(dtype)
        parameters.append(f"{kind}{'*' if count else ''} a{position}")
        values = [f"a{position}[{word}]" for word in range(count)] or [f"a{position}"]
        if count and constraint == "f" and position not in outputs:  # wgmma takes TF32 as plain words
            constraint, values = "r", [f"__float_as_uint({value})" for value in values]
        operands.append([f'"{outputs.get(position, "")}{constraint}"({value})' for value in values])
    operands += [[f'"={_operand(dtype)[1]}"(result)'] for dtype in results]
    written = [*outputs, *range(len(types), len(operands))]
    read = [position for position in range(len(types)) if position not in outputs]
    numbers, used = {}, 0
    for position in written + read:
        listed = ", ".join(f"%{used + word}" for word in range(len(operands[position])))
        numbers[position] = f"{{{listed}}}" if position < len(types) and types[position][1] else listed
        used += len(operands[position])
    text = re.sub(r"\$(\d+)", lambda match: numbers[int(match[1])], ptx)
    lists = [", ".join(operand for position in group for operand in operands[position]) for group in (written, read)]
    clobber = ' : "memory"' if clobbers else ""
    body = f'asm{"" if pure else " volatile"}("{text}" : {lists[0]} : {lists[1]}{clobber});'
    kind = _operand(results[0])[0] if results else "void"
    if results:
        body = f"{kind} result; {body} return result;"
    return f"INLINE {kind} {name}({', '.join(parameters)}) {{ {body} }}"
