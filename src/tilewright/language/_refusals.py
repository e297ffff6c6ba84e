"""Says why a name of TileLang's is missing."""

import difflib
import re
from collections.abc import Iterable

from tilewright._ir.source import KernelError

_REASONS = {
    r"call_(pure_)?extern|import_source|address_of|create_tma_descriptor|CUDASourceCodeKernel": (
        "needs raw C, which cannot be simulated; write the function in the tile language, as a @T.macro"
    ),
    r"tcgen05_.*|alloc_tmem|clc_.*|float[46]_.*|.*mfma.*|.*fnuz": "is for other hardware; on Hopper, use T.gemm",
    r"gemm_sp.*": "multiplies a 2:4 sparse operand; expand that and use T.gemm, as `tilelang.language.gemm_sp` does",
    r"ptx_(mma|wgmma|ldmatrix).*": "names registers and lanes; use T.gemm or T.wgmma_gemm on tiles",
    r"match_buffer|sblock.*|tvm_.*|ptx_.*": "is a part of TVM; write it with T.Tensor, T.copy and T.Parallel",
}


class Refused(KernelError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


def refusal(name: str, offered: Iterable[str]) -> Refused:
    reason = next((f": it {text}" for pattern, text in _REASONS.items() if re.fullmatch(pattern, name)), "")
    close = difflib.get_close_matches(name, [known for known in offered if known[0] != "_"], 1, 0.85)
    advice = f"; did you mean T.{close[0]}?" if close and not reason else reason
    return Refused(f"T.{name} is not offered by Tilewright{advice}")
