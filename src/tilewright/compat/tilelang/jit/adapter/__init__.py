"""What launches a kernel in TileLang."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
