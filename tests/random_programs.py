"""Seeded random programs. Each step is written twice, in the tile language and in NumPy.

All values are small integers, so the two must agree exactly, in whatever order they sum.
"""

import random
import runpy
from textwrap import indent

import numpy as np
import torch

import tilewright as tw

_EACH = "for i, j in T.Parallel(bm, bn):\n    "
_ROW, _COLUMN = "for i in T.Parallel(bm):\n    ", "for j in T.Parallel(bn):\n    "

_PROGRAM = """\
import numpy as np
import tilewright.language as T

bm, bn, bk, dtype = {bm}, {bn}, {bk}, "{dtype}"
M, N, K = {sizes}

@T.prim_func
def kernel(
    A: T.Tensor((M, K), dtype), B: T.Tensor({b_shape}, dtype), X: T.Tensor((M, N), dtype), Flags: T.Tensor(8, "int32"),
    Out: T.Tensor((M, N), "float32"), Rows: T.Tensor((T.ceildiv(N, bn), M), "float32"), Total: T.Tensor(N, "float32"),
    turns: T.int32,
):
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads={threads}) as (bx, by):
        a, b = T.alloc_shared((bm, bk), dtype), T.alloc_shared({b_tile}, dtype)
        x, s = T.alloc_shared((bm, bn), dtype), T.alloc_shared((bm, bn), "float32")
        acc, other = T.alloc_fragment((bm, bn), "float32"), T.alloc_fragment((bm, bn), "float32")
        held, weights = T.alloc_fragment((bm, bk), dtype), T.alloc_fragment((bm, bn), dtype)
        v = T.alloc_shared((bn, bn), dtype)
        row, column = T.alloc_fragment(bm, "float32"), T.alloc_fragment(bn, "float32")
        count, k = T.alloc_var("int32"), 0
        for tile in x, acc, other, weights, row, column{carried}:
            T.clear(tile)
{kernel}
        T.copy(acc, Out[by * bm, bx * bn])
        T.copy(row, Rows[bx, by * bm])
        T.atomic_add(Total[bx * bn], column)

def block(bx, by, A, B, X, Flags, Out, Rows, Total, turns):
    a, b, x, acc, other = (np.zeros(shape) for shape in [(bm, bk), (bk, bn), (bm, bn), (bm, bn), (bm, bn)])
    row, column, count, k = np.zeros(bm), np.zeros(bn), 0, 0
    v, weights = np.zeros((bn, bn)), np.zeros((bm, bn))
    i, j = np.ogrid[:bm, :bn]
    def tile(tensor, top, left, rows, columns):
        down, across = np.ogrid[top : top + rows, left : left + columns]
        inside = (down >= 0) & (down < len(tensor)) & (across >= 0) & (across < tensor.shape[1])
        return tensor[down * inside, across * inside] * inside
{numpy}
    rows, columns = Out[by * bm :, bx * bn :][:bm, :bn].shape
    Out[by * bm :, bx * bn :][:rows, :columns] = acc[:rows, :columns]
    Rows[bx, by * bm :][:rows] = row[:rows]
    Total[bx * bn :][:columns] += column[:columns]
"""


def _joined(steps):
    return tuple("\n".join(texts) or "pass" for texts in zip(*steps, strict=True)) or ("pass", "pass")


def _under(heads, steps):
    return tuple(f"{head}:\n{indent(body, '    ')}" for head, body in zip(heads, _joined(steps), strict=True))


