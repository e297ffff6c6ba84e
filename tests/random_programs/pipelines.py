"""Pipelined loops, whose tiles are mostly aligned enough for TMA and a producer role, with and without `T.gemm`."""

from reference.dtypes import DTYPES, FLOAT32, INT32

from random_programs.steps import Steps

_OPERAND_TYPES = ["float16"] * 4 + ["bfloat16", "bfloat16", "float32", "int8", "float8_e4m3fn", "float8_e5m2"]
_MOST_ITERATIONS = 5


class Pipelines(Steps):
    def __init__(self, writer):
        super().__init__(writer)
        self.index = writer.name("k")
        self.carries = self.choices.chance(15)  # tiles outlive the iteration that loads them, which forbids a prefetch

    def weights(self):
        """What may stand between the loads and products, on their tiles."""
        weights = {self.reduce: 4, self.parallel_code: 3, self.copy: 1, self.fill: 1, self.copy_parts: 1}
        return weights | {self.atomic_tile: 1, self.one_thread_stores: 1, self.leave: 2 * self.is_in_loop}

    def streamed(self, shape, dtype, axis):
        """A shared tile, and the copy that fills it anew in each iteration, further along `axis` of a tensor."""
        writer = self.writer
        tile = writer.allocate(shape, dtype, "shared")
        if self.carries:
            self.line(f"T.fill({tile}, 1)")
            writer.tiles.append(tile)
        unit = 1 if self.choices.chance(10) else 128 // dtype.bits  # so many elements make 16 bytes
        whole = [shape[0], shape[1]]
        whole[axis] *= self.choices.between(2, _MOST_ITERATIONS - 1)
        whole[0] = writer.ragged(whole[0])
        whole[1] = max(whole[1] + self.choices.pick((0, 0, 0, unit, -unit)), unit)
        starts = [self.choices.pick(("0", "block")), "0"]
        starts[axis] = f"{self.index} * {shape[axis]}"
        if self.choices.chance(25):
            starts[axis] += self.choices.pick((f" + {unit}", f" - {unit}", " + 1", f" + {writer.flag()} * {unit}"))
        return tile, f"T.copy({self.maybe_safe_value(writer.input(whole, dtype)).at(starts)}, {tile})"

    def cleared(self, shape, dtype):
        tile = self.writer.allocate(shape, dtype, "fragment")
        self.line(f"T.clear({tile})")
        return self.wrote(tile)

    def pipeline(self, loads, work):
        """`work` is a list of functions that write the rest of an iteration."""
        writer = self.writer

        def load():
            for tile, copy in loads:
                self.line(copy)
                writer.tiles += [] if tile in writer.tiles else [tile]

        work = [load, *work]
        for _ in range(self.choices.pick((0, 0, 1, 1, 2))):
            work.insert(self.choices.between(0, len(work)), lambda: self.steps(1))
        if self.carries and self.choices.chance(50):
            work.append(work.pop(0))
        if self.choices.chance(10):
            with self.nested(f"for {writer.name('again')} in range(2)"):
                self.loop_of(work)
        else:
            self.loop_of(work)
        self.steps(self.choices.pick((0, 0, 1)))

    def loop_of(self, work):
        bounds = self.choices.pick(("3", "4", self.writer.flag(), f"{self.writer.flag()} + 2", "1, block + 3"))
        self.is_in_loop = True
        with self.nested(
            f"for {self.index} in T.Pipelined({bounds}, num_stages={self.choices.pick((2, 2, 2, 3, 3, 1, 4, 0))})"
        ):
            self.writer.counters += [self.index] * 2
            is_guarded = self.choices.chance(12)
            with self.nested(f"if {self.writer.uniform_test()}") if is_guarded else self.scope():
                for write in work:
                    write()
        self.is_in_loop = False

    def through_registers(self):
        """Threads read the prefetched tile themselves, while the next loads are under way."""
        shape, dtype = (
            self.writer.sizes,
            DTYPES[self.choices.pick(("float32", "float32", "int32", "float16", "float64"))],
        )
        loads = [self.streamed(shape, dtype, self.choices.between(0, 1))]
        tile, total = loads[0][0], self.cleared(shape, FLOAT32)

        def accumulate():
            source = tile
            if self.choices.chance(50):
                source = self.writer.allocate(shape, dtype, "fragment")
                self.line(f"T.copy({tile}, {source})")
            with self.parallel(shape) as loops:
                self.line(f"{total.at(loops)} += {self.writer.element(source, loops)}")

        self.pipeline(loads, [accumulate])

    def operands(self, dtype):
        m, n = self.writer.sizes
        k = self.choices.pick((32,) if dtype.bits == 8 else (16, 16, 16, 32, 24))
        flip_a, flip_b = self.choices.chance(15), self.choices.chance(80 if dtype.bits == 8 else 50)
        a = self.streamed((k, m), dtype, 0) if flip_a else self.streamed((m, k), dtype, 1)
        b = self.streamed((n, k), dtype, 1) if flip_b else self.streamed((k, n), dtype, 0)
        return [a, b], f"transpose_A={flip_a}, transpose_B={flip_b}"

    def matmul(self):
        dtype = DTYPES[self.choices.pick(_OPERAND_TYPES)]
        loads, keywords = self.operands(dtype)
        (a, _), (b, _) = loads
        acc = self.cleared(self.writer.sizes, FLOAT32 if dtype.is_float else INT32)
        keywords += self.choices.pick(
            ("", "", "", f", clear_accum={self.index} == 1", ", policy=T.GemmWarpPolicy.FullRow")
        )

        def multiply():
            left = a
            if self.choices.chance(20):
                left = self.writer.allocate(a.shape, dtype, "fragment")
                self.line(f"T.copy({a}, {left})")
            self.line(f"T.gemm({left}, {b}, {acc}, {keywords})")

        self.pipeline(loads, [multiply])

    def attention(self):
        """One product feeds another, through arithmetic on its rows."""
        (m, n), dtype = self.writer.sizes, DTYPES[self.choices.pick(("float16", "bfloat16"))]
        loads, keywords = self.operands(dtype)
        loads.append(self.streamed((n, n), dtype, 0))
        (q, _), (k, _), (v, _) = loads
        scores, acc = self.cleared((m, n), FLOAT32), self.cleared((m, n), FLOAT32)
        row_max, weights = self.cleared((m,), FLOAT32), self.writer.allocate((m, n), dtype, "fragment")
        del self.changed[scores]

        def score():
            self.line(f"T.gemm({q}, {k}, {scores}, {keywords}, clear_accum=True)")

        def weigh():
            has_maximum = self.choices.chance(40)
            if has_maximum:
                self.line(f"T.reduce_max({scores}, {row_max}, dim=1, clear=False)")
                with self.parallel((m, n)) as loops:
                    self.line(f"{weights.at(loops)} = {scores.at(loops)} - {row_max}[i]")
            else:
                self.line(f"T.copy({scores}, {weights})")
            self.line(f"T.gemm({weights}, {v}, {acc})")

        self.pipeline(loads, [score, weigh])
