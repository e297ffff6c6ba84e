"""The steps of a block: operations on tiles, parallel loops, each thread's own code, and control flow around those."""

import math
from contextlib import contextmanager
from functools import partial

from reference.dtypes import DTYPES, FLOAT32, INT32

from random_programs import library_steps, region_steps
from random_programs.expressions import FLOATS, INTEGERS, Term
from random_programs.scalar_code import ScalarCode
from random_programs.writer import Tile

_ATOMIC_TYPES = [INT32, FLOAT32] * 2 + [
    DTYPES[x] for x in ("uint32", "int64", "uint64", "float64", "float16", "bfloat16")
]
_THREAD = "T.get_thread_binding()"


class Steps:
    def __init__(self, writer):
        self.writer, self.choices, self.line = writer, writer.choices, writer.line
        self.changed = {}  # the tiles whose new contents must reach an output, in order
        self.is_in_loop = self.is_in_team = False

    def weights(self):
        if self.writer.is_wild:
            weights = {self.formulas: 14, self.parallel_code: 2, self.reduce: 3, self.scan: 1, self.copy: 2}
            return weights | {self.hash: 1} | self.bound(region_steps.WILD)
        whole_block = {self.thread_code: 5, self.partial_sums: 2, self.one_thread_stores: 2, self.all_threads_store: 2}
        whole_block |= {self.thread_atomic: 1, self.team: 1, self.swap_tiles: 1}
        whole_block |= self.bound(region_steps.FOR_ALL_THREADS | library_steps.FOR_ALL_THREADS)
        weights = {self.map: 5, self.parallel_code: 5, self.reduce: 5, self.scan: 2, self.copy: 3, self.fill: 1}
        weights |= {self.copy_parts: 3, self.run_time_slice: 2, self.histogram: 2, self.atomic_tile: 1, self.reshape: 1}
        weights |= {self.load: 2, self.gemm: 1, self.in_place: 1, self.leave: 4 * self.is_in_loop}
        weights |= self.bound(region_steps.TAME | library_steps.TAME)
        if self.writer.nesting < 2:
            weights |= {self.branch: 3, self.loop: 4} | self.bound(library_steps.NESTING)
        return weights if self.is_in_team else weights | whole_block

    def bound(self, weights):
        return {partial(step, self): weight for step, weight in weights.items()}

    def steps(self, count):
        for _ in range(count):
            self.choices.weighted(self.weights())()

    @contextmanager
    def scope(self):
        """Tiles that are made inside are stored to outputs at its end, and then forgotten."""
        writer = self.writer
        tiles, counters = list(writer.tiles), list(writer.counters)
        yield
        for tile in [tile for tile in self.changed if tile not in tiles]:
            del self.changed[tile]
            self.store(tile)
        writer.tiles, writer.counters = tiles, counters

    @contextmanager
    def nested(self, heading):
        self.writer.nesting += 1
        with self.writer.under(heading), self.scope():
            yield
        self.writer.nesting -= 1

    def wrote(self, tile):
        if tile not in self.writer.tiles:
            self.writer.tiles.append(tile)
        self.changed[tile] = None
        return tile

    def some_tile(self, fits=lambda tile: True, shape=None, dtype=None):
        """One that exists and fits, or else a new one of that shape and dtype."""
        tiles = [tile for tile in self.writer.tiles if fits(tile)]
        return self.choices.pick(tiles) if tiles and self.choices.chance(85) else self.load(shape, dtype)

    def number_tile(self):
        dtype = self.choices.pick(INTEGERS + FLOATS * 2)
        return self.some_tile(lambda tile: tile.dtype in INTEGERS + FLOATS, dtype=dtype)

    @contextmanager
    def parallel(self, shape, may_stop_early=False):
        """Gives the loop's indices, with their extents."""
        loops = dict(zip("ijl", shape, strict=False))
        extents = [str(extent) for extent in shape]
        if may_stop_early and self.choices.chance(15):
            extents[0] = f"T.min({self.writer.uniform()} + {shape[0] // 2}, {shape[0]})"
        if len(shape) == 2 and self.choices.chance(10):
            outer, inner = f"for i in T.Parallel({extents[0]})", f"for j in T.Parallel({extents[1]})"
            with self.writer.under(outer), self.writer.under(inner):
                yield loops
        else:
            with self.writer.under(f"for {', '.join(loops)} in T.Parallel({', '.join(extents)})"):
                yield loops

    def maybe_safe_value(self, tensor):
        if self.choices.chance(8):
            self.writer.annotated.append(f"T.annotate_safe_value({{{tensor}: 1}})")
        return tensor

    def load(self, shape=None, dtype=None, scope=None):
        writer = self.writer
        tile = writer.allocate(shape or writer.shape(), dtype or writer.dtype(), scope)
        rows, *others = tile.shape
        is_converted = tile.dtype.is_float and self.choices.chance(15)
        whole = (writer.ragged(writer.blocks * rows), *map(writer.ragged, others))
        tensor = self.maybe_safe_value(writer.input(whole, writer.dtype() if is_converted else tile.dtype))
        starts = [f"block * {rows}", *["0"] * len(others)]
        if self.choices.chance(30):
            axis = self.choices.between(0, len(starts) - 1)
            starts[axis] += self.choices.pick((" + 1", " + block - 1", f" - {writer.uniform()}"))
        form = self.choices.pick(("corner", "corner", "slices", "loop"))
        if form == "loop":
            with self.parallel(tile.shape) as loops:
                self.line(f"{tile.at(loops)} = {tensor.at(map('{} + {}'.format, starts, loops))}")
        elif form == "slices":
            self.line(f"T.copy({tensor.at(map('{0} : {0} + {1}'.format, starts, tile.shape))}, {tile})")
        else:
            self.line(f"T.copy({tensor.at(starts)}, {tile})")
        writer.tiles.append(tile)
        return tile

    def store(self, tile):
        dtype = self.choices.pick(FLOATS) if self.choices.chance(15) else tile.dtype
        output = self.writer.output(tile.shape, dtype)
        form = self.choices.pick(("corner", "corner", "slices", "loop"))
        if form == "loop":
            with self.parallel(tile.shape) as loops:
                self.line(f"{output.at(list(loops))} = {tile.at(loops)}")
        elif form == "slices":
            self.line(f"T.copy({tile}, {output.between([(0, extent) for extent in tile.shape])})")
        else:
            self.line(f"T.copy({tile}, {output.at([0] * len(tile.shape))})")

    def formulas(self):
        shape = self.writer.shape()
        with self.parallel(shape) as loops:
            for _ in range(self.choices.between(1, 3)):
                value = self.writer.expressions(loops).value(self.choices.between(1, 3))
                dtype = self.choices.pick((value.dtype, value.dtype, DTYPES["float64"], self.writer.dtype()))
                self.line(f"{self.writer.output(shape, dtype, is_ragged=False).at(list(loops))} = {value}")

    def hash(self):
        """Each round uses the last one's value twice, so a compiler that inlines names takes exponential time."""
        shape, dtype = (self.writer.sizes[0],), DTYPES[self.choices.pick(("uint32", "uint64"))]
        name, rounds = self.writer.name("h"), self.writer.name("round")
        with self.parallel(shape):
            self.line(f"{name} = T.{dtype.name}(i + block)")
            with self.writer.under(f"for {rounds} in T.static_range({self.choices.between(2, 9)})"):
                self.line(f"{name} = ({name} ^ ({name} >> 15)) * T.{dtype.name}({0x9E3779B1}) + {rounds}")
            self.line(f"{self.writer.output(shape, dtype).at(['i'])} = {name}")

    def map(self):
        tile = self.writer.allocate(self.writer.shape(), self.writer.dtype())
        with self.parallel(tile.shape) as loops:
            value = self.writer.expressions(loops).value(self.choices.between(0, 2))
            indices = [*loops]
            if self.choices.chance(15):
                indices[0] = self.choices.pick((f"{tile.shape[0] - 1} - i", f"(i + 1) % {tile.shape[0]}"))
            self.line(f"{tile.at(indices)} = {self.writer.storable(value, tile.dtype)}")
        self.wrote(tile)

    def parallel_code(self):
        tile = self.some_tile()
        is_small = math.prod(tile.shape) <= 150
        with self.parallel(tile.shape, may_stop_early=True) as loops:
            places, counters = [tile.at(loops)], []
            if is_small and self.choices.chance(60):
                counters = [self.writer.output(tile.shape, INT32).at(list(loops))]
            ScalarCode(self.writer, loops, places + counters, counters, [tile]).statements(
                self.choices.between(1, 3) if is_small else 1
            )
        self.wrote(tile)

    def thread_code(self):
        """Each thread works on its own variables, or a few threads do."""
        writer, thread = self.writer, self.writer.name("thread")
        count = writer.threads if writer.threads <= 48 else self.choices.pick((5, 32, 33))
        self.line(f"{thread} = {_THREAD}")
        with writer.under(f"if {thread} < {count}"):
            counter = writer.output((count,), INT32).at([thread])
            places = []
            for _ in range(self.choices.between(1, 2)):
                name, dtype = writer.name("v"), self.choices.pick((INT32, INT32, FLOAT32, DTYPES["int64"], FLOATS[0]))
                if self.choices.chance(60):
                    self.line(f'{name} = T.alloc_var("{dtype.name}", init={self.choices.pick((0, 2, thread))})')
                    places.append(Term(name, dtype))
                else:
                    self.line(f'{name} = T.alloc_local((3,), "{dtype.name}")')
                    self.line(f"T.fill({name}, {thread} % 3)")
                    places += [Term(f"{name}[1]", dtype), Term(f"{name}[{thread} % 3]", dtype)]
            unread = [tile for tile in writer.tiles if tile.scope == "fragment" and self.choices.chance(70)]
            ScalarCode(writer, {thread: count}, [*places, counter], [counter], unread).statements(
                self.choices.between(2, 4)
            )
            results = writer.output((count, len(places)), DTYPES["float64"], is_ragged=False)
            for column, place in enumerate(places):
                self.line(f"{results.at([thread, column])} = {place}")

    def partial_sums(self):
        """Which thread runs an iteration is not defined, but each iteration counts once."""
        writer, name, shape = self.writer, self.writer.name("partial"), self.writer.shape()
        dtype = self.choices.pick((INT32, FLOAT32))
        is_array = self.choices.chance(40)
        self.line(
            f'{name} = T.alloc_local((1,), "{dtype.name}")' if is_array else f'{name} = T.alloc_var("{dtype.name}")'
        )
        place = f"{name}[0]" if is_array else name
        self.line(f"{place} = 0")
        with self.parallel(shape) as loops:
            self.line(f"{place} += T.{dtype.name}({writer.expressions(loops).value(self.choices.between(0, 1))})")
            if is_array or self.choices.chance(30):
                self.line(f"{writer.output(shape, INT32).at(list(loops))} = i")
        self.line(f"T.atomic_add({writer.output((1,), dtype, is_ragged=False).at([0])}, {place})")

    def one_thread_stores(self):
        tile = self.some_tile(shape=self.choices.pick(((1,), self.writer.shape())))
        with self.writer.under(f"if {_THREAD} == {self.choices.pick((0, self.writer.threads - 1))}"):
            self.line(f"{self.writer.element(tile, {})} = {self.choices.between(4, 7)}")
        self.wrote(tile)
        shape = self.writer.shape()
        with self.parallel(shape) as loops:
            self.line(f"{self.writer.output(shape, FLOAT32).at(list(loops))} = {self.writer.element(tile, loops)}")

    def all_threads_store(self):
        """All threads read before any writes."""
        tile = self.number_tile()
        if self.choices.chance(50):
            place = self.writer.element(tile, {})
            self.line(f"{place} = {self.writer.element(tile, {})} + 1")
        else:
            thread, count = self.writer.name("thread"), min(self.writer.threads, tile.shape[-1])
            row = [self.choices.between(0, extent - 1) for extent in tile.shape[:-1]]
            self.line(f"{thread} = {_THREAD}")
            with self.writer.under(f"if {thread} < {count}"):
                self.line(f"{tile.at([*row, thread])} = {tile.at([*row, f'({thread} + 1) % {count}'])} + 1")
        self.wrote(tile)

    def result_tile(self, shape, source):
        """For a sum or an extreme of `source`, and perhaps wider. Half of them have no contents yet."""
        wider = [x for x in (FLOATS if source.dtype.is_float else INTEGERS + FLOATS[2:]) if x.bits > source.dtype.bits]
        if not source.dtype.is_float and source.dtype.signed:
            wider = [x for x in wider if x.is_float or x.signed]
        dtype = source.dtype
        if source.dtype not in INTEGERS + FLOATS or (wider and self.choices.chance(50)):
            dtype = self.choices.pick(wider)
        if self.choices.chance(50):
            return self.writer.allocate(shape, dtype)
        return self.some_tile(lambda x: x != source and (x.shape, x.dtype) == (shape, dtype), shape, dtype)

    def reduce(self):
        source = self.some_tile(lambda tile: len(tile.shape) > 1 or self.choices.chance(30))
        axis = self.choices.between(0, len(source.shape) - 1)
        kept = (1,) if len(source.shape) == 1 or self.choices.chance(15) else ()
        target = self.result_tile((*source.shape[:axis], *kept, *source.shape[axis + 1 :]), source)
        name = self.choices.pick(("sum", "sum", "max", "min", "absmax", "abssum"))
        keywords = f"dim={self.choices.pick((axis, axis - len(source.shape)))}"
        if target in self.writer.tiles and self.choices.chance(70):
            keywords += ", clear=False"
        if "sum" not in name and self.writer.is_wild and self.choices.chance(30):
            keywords += ", nan_propagate=True"
        self.line(f"T.reduce_{name}({source}, {target}, {keywords})")
        self.wrote(target)

    def scan(self):
        source = self.some_tile()
        is_in_place = source.dtype in INTEGERS + FLOATS and self.choices.chance(30)
        target = source if is_in_place else self.result_tile(source.shape, source)
        operands = source if is_in_place else f"{source}, {target}"
        axis = self.choices.between(0, len(source.shape) - 1)
        self.line(f"T.cumsum({operands}, dim={axis}, reverse={self.choices.chance(30)})")
        self.wrote(target)

    def copy(self):
        source = self.some_tile()
        dtype = self.writer.dtype()
        if source.dtype.is_float and not dtype.is_float and not self.writer.is_wild:
            dtype = INT32
        target = self.writer.allocate(source.shape, dtype)
        self.line(f"{self.writer.macro('relay') if self.choices.chance(20) else 'T.copy'}({source}, {target})")
        self.wrote(target)

    def part(self, tile, extents):
        """A region of a tile. Its start may be a run-time value."""
        slices = []
        for size, extent in zip(tile.shape, extents, strict=True):
            start = self.choices.between(0, size - extent)
            if extent < size and self.choices.chance(30):
                start = self.writer.name("start")
                self.line(f"{start} = {self.writer.uniform()} % {size - extent + 1}")
            slices.append(":" if extent == size else f"{start} : {start} + {extent}")
        return tile.at(slices)

    def copy_parts(self):
        """The two may overlap in one tile."""
        source = self.some_tile()
        alike = [tile for tile in self.writer.tiles if len(tile.shape) == len(source.shape)]
        target = self.choices.pick([tile for tile in alike if tile.dtype.is_float or tile.dtype is source.dtype])
        extents = [self.choices.between((size + 1) // 2, size) for size in map(min, source.shape, target.shape)]
        self.line(f"T.copy({self.part(source, extents)}, {self.part(target, extents)})")
        self.wrote(target)

    def fill(self):
        tile = self.some_tile()
        part = self.part(tile, [self.choices.between(1, size) for size in tile.shape])
        value = self.writer.element(tile, {}) if self.choices.chance(25) else self.writer.uniform()
        self.line(f"T.fill({part}, {value})")
        self.wrote(tile)

    def run_time_slice(self):
        """A global region whose ends are run-time values, and which may be shorter than the tile."""
        writer, rows = self.writer, self.writer.sizes[0] + 3
        shape = (rows, *self.choices.pick(((), writer.sizes[1:] if rows * writer.sizes[1] < 300 else ())))
        tile = self.load(shape)
        start, stop = writer.name("start"), writer.name("stop")
        self.line(f"{start} = {writer.flag()}")
        self.line(f"{stop} = {start} + {rows} - {writer.flag()}")
        ends = [(start, stop), *((0, extent) for extent in shape[1:])]
        if self.choices.chance(50):
            self.line(f"T.copy({tile}, {writer.output((rows + 3, *shape[1:]), tile.dtype).between(ends)})")
        else:
            tensor = writer.input((rows + 2, *shape[1:]), tile.dtype)
            self.line(f"T.copy({tensor.at([f'{first} : {last}' for first, last in ends])}, {tile})")
            self.wrote(tile)

    def atomic_name(self, dtype):
        has_extremes = dtype.bits > 16
        return f"T.atomic_{self.choices.pick(('add', 'add', 'max', 'min') if has_extremes else ('add',))}"

    def histogram(self):
        writer, dtype, bins = self.writer, self.choices.pick(_ATOMIC_TYPES), self.choices.between(1, 5)
        is_on_chip, shape = self.choices.chance(35), writer.shape()
        target = self.load((bins,), dtype, "shared") if is_on_chip else writer.output((bins,), dtype, is_shared=True)
        with self.parallel(shape, may_stop_early=True) as loops:
            expressions = writer.expressions(loops, written=[target])
            index = f"T.int32({expressions.integer(1)}) % {bins}"
            self.line(
                f"{self.atomic_name(dtype)}({target.at([index])}, {writer.storable(expressions.value(0), dtype)})"
            )
        if is_on_chip:
            self.wrote(target)

    def atomic_tile(self):
        tile = self.some_tile()
        dtype = self.choices.pick([x for x in _ATOMIC_TYPES if x.is_float or x.signed or not tile.dtype.is_float])
        output = self.writer.output(tile.shape, dtype, is_shared=True)
        whole = output.between([(0, extent) for extent in tile.shape])
        self.line(f"{self.atomic_name(dtype)}({self.choices.pick((output.at([0] * len(tile.shape)), whole))}, {tile})")

    def thread_atomic(self):
        """A tensor of one element may be named without an index."""
        dtype = self.choices.pick(_ATOMIC_TYPES[:8])
        output = self.writer.output((1,), dtype, is_shared=True, is_ragged=False)
        target = output.at([0]) if self.writer.is_repeated or self.choices.chance(40) else output.name
        self.line(f"{self.atomic_name(dtype)}({target}, {_THREAD} % 5 + 1)")

    def reshape(self):
        tile = self.some_tile()
        shape = self.choices.pick(((math.prod(tile.shape),), tile.shape[::-1]))
        view = Tile(self.writer.name("view"), shape, tile.dtype, tile.scope)
        self.line(f"{view} = T.reshape({tile}, {shape})")
        if self.choices.chance(50):
            self.store(view)
            return
        with self.parallel(shape) as loops:
            self.line(f"{view.at(loops)} = {view.at(loops)} if i % 2 else 1")
        self.wrote(tile)

    def gemm(self):
        """At any shape."""
        m, n = (min(size, 24) for size in self.writer.sizes)
        k, dtype = self.choices.pick((1, 3, 8, 16, 24)), self.choices.pick([*FLOATS, DTYPES["int8"]])
        flips = self.choices.chance(25), self.choices.chance(40)
        a = self.load((k, m) if flips[0] else (m, k), dtype)
        b = self.load((n, k) if flips[1] else (k, n), dtype)
        sum_type = (dtype if dtype.bits == 64 else FLOAT32) if dtype.is_float else INT32
        acc = self.load((m, n), sum_type, "fragment")
        clear = self.choices.pick((False, True, f"{self.writer.uniform()} == 1"))
        self.line(f"T.gemm({a}, {b}, {acc}, transpose_A={flips[0]}, transpose_B={flips[1]}, clear_accum={clear})")
        self.wrote(acc)

    def in_place(self):
        """Two parameters get one tensor. The block reads its part of one, and then overwrites that of the other."""
        writer, shape, dtype = self.writer, self.writer.shape(), self.writer.dtype()
        source, target = (writer.output(shape, dtype, is_ragged=False) for _ in range(2))
        writer.arguments[target.name] = source.name
        held = writer.allocate(shape, dtype)
        self.line(f"T.copy({source.at([0] * len(shape))}, {held})")
        with self.parallel(shape) as loops:
            self.line(f"{target.at([f'{extent - 1} - {name}' for name, extent in loops.items()])} = {held.at(loops)}")
        writer.tiles.append(held)

    def swap_tiles(self):
        """Double buffering through a Python list. A run-time loop cannot carry the swap, and may be refused."""
        first = self.number_tile()
        second = self.load(first.shape, first.dtype, first.scope)
        pair, index = self.writer.name("pair"), self.writer.name("k")
        self.line(f"{pair} = [{first}, {second}]")
        with self.writer.under(f"for {index} in {'range' if self.choices.chance(20) else 'T.static_range'}(3)"):
            with self.parallel(first.shape) as loops:
                at = ", ".join(loops)
                self.line(f"{pair}[1][{at}] = {pair}[0][{at}] + {index}")
            self.line(f"{pair}[0], {pair}[1] = {pair}[1], {pair}[0]")
        self.wrote(first)
        self.wrote(second)

    def branch(self):
        with self.nested(f"if {self.writer.uniform_test()}"):
            self.steps(1)
        if self.choices.chance(30):
            with self.nested("else"):
                self.steps(1)

    def team(self):
        """Some of the threads do whole operations between them, on shared tiles and on fragments of their own."""
        writer = self.writer
        if writer.threads < 64:
            self.thread_code()
            return
        tiles, was_in_loop = writer.tiles, self.is_in_loop
        writer.tiles = [tile for tile in tiles if tile.scope == "shared"]
        outer_changes, self.changed = self.changed, {}
        self.is_in_team, self.is_in_loop = True, False
        with self.nested(f"if {_THREAD} {self.choices.pick(('< 32', '>= 32', '// 32 == 1'))}"):
            self.steps(1)
        self.is_in_team, self.is_in_loop = False, was_in_loop
        writer.tiles, self.changed = tiles, outer_changes | self.changed

    def loop(self):
        writer, index = self.writer, self.writer.name("k")
        stop = self.choices.pick(("2", writer.flag(), writer.flag(), "1"))
        headings = [f"range({stop})", f"T.serial(1, {stop} + 1)", f"range({stop}, 0, -1)"]
        headings += [f"T.unroll({stop})", f"range(T.int64({stop}))"]
        headings += [f"T.Pipelined({stop}, num_stages={self.choices.between(0, 3)})"] * 2
        was_in_loop, self.is_in_loop = self.is_in_loop, True
        with self.nested(f"for {index} in {self.choices.pick(headings)}"):
            writer.counters += [index] * 2
            self.steps(self.choices.between(1, 2))
        self.is_in_loop = was_in_loop

    def leave(self):
        with self.writer.under(f"if {self.writer.uniform_test()}"):
            self.line(self.choices.pick(("break", "continue", "T.loop_break()")))