class _Writer:
    def __init__(self, rng):
        self.rng, self.transposed, self.chained = rng, rng.random() < 0.5, rng.random() < 0.3
        self.carries = rng.random() < 0.2  # operands outlive the turn that loads them, which forbids a prefetch

    def loads(self):
        shift = self.rng.choice([*"000000", "8", "1", "-8", "Flags[0] * 8"])
        corner = "bx * bn, k * bk" if self.transposed else "k * bk, bx * bn"
        return [
            (f"T.copy(A[by * bm, k * bk + {shift}], a)", f"a = tile(A, by * bm, k * bk + {shift}, bm, bk)"),
            (f"T.copy(B[{corner}], b)", "b = tile(B, k * bk, bx * bn, bk, bn)"),
        ]

    def product(self):
        flag = f"transpose_B={self.transposed}"
        negated = "for i, j in T.Parallel(bm, bk):\n    {0}[i, j] = -{0}[i, j]"
        plain = f"T.gemm(a, b, acc, {flag})", "acc = acc + a @ b"
        return self.rng.choice(
            [
                plain,
                plain,
                (f"T.gemm(a, b, acc, {flag}, clear_accum=k == 1)", "acc = acc * (k != 1) + a @ b"),
                (f"T.gemm(a, b, other, {flag}, policy=T.GemmWarpPolicy.FullRow)", "other = other + a @ b"),
                (f"T.copy(a, held)\n{negated.format('held')}\nT.gemm(held, b, acc, {flag})", "acc = acc - a @ b"),
                (f"{negated.format('a')}\n{plain[0]}", f"a = -a\n{plain[1]}"),
            ]
        )

    def reduction(self):
        name, clear = self.rng.choice(["sum", "max", "min"]), self.rng.random() < 0.5
        axis, target = self.rng.choice([(1, "row"), (0, "column")])
        source, staging = self.rng.choice([("acc", ""), ("other", ""), ("s", "T.copy(acc, s)\n"), ("x", "")])
        new = f"{'acc' if source == 's' else source}.{name}({axis})"
        combine = {"sum": "add", "max": "maximum", "min": "minimum"}[name]
        wrap = f"{_ROW}row[i] = row[i] % 61" if axis else f"{_COLUMN}column[j] = column[j] % 61"
        return (
            f"{staging}T.reduce_{name}({source}, {target}, dim={axis}, clear={clear})\n{wrap}",
            f"{target} = {new if clear else f'np.{combine}({target}, {new})'} % 61",
        )

    def elementwise(self):
        n = self.rng.randint(1, 5)
        return self.rng.choice(
            [
                (f"{_EACH}acc[i, j] += row[i] - column[j]", "acc = acc + row[:, None] - column"),
                (f"{_EACH}acc[i, j] = T.max(acc[i, j], other[i, j])", "acc = np.maximum(acc, other)"),
                (f"{_EACH}other[i, j] = acc[(i + {n}) % bm, j] - count", f"other = np.roll(acc, -{n}, 0) - count"),
                (f"{_EACH}acc[i, j] += other[i, bn - 1 - j]", "acc = acc + other[:, ::-1]"),
                (f"{_EACH}if (i + j) % {n} == Flags[2]:\n        acc[i, j] = j",
                 f"acc = np.where((i + j) % {n} == Flags[2], j, acc)"),
                (f"{_EACH}acc[i, j] -= X[by * bm + i, bx * bn + j - {n}]",
                 f"acc = acc - tile(X, by * bm, bx * bn - {n}, bm, bn)"),
                (f"{_EACH}acc[i, j] += x[i, j]", "acc = acc + x"),
                (f"T.copy(acc, s)\n{_EACH}other[i, j] = s[bm - 1 - i, j]", "other = acc[::-1]"),
                (f"{_ROW}row[i] = acc[i, {n} % bn] % 7", f"row = acc[:, {n} % bn] % 7"),
                (f"{_COLUMN}column[j] += row[j % bm]", "column = column + row[np.arange(bn) % bm]"),
                (f"for i, j in T.Parallel(T.min(Flags[3] + {n}, bm), bn):\n    acc[i, j] += 1",
                 f"acc = acc + (i < Flags[3] + {n})"),
                (f"T.fill(other[bm // 2 :, :], {n})", f"other = np.where(i >= bm // 2, {n}, other)"),
                ("T.copy(X[by * bm + k, bx * bn], x)", "x = tile(X, by * bm + k, bx * bn, bm, bn)"),
                ("T.copy(X[by * bm, bx * bn], other)", "other = tile(X, by * bm, bx * bn, bm, bn)"),
                ("T.cumsum(x, other, dim=1)", "other = x.cumsum(1)"),
                ("count += Flags[k % 8]",) * 2,
            ]
        )  # fmt: skip

    def test(self):
        return self.rng.choice(["Flags[k % 8] > 0", "k % 2 == 0", "bx == 0", "count < 2", "row[0] > 0", "turns > 1"])

    def steps(self, most):
        kinds = self.elementwise, self.reduction, self.product, self.branch
        return [kind() for kind in self.rng.choices(kinds, (5, 3, 2 * self.carries, most), k=self.rng.randint(0, most))]

    def branch(self):
        return _under([f"if {self.test()}"] * 2, [self.elementwise(), *self.steps(1)])

    def chain(self):
        """One product feeds another, as in attention."""
        loads = [*self.loads(), ("T.copy(X[k, bx * bn], v)", "v = tile(X, k, bx * bn, bn, bn)")]
        self.rng.shuffle(loads)
        return [
            *loads,
            (f"T.gemm(a, b, other, transpose_B={self.transposed}, clear_accum=True)", "other = a @ b"),
            *self.steps(2),
            (f"{_EACH}weights[i, j] = other[i, j] % 3", "weights = other % 3"),
            ("T.gemm(weights, v, acc)", "acc = acc + weights @ v"),
        ]

    def loop(self):
        work = [*self.loads(), *self.steps(1), self.product()]
        if self.chained:
            work = self.chain()
        if self.carries and self.rng.random() < 0.5:  # each turn then reads what the one before has loaded
            work.insert(0, work.pop())
        if self.rng.random() < 0.2:
            work = [_under([f"if {self.test()}"] * 2, work)]
        if self.rng.random() < 0.15:
            leave = self.rng.choice(["break", "continue"])
            work.insert(self.rng.randint(0, len(work)), _under([f"if {self.test()}"] * 2, [(leave, leave)]))
        bounds = self.rng.choice(["turns", "1, turns + bx", "3", "Flags[1] + 2"])
        heads = f"for k in T.Pipelined({bounds}, num_stages={self.rng.randint(0, 4)})", f"for k in range({bounds})"
        loop = _under(heads, work + self.steps(0 if self.chained else 2))
        return _joined(
            [_under(["for _ in range(2)"] * 2, [loop]) if self.rng.random() < 0.15 else loop, ("k = 0",) * 2]
        )


