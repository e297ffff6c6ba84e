"""A program while it is being written: its lines, its tensors and tiles, and what an expression may read."""

import itertools
import math
from contextlib import contextmanager
from dataclasses import dataclass

from reference.dtypes import BOOL, DTYPES, FLOAT32, INT32

from random_programs.arguments import extremes
from random_programs.expressions import ALL_TYPES, Expressions, Term, spelled

FLAG_COUNT = 8
_TAME_TYPES = [INT32] * 5 + [FLOAT32] * 5 + [DTYPES["float16"]] * 2 + ALL_TYPES
_AWKWARD_NAMES = "_0", "β1", "register", "threadIdx", "float4", "asm", "this", "half", "_", "名", "M_PI", "linux"

_MACROS = {
    "bump": "def bump(x: T.Ref):\n    x += 1\n    return x",
    "exchange": "def exchange(x: T.Ref, new):\n    old = x\n    x = new\n    return old",
    "overwrite": "def overwrite(x: T.Ref, copied):\n    x = 2\n    return copied + x",
    "raise_to": "def raise_to(x: T.Ref, floor):\n    if x < floor:\n        x = floor",
    "relay": (
        "def relay(source, target):\n    stop = T.alloc_shared(source.shape, source.dtype)\n"
        "    T.copy(source, stop)\n    T.copy(stop, target)"
    ),
}


@dataclass(frozen=True)
class Tile:
    name: str
    shape: tuple
    dtype: object
    scope: str

    def __str__(self):
        return self.name

    def at(self, indices):
        return Term(f"{self.name}[{', '.join(map(str, indices))}]", self.dtype)


@dataclass(frozen=True)
class Output:
    """A tensor that the kernel writes. Each block has `rows` of its first axis, or all blocks share it."""

    name: str
    dtype: object
    copy_index: tuple
    rows: int | None

    def row(self, index):
        return f"{index}" if self.rows is None else f"block * {self.rows} + {index}"

    def at(self, indices):
        return Term(
            f"{self.name}[{', '.join(map(str, (*self.copy_index, self.row(indices[0]), *indices[1:])))}]", self.dtype
        )

    def between(self, ends):
        (start, stop), *others = ends
        slices = [f"{self.row(start)} : {self.row(stop)}", *(f"{start} : {stop}" for start, stop in others)]
        return f"{self.name}[{', '.join((*self.copy_index, *slices))}]"


