"""Helpers for tests."""

from tilewright.compat._drop_in import not_offered

__getattr__ = not_offered(__name__)