def program(seed, folder):
    """The compiled kernel, its arguments with the outputs zeroed, and the right outputs."""
    rng = random.Random(seed)
    odd = rng.random() < 0.4
    bm, bn, bk = (
        rng.choice([3, 7, 16, 24, 33, 64] if odd else sizes)
        for sizes in ([64, 64, 128, 32], [32, 48, 64], [16, 32, 64])
    )
    unit, dynamic = rng.choice([1, 8, 8] if odd else [1, 8, 8, 8, 8]), rng.random() < 0.3
    m, n, k = rng.randint(1, 2 * bm), *(-(-rng.randint(1, size) // unit) * unit for size in (2 * bn, 4 * bk))
    dtype, writer = rng.choice(["float16", "float16", "bfloat16", "float32"]), _Writer(rng)
    transposed = writer.transposed
    kernel, numpy = _joined(
        [*writer.steps(2), *(writer.loop() for _ in range(rng.choice([1, 1, 2]))), *writer.steps(3)]
    )
    source = _PROGRAM.format(
        bm=bm,
        bn=bn,
        bk=bk,
        dtype=dtype,
        kernel=indent(kernel, " " * 8),
        numpy=indent(numpy, " " * 4),
        sizes=f'T.dynamic("M"), *T.dynamic("N, K", multiple={rng.choice([1, unit])})' if dynamic else f"{m}, {n}, {k}",
        threads=rng.choice(
            [1, 32, 48, 96, 128, 256] if odd and bm * bn < 200 else [64, 128, 128, 256] + [256] * 8 * writer.chained
        ),
        carried=", a, b, v" * writer.carries,
        b_shape="(N, K)" if transposed else "(K, N)",
        b_tile="(bn, bk)" if transposed else "(bk, bn)",
    )
    (path := folder / f"program_{seed}.py").write_text(source)
    names = runpy.run_path(str(path))

    values = np.random.default_rng(seed)
    a, b, x = (values.integers(-2, 3, shape) for shape in [(m, k), (k, n), (m, n)])
    flags, turns, across = values.integers(0, 3, 8), rng.randint(0, 6), -(-n // bn)
    right = np.zeros((m, n)), np.zeros((across, m)), np.zeros(n)
    for bx, by in np.ndindex(across, -(-m // bm)):
        names["block"](bx, by, a, b, x, flags, *right, turns)

    inputs = [torch.tensor(z.copy()).to(getattr(torch, dtype)) for z in (a, b.T if transposed else b, x)]
    right = [torch.tensor(z).float() for z in right]
    options = rng.choice([{}, {}, {}, {"target": "sm_80"}, {"pass_configs": {"tl.disable_warp_specialized": True}}])
    return (
        tw.compile(names["kernel"], **options),
        [*inputs, torch.tensor(flags).int(), *map(torch.zeros_like, right), turns],
        right,
    )


def check(seed, folder, device):
    kernel, arguments, right = program(seed, folder)
    arguments = [x.to(device) if torch.is_tensor(x) else x for x in arguments]
    kernel(*arguments)
    torch.testing.assert_close([x.cpu() for x in arguments[4:7]], right, rtol=0, atol=0)
