"""`T.call_extern`, for those of CUDA's own functions whose meaning the simulator knows."""

from collections.abc import Callable
from typing import Any

from tilewright import language as T
from tilewright._ir import arith, builder
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Refused
from tilewright.compat.tilelang.language._warps import match_any_sync
from tilewright.compat.tilelang.tvm import tirx

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "__match_any_sync": lambda mask, value: match_any_sync(value, mask),
    "__float2half_rz": lambda x: arith.call("truncate_to_float16", T.float32(x)),
    "__tanhf": lambda x: T.fast_tanh(T.float32(x)),
}


def call_extern(dtype: Any, func_name: str, *args: Any) -> T.Expr | None:
    if func_name in _FUNCTIONS:
        return T.cast(_FUNCTIONS[func_name](*args), dtype)
    message = (
        f"T.call_extern of `{func_name}` is not offered by Tilewright: raw C cannot be simulated. It takes only "
        f"{', '.join(_FUNCTIONS)}; write any other function in the tile language, as a @T.macro"
    )
    if dtype != "handle":
        raise KernelError(message)
    # A call with no result may be a marker, which a pass of its author's removes.
    builder.emit(Refused(tirx.Call([tirx.StringImm(func_name), *args]), message))
    return None
