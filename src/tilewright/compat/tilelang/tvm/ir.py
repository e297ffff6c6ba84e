"""The class of expressions."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language import Expr as PrimExpr

__all__ = ["PrimExpr"]
__getattr__ = not_offered(__name__)
