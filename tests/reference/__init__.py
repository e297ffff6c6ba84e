"""What an inferred-level tile program means: a slow evaluator of its Python source, written from docs/language.md.

It shares no code with tilewright. It runs block by block, thread by thread and iteration by iteration, on Python's own
numbers. Where the language promises no value, as after a signed overflow, it marks the element as unknown. Where it
promises nothing of the whole run, as after a race or a branch on an unknown value, it raises `Undefined`.
"""

from reference.dtypes import DTYPES, Undefined
from reference.interpreter import Result, evaluate

__all__ = ["DTYPES", "Result", "Undefined", "evaluate"]
