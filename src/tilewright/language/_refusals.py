"""Says why a name of TileLang's is missing."""

import difflib
import re
from collections.abc import Iterable

from tilewright._ir.source import KernelError

_REASONS = {
    r"attr|evaluate|comm_reducer|thread_binding|alloc_buffer|match_buffer|sblock|tvm_.*|ptx_.*": "is a part of TVM",
    r"call_extern|call_pure_extern|import_source|access_ptr|address_of": "needs raw C, which cannot be simulated",
    r"tcgen05_.*|alloc_tmem|clc_.*|float4_.*|.*mfma.*|.*fnuz": "is for other hardware",
}


class Refused(KernelError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


def refusal(name: str, offered: Iterable[str]) -> Refused:
    reason = next((f": it {text}" for pattern, text in _REASONS.items() if re.fullmatch(pattern, name)), "")
    close = difflib.get_close_matches(name, [known for known in offered if known[0] != "_"], 1, 0.85)
    advice = f"; did you mean T.{close[0]}?" if close and not reason else reason
    return Refused(f"T.{name} is not offered by Tilewright{advice}")
