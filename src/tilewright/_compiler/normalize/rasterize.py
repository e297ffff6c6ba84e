"""Changes the order in which a grid's blocks start, so that those that run together share more of their inputs."""

from tilewright._compiler.analysis.rewriter import Rewriter
from tilewright._ir import arith, builder
from tilewright._ir.dtypes import int32
from tilewright._ir.program import Program
from tilewright._ir.statements import BLOCK, Stmt


def rasterize(program: Program) -> None:
    """Blocks walk down a panel that is a few blocks wide, and then down the next one."""
    if program.raster is None or len(program.grid) < 2 or program.cluster > 1:
        return
    axis, width = program.raster
    extents = [arith.within(arith.cast(x, int32), 1, BLOCK[at].hi + 1) for at, x in enumerate(program.grid[:2])]
    if any(x.hi == 1 for x in extents):
        return
    across, along = extents[axis], extents[1 - axis]
    with builder.into([]) as opening, builder.standing_for(Stmt(site=program.site)):
        number = builder.let(BLOCK[1] * extents[0] + BLOCK[0], "block")
        first = builder.let(number // (along * width) * width, "panel")
        own_width = builder.let(arith.within(arith.binary("min", across - first, width), 1, width), "width")
        inside = number % (along * width)
        places = {axis: first + inside % own_width, 1 - axis: inside // own_width}
        indices = {BLOCK[at]: builder.let(arith.within(x, 0, extents[at].hi - 1), "block") for at, x in places.items()}
    program.body = opening + Rewriter(indices).block(program.body)
