"""Of TileLang's CUDA back end, only a layout hint and the sizes of sparse metadata are offered."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
