"""Steps in the manner of TileLang's kernel libraries: reducers, warps, vectors, persistent loops and early ends."""

from reference.dtypes import DTYPES, FLOAT32, INT32
from reference.warps import COLLECTIVE

_THREAD = "T.get_thread_binding()"


def reducer(steps):
    writer, choices = steps.writer, steps.choices
    op, dtype = choices.pick(("sum", "sum", "max", "min")), choices.pick((FLOAT32, INT32, DTYPES["int64"]))
    shape = writer.shape()
    total = writer.allocate(choices.pick(((1,), (min(shape[-1], 8),), (2, 3))), dtype, "reducer", f', "{op}"')
    steps.line(f"T.fill({total}, {choices.pick((0, 0, 3))})")

    def update(loops):
        element = total.at([writer.index(extent, loops) for extent in total.shape])
        value = f"T.{dtype.name}({writer.expressions(loops).value(choices.between(0, 1))})"
        steps.line(f"{element} += {value}" if op == "sum" else f"{element} = T.{op}({element}, {value})")

    def updates():
        if not steps.is_in_team and choices.chance(20):
            steps.line(f"{(thread := writer.name('thread'))} = {_THREAD}")
            update({thread: writer.threads})
            return
        with steps.parallel(shape) as loops:
            if choices.chance(30):
                with writer.under("if i % 3 != 1"):
                    update(loops)
            else:
                update(loops)

    if choices.chance(30):
        with writer.under(f"for {writer.name('k')} in range({writer.flag()})"):
            updates()
    else:
        updates()
    steps.line(f"T.finalize_reducer({total})")
    steps.store(total)


def across_warp(steps):
    writer, choices = steps.writer, steps.choices
    if writer.threads % 32:
        return steps.copy()
    name, thread, result = choices.pick(list(COLLECTIVE)), writer.name("thread"), writer.name("t")
    steps.line(f"{thread} = 32 * T.get_warp_idx() + T.get_lane_idx()")
    wide = [FLOAT32, DTYPES["int64"], DTYPES["float16"]] if name.startswith("shfl") else [FLOAT32]
    dtype = INT32 if "bit" in name or "match" in name else choices.pick([INT32, *wide])
    arguments = [writer.input((writer.threads,), dtype).at([thread]).text]
    if name.startswith("shfl"):
        width = choices.pick((32, 16, 8, 2))
        arguments += [choices.pick((str(choices.between(0, width - 1)), f"{thread} % {width}")), str(width)]
    steps.line(f"{result} = T.{name}({', '.join(arguments)})")
    return steps.line(f"{writer.output((writer.threads,), DTYPES['float64']).at([thread])} = {result}")


def vectors(steps):
    """Each thread moves runs of elements through a table. Its runs there are its own, or another's too."""
    writer, choices = steps.writer, steps.choices
    count, width = min(writer.threads, choices.pick((4, 32, 40))), choices.pick((4, 2, 8, 3))
    dtype, size = choices.pick((FLOAT32, INT32, DTYPES["float16"], DTYPES["int8"])), count * width
    thread, row = writer.name("thread"), writer.name("row")
    source, output = writer.input((writer.ragged(size),), dtype), writer.output((size,), dtype)
    table = steps.load((size,), dtype, "shared")

    def place():
        other = f"({thread} + {choices.pick((1, 33, writer.uniform()))}) % {count}"
        forms = [f"{thread} * {width} + v"] * 3 + [f"{other} * {width} + v", f"v * {count} + {thread}"]
        return [choices.pick([*forms, f"({thread} * {width} + v + 1) % {size}"])]

    steps.line(f"{thread} = {_THREAD}")
    steps.line(f'{row} = T.alloc_local(({width},), "{dtype.name}")')
    steps.line(f"T.fill({row}, 1)")
    with writer.under(f"if {thread} < {count}"):
        for _ in range(choices.between(1, 3)):
            with writer.under(f"for v in T.{choices.pick(('vectorized', 'vectorized', 'serial'))}({width})"):
                for _ in range(choices.between(1, 2)):
                    places = f"{row}[v]", f"{row}[0]", table.at(place()), table.at(place()), output.at(place())
                    value = choices.pick((*places, source.at(place()), source.at(place())))
                    steps.line(f"{choices.pick(places)} {choices.pick(('=', '=', '+='))} {value}")
        with writer.under(f"for v in T.vectorized({width})"):
            steps.line(f"{output.at(place())} += {row}[v]")
    steps.wrote(table)


