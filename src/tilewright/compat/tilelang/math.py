"""Integer helpers."""

from typing import Any

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language import ceildiv

__getattr__ = not_offered(__name__)


def cdiv(a: Any, b: Any) -> Any:
    return ceildiv(a, b)


def next_power_of_2(x: int) -> int:
    return 1 << (int(x) - 1).bit_length()
