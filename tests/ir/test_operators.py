"""Holds each entry of the operator table to its NumPy meaning, in the simulator and on the GPU."""

import numpy as np
import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright._ir import builder
from tilewright._ir.expr import Op
from tilewright._ir.operators import OPERATORS

COUNT = 512
NARROW = "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"
TESTS = {"lt": 2, "le": 2, "eq": 2, "ne": 2}
SHARED = {"add": 2, "sub": 2, "mul": 2, "neg": 1, "max": 2, "min": 2, "abs": 1, **TESTS}
FUNCTIONS = ["floor", "ceil", "rint", "sqrt", "rsqrt", "exp", "exp2", "log", "log2", "tanh", "sin", "cos", "erf"]
FUNCTIONS += ["trunc", "log1p", "expm1", "tan", "atan"]
FLOATS = SHARED | dict.fromkeys(FUNCTIONS, 1) | {"div": 2, "pow": 2, "fma": 3}
FLOATS |= {"float_floordiv": 2, "float_floormod": 2, "copysign": 2}
DIVISIONS = dict.fromkeys(["floordiv", "floormod", "ceildiv", "truncdiv", "truncmod"], 2)
INTEGERS = SHARED | DIVISIONS | dict.fromkeys(["bitand", "bitor", "bitxor", "shl", "shr"], 2) | {"invert": 1}

# For each type of argument, the operators that take it and how many arguments each has.
ARITIES = {
    "float32": FLOATS
    | dict.fromkeys(
        ["fast_exp2", "fast_log2", "fast_rcp", "fast_tanh", "float_bits", *(f"to_{name}" for name in NARROW)], 1
    )
    | dict.fromkeys(["rounded_mul", "rounded_add", *(f"pack_{name}" for name in NARROW)], 2)
    | {"truncate_to_float16": 1, "saturate_int8": 1, "saturate_int8x4": 4},
    "float64": FLOATS | {"rounded_mul64": 2, "rounded_add64": 2},
    "int32": INTEGERS | {"uniform": 1, "within": 3},
    "int64": INTEGERS | {"opaque": 1},
    "uint32": {"pick_bytes": 3, "popcount": 1, "mul_bfloat16x2": 2, "widen_e4m3x2_0": 1, "widen_e4m3x2_2": 1},
    "bool": {"and": 2, "or": 2, "not": 1, "select": 3},
    **{name: {f"from_{name}": 1} for name in NARROW},
}


def arguments(name, dtype, rng):
    kind = T.dtype(dtype).numpy
    if dtype in (*NARROW, "uint32"):
        return rng.integers(0, 256, (4, COUNT * kind.itemsize), np.uint8).view(kind)
    if dtype == "bool":
        return rng.integers(0, 2, (4, COUNT)).astype(kind)
    if "int" in dtype:
        values = rng.integers(1, 40, (4, COUNT)) * rng.choice([-1, 1], (4, COUNT))
        values[1] = values[1] % 20 if name in ("shl", "shr") else values[1]
        return (values[:, :1].repeat(COUNT, 1) if name == "uniform" else values).astype(kind)
    if name.startswith(("to_", "pack_", "truncate_")):
        return (rng.standard_normal((4, COUNT)) * 10.0 ** rng.integers(-9, 7, (4, COUNT))).astype(kind)
    if name.startswith("saturate_"):
        return rng.choice([*np.arange(-140, 140, 0.25), np.nan, np.inf, -1e30], (4, COUNT)).astype(kind)
    values = rng.uniform(-2, 2, (4, COUNT)).astype(kind)
    values[1, :8], values[0, 8:12] = values[0, :8], [0.5, 1.5, -0.5, np.nan]
    return values


def as_tensor(array, device):
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(np.ascontiguousarray(array).view(np.uint8)).view(dtype).to(device)


@pytest.mark.parametrize("dtype", ARITIES)
def test_operators(device, dtype):
    arities, rng = ARITIES[dtype], np.random.default_rng(0)

    @T.prim_func
    def kernel(x: T.Tensor((len(arities), 4, COUNT), dtype), out: T.Tensor((len(arities), COUNT), "float64")):
        with T.Kernel(COUNT // 128) as block:
            i = block * 128 + T.get_thread_binding()
            for row, (name, arity) in enumerate(arities.items()):
                args = tuple(builder.let(x[row, position, i], "argument") for position in T.static_range(arity))
                out[row, i] = Op(name, args, OPERATORS[name].result or T.dtype(dtype))

    inputs = np.stack([arguments(name, dtype, rng) for name in arities])
    out = torch.empty(len(arities), COUNT, dtype=torch.float64, device=device)
    tw.compile(kernel)(as_tensor(inputs, device), out)
    for (name, arity), args, result in zip(arities.items(), inputs, out.cpu().numpy(), strict=True):
        with np.errstate(all="ignore"):
            right = OPERATORS[name].compute(*args[:arity]).astype(np.float64)
        bound = OPERATORS[name].error
        np.testing.assert_allclose(result, right, rtol=bound, atol=bound, err_msg=name)


def test_every_operator_has_a_case():
    assert set().union(*ARITIES.values()) == set(OPERATORS)
