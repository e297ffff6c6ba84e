"""`T.print`."""

from typing import Any

from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Region, Scope
from tilewright._ir.dtypes import float32, int32
from tilewright._ir.expr import Expr
from tilewright._ir.statements import Print
from tilewright.language._loops import grid
from tilewright.language._reductions import scratch_like
from tilewright.language._scopes import current
from tilewright.language._threads import elect, get_block_binding, get_thread_binding
from tilewright.language._tiles import copy


def _line(*parts: str | Expr) -> None:
    texts, values = [""], []
    for part in parts:
        if isinstance(part, str):
            texts[-1] += part
        else:
            values.append(part.astype(float32 if part.dtype.is_narrow_float else int32 if part.hi == 1 else part.dtype))
            texts.append("")
    builder.emit(Print(tuple(texts), tuple(values)))


def _listed(values: list[Expr]) -> list[str | Expr]:
    return [part for value in values for part in (", ", value)][1:]


def print(obj: Any = None, msg: str = "", **selection: Any) -> None:
    """Prints a scalar or a local array from each thread that runs this, or a tile or tensor once for the block."""
    program, label = current().program, f" {msg}" if msg else ""
    block = ["block (", *_listed([get_block_binding(axis) for axis in range(len(program.grid))]), ")"]
    thread = [*block, " thread (", *_listed([get_thread_binding(x) for x in range(len(program.block_shape))]), ")"]
    if obj is None or isinstance(obj, str):
        _line(*thread, f":{label} {obj or ''}".rstrip())
    elif not isinstance(obj, Buffer | Region):
        _line(*thread, f":{label} ", arith.lift(obj))
    else:
        tile, name = obj.region, obj.region.buffer.name
        if tile.buffer.scope is Scope.FRAGMENT:
            tile = scratch_like(tile, "printed").region
            copy(obj, tile)
        private = tile.buffer.scope is Scope.LOCAL
        with builder.when(private or elect()), grid(*tile.shape).indices() as at:
            _line(*(thread if private else block), f":{label} {name}[", *_listed(list(at)), "] = ", tile[at])
