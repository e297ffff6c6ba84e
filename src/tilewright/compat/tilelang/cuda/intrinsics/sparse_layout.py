"""The sizes of a 2:4 sparse operand's metadata."""

from tilewright import language as T
from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang.language._sparse import elements_per_word, group_size

__getattr__ = not_offered(__name__)

_OPERANDS = T.float32, T.float16, T.bfloat16, T.int8, T.uint8, T.float8_e4m3fn, T.float8_e5m2
GROUP_CONFIG = {dtype: (group_size(dtype) // 2, group_size(dtype)) for dtype in _OPERANDS}  # kept, out of
get_e_factor = elements_per_word


def get_e_replicate_factor(a_dtype: T.DType | str) -> int:
    """How many lanes of `mma.sp` read one word."""
    return 2 if T.dtype(a_dtype).bits > 8 else 1
