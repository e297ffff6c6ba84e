"""Layouts for `T.annotate_layout`. They are hints, and the compiler chooses its own."""

from typing import Any

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language import Fragment, Layout

__all__ = ["Fragment", "Layout", "make_linear_layout", "make_swizzled_layout"]
__getattr__ = not_offered(__name__)


def make_swizzled_layout(buffer: Any, k_major: bool = True, allow_pad: bool = True) -> Layout:
    return Layout(buffer.shape)


def make_linear_layout(buffer: Any) -> Layout:
    return Layout(buffer.shape)