def groups(steps):
    """Scales each group of a row by its maximum, as quantisers do. The layout may come with a hint."""
    writer, choices = steps.writer, steps.choices
    rows, count, width = choices.pick(((2, 4, 16), (4, 2, 8), (1, 8, 32), (3, 2, 12), (32, 2, 2)))
    tile = steps.load((rows, count * width), choices.pick((FLOAT32, DTYPES["float16"])), "fragment")
    if choices.chance(50):
        threads, run = choices.pick((writer.threads, 32)), choices.pick((1, 2, 4))
        flat = f"(i * {count * width} + j)"
        holder = f"({flat} // {run} % {threads}, {flat} // {run * threads} * {run} + {flat} % {run})"
        steps.line(f"T.annotate_layout({{{tile}: T.Fragment({tile.shape}, forward_fn=lambda i, j: {holder})}})")
    largest = writer.allocate((rows, count), FLOAT32, "fragment")
    steps.line(f"T.reduce_absmax(T.reshape({tile}, {(rows, count, width)}), {largest}, dim=2)")
    with steps.parallel(tile.shape):
        steps.line(f"{tile}[i, j] -= {largest}[i, j // {width}]")
    steps.wrote(tile)
    steps.wrote(largest)


def rotary(steps):
    """Neighbouring loads, perhaps of shorter rows, and then each row's halves change places."""
    writer, choices = steps.writer, steps.choices
    rows, length = choices.pick(((4, 32), (16, 64), (3, 16)))
    dtype, index = choices.pick((FLOAT32, DTYPES["float16"], DTYPES["int8"])), writer.name("k")
    tiles, result = [writer.allocate((rows, length), dtype, "shared") for _ in range(2)], writer.name("turned")
    output, half = writer.output((2, rows, length), dtype), length // 2 - choices.pick((0, 0, 3))
    with writer.under(f"for {index} in T.Pipelined(2, num_stages=1)"):
        for tile in tiles:
            source = writer.input((2 * rows - 1, length - choices.pick((0, 0, 8, 3))), dtype)
            steps.line(f"T.copy({source}[{index} * {rows} : ({index} + 1) * {rows}, :], {tile})")
        steps.line(f'{result} = T.alloc_fragment({(rows, length)}, "{dtype.name}")')
        with steps.parallel((rows, length)):
            steps.line(f"{result}[i, j] = {tiles[0]}[i, j + {length - half} if j < {half} else j - {half}]")
        with steps.parallel((rows, length // 4)), writer.under("for v in T.vectorized(4)"):
            steps.line(f"{output.at([index, 'i', 'j * 4 + v'])} = {result}[i, j * 4 + v] + {tiles[1]}[i, j * 4 + v]")


def persistent(steps):
    writer, choices = steps.writer, steps.choices
    domain = choices.pick(((5,), (3, 4), (2, 3, 3), (4, 1)))
    names = [writer.name("tile") for _ in domain]
    last = choices.pick((domain[-1], f"T.min({writer.flag()}, {domain[-1]})"))
    extents = ", ".join(map(str, (*domain[:-1], last)))
    steps.line(f"{(order := writer.name('order'))} = T.alloc_var('int32')")
    arguments = f"[{extents}], {writer.blocks}, block, group_size={choices.pick((8, 1, 2))}"
    with writer.under(f"for {', '.join(names)} in T.Persistent({arguments})"):
        steps.line(f"{order} += 1")
        with steps.parallel((2,)):
            steps.line(f"{writer.output((*domain, 2), INT32).at([*names, 'i'])} = {order}")


def spelled_branch(steps):
    writer = steps.writer
    with writer.under(f"with T.If({writer.uniform_test()})"):
        for side in ("Then", "Else")[: steps.choices.between(1, 2)]:
            with steps.nested(f"with T.{side}()"):
                steps.steps(1)


def early_end(steps):
    with steps.writer.under(f"if {steps.writer.uniform_test()} and {steps.writer.uniform()} == 1"):
        steps.line("T.thread_return()")


def through_workspace(steps):
    """Each block reads what the next one has stored. A repeated grid would not fit on the GPU."""
    writer = steps.writer
    if writer.depth or writer.is_repeated or any("thread_return" in line for line in writer.lines):
        return steps.copy()
    tile, space = steps.some_tile(), writer.name("space")
    writer.workspaces.append(f'{space} = T.alloc_global({(writer.blocks, *tile.shape)}, "{tile.dtype.name}")')
    corner, other = ", 0" * len(tile.shape), writer.allocate(tile.shape, tile.dtype)
    steps.line(f"T.copy({tile}, {space}[block{corner}])")
    steps.line("T.sync_grid()")
    steps.line(f"T.copy({space}[(block + 1) % {writer.blocks}{corner}], {other})")
    return steps.wrote(other)


TAME = {reducer: 3, groups: 2}
NESTING = {spelled_branch: 1}
FOR_ALL_THREADS = {across_warp: 2, rotary: 2, vectors: 4, persistent: 1, early_end: 1, through_workspace: 1}
