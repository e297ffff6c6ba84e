"""Of TileLang's model of the hardware, only the count of multiprocessors is offered."""

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)
