"""Steps on parts of tiles, on local arrays, and on global memory that the block has itself written."""

from reference.dtypes import DTYPES, FLOAT32, INT32

from random_programs.expressions import FLOATS


def round_trip(steps):
    """Threads read from global memory what other threads have just stored there."""
    writer, tile = steps.writer, steps.some_tile()
    output = writer.output(tile.shape, tile.dtype)
    corner = output.at([0] * len(tile.shape))
    steps.line(f"T.copy({tile}, {corner})")
    target = writer.allocate(tile.shape, tile.dtype)
    if steps.choices.chance(50):
        steps.line(f"T.copy({corner}, {target})")
    else:
        with steps.parallel(tile.shape) as loops:
            mirrored = [f"{extent - 1} - {name}" for name, extent in loops.items()]
            steps.line(f"{target.at(loops)} = {output.at(mirrored)}")
    steps.line(f"T.fill({output.between([(0, extent) for extent in tile.shape])}, 1)")
    steps.wrote(target)


def recurrence(steps):
    """Each iteration of a pipelined loop loads what the one before has stored, so nothing may be prefetched."""
    writer, (m, n) = steps.writer, steps.writer.sizes
    dtype, index = steps.choices.pick((INT32, FLOAT32)), writer.name("k")
    output = writer.output((4 * m, n), dtype, is_ragged=False)
    tile = writer.allocate((m, n), dtype, "shared")
    with writer.under(f"for {index} in T.Pipelined({writer.flag()}, num_stages={steps.choices.between(1, 3)})"):
        steps.line(f"T.copy({output.at([f'{index} * {m}', 0])}, {tile})")
        with steps.parallel((m, n)):
            steps.line(f"{output.at([f'({index} + 1) * {m} + i', 'j'])} += {tile}[{m - 1} - i, j]")


def between_tensors(steps):
    """With no tile in between, and with indices that count from the end."""
    writer, (m, n) = steps.writer, steps.writer.sizes
    source = writer.input((m + 2, n), writer.dtype())
    output = writer.output((m, n), steps.choices.pick((source.dtype, FLOAT32)))
    rows = steps.choices.pick((f"{-m}:", "1:-1", f":{m}", f"block : block + {m}"))
    steps.line(f"T.copy({source}[{rows}, :], {output.between([(0, m), (0, n)])})")


def serial_rows(steps):
    """A parallel loop over rows, in which a serial one walks along each."""
    writer, source = steps.writer, steps.some_tile(lambda tile: len(tile.shape) == 2, shape=steps.writer.sizes)
    axis = steps.choices.between(0, 1)
    rows, length = source.shape[axis], source.shape[1 - axis]
    target = steps.load((rows,), steps.choices.pick((FLOAT32, DTYPES["int64"])))
    stop = steps.choices.pick((length, length, f"T.min(i + 1, {length})"))
    with steps.parallel((rows,)), writer.under(f"for j in T.serial({stop})"):
        element = f"T.{target.dtype.name}({source.at('ji' if axis else 'ij')})"
        form = steps.choices.pick(("{0} += {1}", "{0} = T.max({0}, {1} + j)", "{0} = {1} - {0}"))
        steps.line(form.format(target.at("i"), element))
    steps.wrote(target)


def local_rows(steps):
    """Each thread loads, reduces and stores a short row of its own."""
    writer, width = steps.writer, steps.choices.pick((4, 1, 3, 8))
    threads, dtype = writer.threads, steps.choices.pick((FLOAT32, INT32, DTYPES["float16"], DTYPES["int8"]))
    if threads * width > 300:
        width = 1
    thread, row, result = writer.name("thread"), writer.name("row"), writer.name("result")
    source = writer.input((writer.ragged(threads * width),), dtype)
    steps.line(f"{thread} = T.get_thread_binding()")
    steps.line(f'{row} = T.alloc_local(({width},), "{dtype.name}")')
    steps.line(f'{result} = T.alloc_local((1,), "{steps.choices.pick((dtype, FLOAT32)).name}")')
    steps.line(f"T.copy({source}[{thread} * {width}], {row})")
    with writer.under(f"for i in T.{steps.choices.pick(('Parallel', 'vectorized', 'unroll'))}({width})"):
        steps.line(f"{row}[i] += i + {thread} % 3")
    steps.line(f"T.reduce_{steps.choices.pick(('sum', 'max', 'absmax'))}({row}, {result})")
    steps.line(f"{writer.output((threads,), FLOAT32).at([thread])} = {result}[0]")
    steps.line(f"T.copy({row}, {writer.output((threads * width,), dtype).at([f'{thread} * {width}'])})")


def reduce_part(steps):
    source = steps.number_tile()
    extents = [steps.choices.between((size + 1) // 2, size) for size in source.shape]
    axis = steps.choices.between(0, len(extents) - 1)
    part = steps.part(source, extents)
    if steps.choices.chance(30):
        steps.line(f"T.cumsum({part}, dim={axis})")
        steps.wrote(source)
        return
    extents[axis] = 1
    target = steps.load([extent + steps.choices.between(0, 1) for extent in extents], source.dtype)
    name, clear = steps.choices.pick(("sum", "max", "min")), steps.choices.chance(50)
    steps.line(f"T.reduce_{name}({part}, {steps.part(target, extents)}, dim={axis}, clear={clear})")
    steps.wrote(target)


def gemm_of_parts(steps):
    """Operands that are slices or stages of larger tiles, of two types, and an accumulator of any float type."""
    choices = steps.choices
    m, n, k = choices.pick((16, 3, 8)), choices.pick((8, 16, 5)), choices.pick((16, 8, 4))
    a_type = choices.pick(FLOATS[:3])
    a = steps.load((m, k + choices.pick((0, 8, 1))), a_type)
    b = steps.load((2, k, n), a_type if choices.chance(80) else choices.pick(FLOATS), "shared")
    acc = steps.load((m, n + choices.pick((0, 0, 8))), choices.pick([FLOAT32] * 3 + FLOATS), "fragment")
    stage = choices.pick((1, f"{steps.writer.uniform()} % 2"))
    steps.line(f"T.gemm({steps.part(a, (m, k))}, {b}[{stage}, :, :], {steps.part(acc, (m, n))})")
    steps.wrote(acc)


def gather(steps):
    """Indices of every integer type come from memory, and many are far out of bounds."""
    writer, (m, _) = steps.writer, steps.writer.sizes
    kinds = ("int64", "int32", "uint8", "int8", "uint32", "int16", "uint64")
    indices, table = writer.input((m * 4,), DTYPES[steps.choices.pick(kinds)]), writer.input((3, 4), writer.dtype())
    steps.maybe_safe_value(table)
    with steps.parallel((m * 4,)):
        element = table.at(steps.choices.pick(((f"{indices}[i]", "i % 4"), ("i % 3", f"{indices}[i]"))))
        steps.line(f"{writer.output((m * 4,), table.dtype).at('i')} = {element}")


TAME = {round_trip: 2, recurrence: 1, between_tensors: 1, serial_rows: 2, reduce_part: 2, gemm_of_parts: 1, gather: 1}
WILD = {gather: 1, between_tensors: 1}
FOR_ALL_THREADS = {local_rows: 1}
