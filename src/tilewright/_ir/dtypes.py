"""Element types. Each is a string equal to its name, and casts when called."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilewright._ir.overloads import overloads
from tilewright._ir.source import KernelError

if TYPE_CHECKING:
    import torch

_BY_NAME: dict[str, DType] = {}
_ALIASES = {"float": "float32", "half": "float16", "double": "float64", "int": "int32", "float8_e4m3": "float8_e4m3fn"}
_ALIASES |= {"uint": "uint32", "handle": "uint64", "tfloat32": "float32"}  # `T.gemm` multiplies any float32 as TF32


class DType(str):
    bits: int
    bytes: int
    cuda: str

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)

    def __call__(self, value: Any = ..., upper: Any = None) -> Any:
        """Without a value, a run-time size of its own. A pair takes two values."""
        if upper is not None:
            return overloads.pair(value, upper, self)
        return overloads.new_size(self) if value is ... else overloads.convert(value, self)

    @cached_property
    def is_float(self) -> bool:
        return "float" in self and not self.is_pair

    @cached_property
    def is_pair(self) -> bool:
        """Two floats in one element, which can be moved and reinterpreted, but takes no arithmetic."""
        return self.endswith("x2")

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self

    @cached_property
    def is_narrow_float(self) -> bool:
        """Held as bits, and computed in float32."""
        return self.is_float and self.bits < 32

    @cached_property
    def limits(self) -> tuple[int, int]:
        if self.startswith("int"):
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self == "bool" else (1 << self.bits) - 1

    @property
    def storage(self) -> DType:
        """The type of the caller's tensor, which holds two 4-bit elements in each of its own."""
        return float4_e2m1fn_x2 if self is float4_e2m1fn else int8 if self is int4 else self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.is_pair:
            return UNSIGNED[self.bits].numpy
        if self.is_narrow_float and self != "float16":
            import ml_dtypes  # takes most of a second, so only on demand

            return np.dtype(getattr(ml_dtypes, self))
        return np.dtype(str(self.storage))

    def as_torch(self) -> torch.dtype:
        import torch

        return getattr(torch, self.storage)


def _define(name: str, bits: int, cuda: str) -> DType:
    dtype = _BY_NAME[name] = DType(name)
    dtype.bits, dtype.bytes, dtype.cuda = bits, max(bits // 8, 1), cuda
    return dtype


boolean = _define("bool", 8, "bool")
int4 = _define("int4", 4, "i8")  # stored as FP4 is, and computed in int32
int8 = _define("int8", 8, "i8")
int16 = _define("int16", 16, "i16")
int32 = _define("int32", 32, "int")
int64 = _define("int64", 64, "i64")
uint8 = _define("uint8", 8, "u8")
uint16 = _define("uint16", 16, "u16")
uint32 = _define("uint32", 32, "u32")
uint64 = _define("uint64", 64, "u64")
float4_e2m1fn = _define("float4_e2m1fn", 4, "u8")  # two to a byte in global memory, and one on the chip
float8_e4m3fn = _define("float8_e4m3fn", 8, "u8")
float8_e5m2 = _define("float8_e5m2", 8, "u8")
float16 = _define("float16", 16, "u16")
bfloat16 = _define("bfloat16", 16, "u16")
float32 = _define("float32", 32, "float")
float64 = _define("float64", 64, "double")
float4_e2m1fn_x2 = _define("float4_e2m1fn_x2", 8, "u8")
float16x2 = _define("float16x2", 32, "u32")
bfloat16x2 = _define("bfloat16x2", 32, "u32")
tensor_map = _define("tensor_map", 1024, "TensorMap")

UNSIGNED = {8: uint8, 16: uint16, 32: uint32, 64: uint64}


def as_dtype(name: Any) -> DType:
    """The type that a string, a PyTorch or NumPy dtype, or a Python type names."""
    if isinstance(name, DType):
        return name
    text = (name.__name__ if isinstance(name, type) else str(name)).removeprefix("torch.")
    found = _BY_NAME.get(_ALIASES.get(text, text))
    if found is None:
        raise KernelError(f"the dtype {name!r} is not supported")
    return found
