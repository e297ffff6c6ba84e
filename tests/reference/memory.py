"""Buffers, their regions, and who may touch an element when."""

import copy
import math

from reference.dtypes import Undefined
from reference.scalars import CastLiteral, Value, convert, skipping, skips_effects, unknown
from reference.sums import Sum


class Accesses:
    """Finds races among actors that run in any order: the blocks of a grid, or the iterations of a `T.Parallel`."""

    def __init__(self, actors):
        self.actors, self.actor, self.seen = actors, None, {}

    def note(self, buffer, offset, kind):
        """Accesses of one kind commute: reads, the same atomic, or stores of the same number."""
        earlier = self.seen.setdefault((id(buffer.cells), offset), {})
        for other_kind, actor in earlier.items():
            if other_kind != kind and actor != self.actor:
                raise Undefined(f"two {self.actors} race for an element")
        earlier[kind] = self.actor if earlier.get(kind, self.actor) == self.actor else "several"


class Machine:
    """Where the evaluation stands."""

    def __init__(self):
        self.grid, self.block, self.thread = (), (), 0
        self.among_blocks, self.among_iterations = Accesses("blocks"), None
        self.stores = {}  # of this statement: all threads read before any writes
        self.tiles, self.tiles_taken = [], 0  # that this statement allocates; how many of them this thread has
        self.was_collective = False  # the statement was a tile operation, which the threads do once between them

    def note(self, buffer, offset, kind):
        if buffer.is_read_only or buffer.scope == "local":
            return
        if buffer.scope == "global":
            self.among_blocks.note(buffer, offset, kind)
        if self.among_iterations:
            self.among_iterations.note(buffer, offset, kind)

    def commit(self):
        for (_, offset), (buffer, value) in self.stores.items():
            buffer.write(offset, value)
        self.stores.clear()


class Buffer:
    """Row-major cells, each a Value, or None until it is written."""

    def __init__(self, machine, scope, shape, dtype, cells=None, is_read_only=False):
        self.machine, self.scope, self.element_type, self.is_read_only = machine, scope, dtype, is_read_only
        self.shape = tuple(shape) if isinstance(shape, tuple | list) else (shape,)
        self.cells = [None] * math.prod(self.shape) if cells is None else cells
        self.dtype, self.safe_value = dtype.name, 0
        self.sums = {}  # by offset: the atomic additions since the last store

    def reshaped(self, shape):
        view = copy.copy(self)
        view.shape = tuple(shape)
        return view

    def offset(self, index):
        """None for a global element that is out of bounds."""
        offset = 0
        for position, extent in zip(index, self.shape, strict=True):
            if not 0 <= position < extent:
                if self.scope == "global":
                    return None
                raise Undefined(f"{index} is outside a {self.scope} buffer of shape {self.shape}")
            offset = offset * extent + position
        return offset

    def read(self, offset):
        if offset is None:
            return convert(self.safe_value, self.element_type)
        self.machine.note(self, offset, "read")
        if self.cells[offset] is None:
            raise Undefined(f"a {self.scope} element is read before it is written")
        return self.cells[offset]

    def write(self, offset, value):
        value = convert(value, self.element_type)
        if offset is not None:
            self.machine.note(self, offset, value.number)
            self.cells[offset] = value
            self.sums.pop(offset, None)

    def update(self, offset, combine, value):
        """An atomic, which returns the old value. A `combine` of None adds."""
        if offset is None:
            return convert(0, self.element_type)
        self.machine.note(self, offset, combine)
        old = self.cells[offset]
        if old is None:
            raise Undefined(f"a {self.scope} element is updated before it is written")
        if combine is None and offset not in self.sums:
            self.sums[offset] = Sum(self.element_type)
            self.sums[offset].add(old)
        value = convert(value, self.element_type)
        if combine is None:
            self.sums[offset].add(value)
            self.cells[offset] = self.sums[offset].total()
        else:
            self.sums.pop(offset, None)
            self.cells[offset] = combine(old, value)
        return old

    def _element(self, index):
        return self.offset(list(map(position_on, index if isinstance(index, tuple) else (index,), self.shape)))

    def __getitem__(self, index):
        return unknown(self.element_type) if skipping.get() else self.read(self._element(index))

    def __setitem__(self, index, value):
        if skips_effects():
            return
        offset, value = self._element(index), convert(value, self.element_type)
        if self.scope == "local" or self.machine.among_iterations or offset is None:
            self.write(offset, value)
            return
        _, first = self.machine.stores.setdefault((id(self.cells), offset), (self, value))
        if first is not value and repr(first) != repr(value):
            raise Undefined("two threads store different values in an element")


def position_on(index, extent):
    """Only a literal counts from the end."""
    number = index.exact() if isinstance(index, Value) else index
    return number + extent if number < 0 and isinstance(index, int | CastLiteral) else number


class Region:
    """A box in a buffer. With no slice it is one element, or the corner of a box like the other side of a copy."""

    def __init__(self, buffer, index=None):
        if index is None:
            index = (slice(None),) * len(buffer.shape)
        index = index if isinstance(index, tuple) else (index,)
        self.buffer, self.starts, self.extents = buffer, [], []
        self.is_element = not any(isinstance(part, slice) for part in index)
        self.sliced_axes = [axis for axis, part in enumerate(index) if isinstance(part, slice)]
        self.run_time_axes = []  # those whose extent is a run-time value
        for axis, (part, extent) in enumerate(zip(index, buffer.shape, strict=True)):
            if isinstance(part, slice):
                start = 0 if part.start is None else position_on(part.start, extent)
                stop = extent if part.stop is None else position_on(part.stop, extent)
                if isinstance(part.start, Value) or isinstance(part.stop, Value):
                    self.run_time_axes.append(axis)
            else:
                start = position_on(part, extent)
                stop = start + 1
            self.starts.append(start)
            self.extents.append(max(stop - start, 0))

    def long_axes(self):
        return [axis for axis, extent in enumerate(self.extents) if extent != 1]

    def offsets(self):
        offsets = [0]
        for start, extent, size in zip(self.starts, self.extents, self.buffer.shape, strict=True):
            line = [position if 0 <= position < size else None for position in range(start, start + extent)]
            offsets = [None if row is None or at is None else row * size + at for row in offsets for at in line]
        if self.buffer.scope != "global" and None in offsets:
            raise Undefined(f"a region leaves a {self.buffer.scope} buffer of shape {self.buffer.shape}")
        return offsets

    def read(self):
        return [self.buffer.read(offset) for offset in self.offsets()]

    def write(self, values):
        for offset, value in zip(self.offsets(), values, strict=True):
            self.buffer.write(offset, value)

    # A macro's `T.Ref` parameter is a region of one element, which it reads and writes as a variable.
    def __getitem__(self, _):
        return self.buffer[tuple(Value(start, None) for start in self.starts)]

    def __setitem__(self, _, value):
        self.buffer[tuple(Value(start, None) for start in self.starts)] = value


def region(container, index):
    """What `container[index]` means as an operand of a tile operation. The container may also be a list of tiles."""
    return Region(container, index) if isinstance(container, Buffer) else container[index]
