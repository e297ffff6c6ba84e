"""The few names of TVM that describe types and scalar expressions. There is no TVM beneath."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang.tvm import ir, testing, tirx
from tilewright.language import dtype as DataType

__all__ = ["DataType", "ir", "testing", "tir", "tirx"]
__getattr__ = not_offered(__name__)

tir = tirx
