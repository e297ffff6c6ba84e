"""A package on the path by which programs import from MindIE-SD."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
