"""Types for the annotations of macros and helper classes. They mean nothing to the tracer."""

from typing import TypeAlias

from tilewright._ir.buffers import Buffer, Region
from tilewright._ir.expr import Expr

# A scalar that is known either at run time or already at build time.
Int: TypeAlias = Expr | int
Float: TypeAlias = Expr | float
Bool: TypeAlias = Expr | bool

GlobalTensor: TypeAlias = Buffer
SharedTile: TypeAlias = Buffer
RegisterTile: TypeAlias = Buffer  # from `T.alloc_fragment`
Tile: TypeAlias = Buffer | Region  # any of those, or a slice of one
