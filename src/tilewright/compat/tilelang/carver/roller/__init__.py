"""The roller is not offered. Give the tuner a list of configurations."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