class Writer:
    """With `is_repeated`, the grid has one more axis of `COPIES` blocks, which all solve the same problem, each into
    its own part of the outputs. So a launch can fill a GPU, and the reference need solve it only once."""

    def __init__(self, choices, *, is_wild, is_repeated, threads, blocks, sizes):
        self.choices, self.is_wild, self.is_repeated = choices, is_wild, is_repeated
        self.threads, self.blocks, self.sizes = threads, blocks, sizes
        self.is_eager, self.has_awkward_names = choices.chance(8), choices.chance(6)
        self.lines, self.depth, self.numbers, self.taken_names = [], 0, itertools.count(), set()
        self.annotated = []  # these hold for the whole kernel, so they come first
        self.workspaces = []  # their allocations stand before the launch
        self.annotations, self.arguments, self.declarations, self.macros = {}, {}, [], {}
        self.tiles, self.inputs, self.flags = [], [], None
        self.counters = ["block"]  # run-time integers from 0 to 9 or so, which all threads agree on
        self.nesting = 0

    def name(self, stem):
        if self.has_awkward_names and self.choices.chance(40):
            name = self.choices.pick(_AWKWARD_NAMES)
            if name not in self.taken_names:
                self.taken_names.add(name)
                return name
        return f"{stem}{next(self.numbers)}"

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def under(self, heading):
        self.line(f"{heading}:")
        self.depth += 1
        yield
        self.depth -= 1

    def macro(self, name):
        self.macros[name] = f"@T.macro\n{_MACROS[name]}"
        return name

    def dtype(self):
        return self.choices.pick(ALL_TYPES if self.is_wild else _TAME_TYPES)

    def shape(self):
        if self.tiles and self.choices.chance(50):
            return self.choices.pick(self.tiles).shape
        m, n = self.sizes
        shapes = [(m, n), (m, n), (m, n), (m,), (n,), (n, m), (m * n,), (1,), (2, m, n), (m, 1)]
        return self.choices.pick([shape for shape in shapes if math.prod(shape) <= max(m * n, 100)])

    def _extent(self, size, multiple):
        """Its spelling in an annotation: some are read from the argument."""
        if not self.choices.chance(15):
            return str(size)
        name = f"size{next(self.numbers)}"
        if self.is_eager and self.choices.chance(60):
            self.declarations.append(f'{name} = T.const("{name}")')
            self.declarations.append(f"assert {name} == {size}")
        else:
            promise = f", multiple={multiple}" if multiple > 1 and self.choices.chance(50) else ""
            self.declarations.append(f'{name} = T.dynamic("{name}"{promise})')
        return name

    def tensor(self, stem, shape, dtype, values, mode):
        name = self.name(stem)
        extents = [self._extent(size, math.gcd(size, 16)) for size in shape]
        if mode == "w" and self.is_repeated:
            extents, shape = ["COPIES", *extents], (1, *shape)
        self.annotations[name] = f'T.Tensor(({", ".join(extents)},), "{dtype.name}")'
        self.arguments[name] = dtype.name, tuple(shape), values, mode
        return name

    def input(self, shape, dtype):
        name = self.tensor("X", shape, dtype, "extreme" if self.is_wild else "small", "r")
        self.inputs.append(Tile(name, tuple(shape), dtype, "global"))
        return self.inputs[-1]

    def ragged(self, size):
        return max(size + self.choices.pick((0, 0, 0, 0, 0, -1, 1, -2)), 1)

    def output(self, shape, dtype, *, is_shared=False, is_ragged=True):
        """For a tile of `shape` from each block. Tiles may overhang a ragged one."""
        whole = shape if is_shared else (self.blocks * shape[0], *shape[1:])
        name = self.tensor("Y", [*map(self.ragged, whole)] if is_ragged else whole, dtype, "small", "w")
        return Output(name, dtype, ("copy",) * self.is_repeated, None if is_shared else shape[0])

    def parameter(self, dtype, number):
        name = self.name("p")
        self.annotations[name], self.arguments[name] = f"T.{dtype.name}", number
        return Term(name, dtype)

    def allocate(self, shape, dtype, scope=None, more=""):
        """The caller writes all of it, and then adds it to `tiles`."""
        scope = scope or self.choices.pick(("fragment", "shared"))
        tile = Tile(self.name(scope[0]), tuple(shape), dtype, scope)
        self.line(f'{tile} = T.alloc_{scope}({tile.shape}, "{dtype.name}"{more})')
        return tile

    def flag(self):
        """A run-time integer from 0 to 3, from memory or from a parameter."""
        if self.choices.chance(20):
            return self.parameter(INT32, self.choices.between(0, 3)).text
        self.flags = self.flags or self.tensor("Flags", (FLAG_COUNT,), INT32, "flags", "r")
        at = self.choices.between(0, FLAG_COUNT - 1)
        if self.choices.chance(40):
            at = f"({self.choices.pick(self.counters)} + {at}) % {FLAG_COUNT}"
        return f"{self.flags}[{at}]"

    def uniform(self):
        """A small run-time integer, not negative, which all threads agree on."""
        return self.choices.pick(self.counters) if self.choices.chance(40) else self.flag()

    def uniform_test(self):
        tiles = [tile for tile in self.tiles if not tile.dtype.is_float or tile.dtype.bits > 8]
        if tiles and not self.is_wild and self.choices.chance(15):
            return f"{self.element(self.choices.pick(tiles), {})} > 0"
        return self.choices.pick(("{} > 0", "{} % 2 == 0", "{} < 3", "{} != 1", "{}")).format(self.uniform())

    def index(self, extent, loops):
        """In bounds. `loops` has the extent of each loop index in reach, by its name."""
        matching = [name for name, size in loops.items() if size == extent]
        if matching and self.choices.chance(75):
            return self.choices.pick(matching)
        if not loops or self.choices.chance(15):
            return self.choices.pick(
                (f"{self.choices.between(-extent, extent - 1)}",) * 2 + (f"{self.uniform()} % {extent}",)
            )
        name = self.choices.pick(list(loops))
        if loops[name] <= extent and self.choices.chance(50):
            return self.choices.pick((name, f"{extent - 1} - {name}"))
        term = self.choices.pick(
            (f"{name} + 1", f"{name} // 2", f"{name} * 3", f"{name} - 2", f"{name} + {self.uniform()}")
        )
        return f"({term}) % {extent}"

    def element(self, tile, loops):
        if tile.shape == tuple(loops.values()) and self.choices.chance(70):
            return tile.at(loops)
        return tile.at([self.index(extent, loops) for extent in tile.shape])

    def global_element(self, loops):
        """It may be out of bounds."""
        shape = tuple(loops.values()) or (3,)
        known = [tensor for tensor in self.inputs if len(tensor.shape) == len(shape)]
        if known and self.choices.chance(35):
            tensor = self.choices.pick(known)
        else:
            tensor = self.input((self.ragged(self.blocks * shape[0]), *map(self.ragged, shape[1:])), self.dtype())
        indices = list(loops) or [self.uniform()]
        indices[0] = f"block * {shape[0]} + {indices[0]}"
        if self.choices.chance(25):
            indices[-1] += self.choices.pick((" + 1", " - 1", f" - {self.uniform()}"))
        return tensor.at(indices)

    def scalar(self):
        if not self.is_wild or self.choices.chance(40):
            return Term(self.uniform(), INT32)
        dtype = self.choices.pick([dtype for dtype in ALL_TYPES if not dtype.is_float or dtype.bits > 8])
        number = self.choices.pick(extremes(dtype))
        return self.parameter(dtype, bool(number) if dtype is BOOL else number)

    def leaf(self, loops, written=()):
        """An operand for a statement under `loops`, which reads none of the tiles that they write."""
        tiles = [tile for tile in self.tiles if tile not in written]
        kind = self.choices.weighted({"tile": 5 * bool(tiles), "global": 3, "index": 2 * bool(loops), "scalar": 1})
        if kind == "tile":
            return self.element(self.choices.pick(tiles), loops)
        if kind == "index":
            return Term(self.choices.pick(list(loops)), INT32)
        return self.global_element(loops) if kind == "global" else self.scalar()

    def expressions(self, loops, written=()):
        return Expressions(self.choices, lambda: self.leaf(loops, written), self.is_wild)

    def storable(self, term, dtype):
        """A tame value, kept within what `dtype` can hold."""
        if self.is_wild or dtype.is_float or not term.dtype.is_float or (dtype.signed and dtype.bits > 8):
            return term
        return Term(f"({term} % 64)", term.dtype)

    def source(self, grid, options):
        """`grid` has the extents and names of the launch, and the line that computes `block` from those."""
        extents, names, preamble = grid
        is_tensor = {name: text.startswith("T.Tensor") for name, text in self.annotations.items()}
        parameters = [f"{name}: {text}" for name, text in self.annotations.items()]
        body = []
        if self.is_eager:
            body = self.declarations + [
                text for text, name in zip(parameters, is_tensor, strict=True) if is_tensor[name]
            ]
            parameters = [name if is_tensor[name] else text for text, name in zip(parameters, is_tensor, strict=True)]
        if self.is_repeated:
            extents, names = [*extents, "COPIES"], [*names, "copy"]
        targets = names[0] if len(names) == 1 else f"({', '.join(names)})"
        body += self.workspaces
        body.append(f"with T.Kernel({', '.join(extents)}, threads={self.threads}) as {targets}:")
        body += ["    " + line for line in preamble + self.annotated + self.lines]
        table = [
            f"    {name!r}: {spelled(x) if isinstance(x, float) else repr(x)}," for name, x in self.arguments.items()
        ]
        return "\n".join(
            [
                "from types import SimpleNamespace",
                "import tilewright as tw",
                "import tilewright.compat.tilelang.language as T",
                *["COPIES = 1"] * self.is_repeated,
                f"SEED = {self.choices.between(0, 9999)}",
                f"OPTIONS = {options}",
                "ARGUMENTS = {",
                *table,
                "}",
                *([] if self.is_eager else self.declarations),
                *self.macros.values(),
                "@tw.jit(**OPTIONS)" if self.is_eager else "@T.prim_func",
                "def kernel(",
                *(f"    {parameter}," for parameter in parameters),
                "):",
                *("    " + line for line in body),
                "",
            ]
        )
