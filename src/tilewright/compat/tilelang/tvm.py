"""Programs import this name without using it. There is no TVM beneath."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
