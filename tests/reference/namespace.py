"""The `T` that a program sees here."""

import itertools
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

from reference.dtypes import DTYPES, INT32, common_type
from reference.functions import FUNCTIONS
from reference.memory import Buffer
from reference.scalars import CastLiteral, Value, common, convert
from reference.tiles import OPERATIONS


class DtypeName(str):
    def __call__(self, x):
        value = convert(x, DTYPES[self])
        return CastLiteral(value.number, value.dtype) if isinstance(x, int) and not value.dtype.is_float else value


@dataclass
class Grid:
    extents: tuple
    threads: int


@dataclass
class Parallel:
    indices: list


def serial(*bounds, **hints):
    """A run-time loop: its index is a run-time value, even between constant bounds."""
    dtype = common_type(INT32, common(*bounds))
    return (Value(index, dtype) for index in range(*bounds))


def _nest(*extents):
    indices = itertools.product(*map(serial, extents))
    return [index[0] if len(index) == 1 else index for index in indices]


def _persistent(domain, wave_size, index, group_size=8):
    """Panels of the last axis in turn, each in row-major order. A last panel that is not full still counts as one."""
    *outer, last = map(int, domain)
    width = max(1, min(group_size, last))
    panels = itertools.product(range(0, last, width), *map(range, outer), range(width))
    tiles = [(*rows, first + column) for first, *rows, column in panels][int(index) :: int(wave_size)]
    own = [[Value(at, INT32) for at in tile] for tile in tiles if tile[-1] < last]
    return [tile if outer else tile[0] for tile in own]


def _allocate_tile(machine, scope, shape, dtype):
    """Every thread runs the statement, and all get the tile that the first one made."""
    if machine.tiles_taken == len(machine.tiles):
        machine.tiles.append(Buffer(machine, scope, shape, DTYPES[dtype]))
    machine.tiles_taken += 1
    return machine.tiles[machine.tiles_taken - 1]


def _sizes(sizes, make, names, multiple=1):
    values = [make(sizes[name.strip()]) for name in names.split(",")]
    return values[0] if len(values) == 1 else values


def _annotate_safe_value(values):
    for buffer, value in values.items():
        buffer.safe_value = value


def _nothing(*args, **keywords):
    return None


def language(machine, sizes):
    """`sizes` has the extents that the arguments show, by the names that the annotations give them."""

    def alloc_var(dtype, init=0):
        return Buffer(machine, "local", (), DTYPES[dtype], [convert(init, DTYPES[dtype])])

    return SimpleNamespace(
        **{name: DtypeName(name) for name in DTYPES},
        **FUNCTIONS,
        **OPERATIONS,
        **dict.fromkeys(("serial", "Serial", "unroll", "Unroll", "vectorized", "Vectorized", "Pipelined"), serial),
        **dict.fromkeys(("sync_threads", "use_swizzle", "assume", "annotate_min_blocks_per_sm"), _nothing),
        **dict.fromkeys(("finalize_reducer", "annotate_layout", "Fragment", "pdl_sync", "pdl_trigger"), _nothing),
        Persistent=_persistent,
        get_lane_idx=lambda: Value(machine.thread % 32, INT32),
        get_warp_idx=lambda: Value(machine.thread // 32, INT32),
        alloc_reducer=lambda shape, dtype, op: _allocate_tile(machine, "fragment", shape, dtype),
        alloc_global=lambda shape, dtype: Buffer(machine, "global", shape, DTYPES[dtype]),
        GemmWarpPolicy=SimpleNamespace(Square=None, FullRow=None, FullCol=None),
        static_range=range,
        grid=_nest,
        Parallel=lambda *extents: Parallel(_nest(*extents)),
        Kernel=lambda *extents, threads=128: Grid(extents, threads),
        dynamic=partial(_sizes, sizes, partial(Value, dtype=INT32)),
        const=partial(_sizes, sizes, int),
        get_thread_binding=lambda: Value(machine.thread, INT32),
        get_block_binding=lambda dim=0: Value(machine.block[dim], INT32),
        get_grid_extent=lambda dim=0: Value(machine.grid[dim], INT32),
        alloc_shared=partial(_allocate_tile, machine, "shared"),
        alloc_fragment=partial(_allocate_tile, machine, "fragment"),
        alloc_local=lambda shape, dtype: Buffer(machine, "local", shape, DTYPES[dtype]),
        alloc_var=alloc_var,
        reshape=Buffer.reshaped,
        annotate_safe_value=_annotate_safe_value,
    )
