"""Timing, under the name of its module in TileLang."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._profiler import do_bench

__all__ = ["do_bench"]
__getattr__ = not_offered(__name__)
