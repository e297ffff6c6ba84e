"""Finds the buffers in which each thread keeps to elements of its own, so that no barrier need order them."""

import math
from collections import defaultdict

import numpy as np

from tilewright._compiler.analysis.accesses import Access, own_accesses, own_footprint
from tilewright._ir import linear
from tilewright._ir.buffers import Buffer
from tilewright._ir.dtypes import int32, int64
from tilewright._ir.expr import Expr, Op, Var, evaluate, expand
from tilewright._ir.statements import THREAD, Assert, Assign, For, If, Let, Parallel, Stmt, Store, walk

_LONGEST_TRIED, _MOST_TRIED = 64, 1 << 17  # iterations of one loop; points of one access


def kept_apart(block: list[Stmt], fixed: frozenset[Var]) -> frozenset[Buffer]:
    """Those that the block changes, where no element that one thread writes is touched by another.

    The `fixed` variables have one value throughout, in all threads.
    """
    statements = list(walk(block))
    shared_out = {inner for stmt in statements if isinstance(stmt, Parallel) for inner in walk(stmt.body)}
    found: dict[Buffer, list[Access]] = defaultdict(list)
    others: set[Buffer] = set()
    for stmt in statements:
        if stmt in shared_out or not isinstance(stmt, Let | Assign | Store | If | For | Assert):
            others.update(buffer for buffer, _ in own_footprint(stmt))
        else:
            for access in own_accesses(stmt):
                found[access.buffer.root].append(access)
    counters = {x.var for x in statements if isinstance(x, For) and x.var.hi - x.var.lo < _LONGEST_TRIED}
    candidates = (root for root in found.keys() - others if root.in_memory)
    return frozenset(root for root in candidates if _are_apart(found[root], counters, fixed))


def _terms(index: Expr) -> tuple[linear.Terms, int]:
    terms, offset = linear.terms_of(index)
    flat: linear.Terms = []
    for atom, factor in terms:
        widens = isinstance(atom, Op) and (atom.op, atom.dtype, atom.args[0].dtype) == ("cast", int64, int32)
        inner, shift = _terms(atom.args[0]) if widens else ([(atom, 1)], 0)
        flat += [(part, factor * scale) for part, scale in inner]
        offset += factor * shift
    return flat, offset


def _are_apart(accesses: list[Access], counters: set[Var], fixed: frozenset[Var]) -> bool:
    """Tries every thread and counter. An index's other terms may be anything, so it counts modulo their divisor."""
    if not any(x.writes for x in accesses) or any(x.buffer is not accesses[0].buffer for x in accesses):
        return False
    if not all(part.free <= fixed for part in accesses[0].buffer.placing):  # one index may then name many elements
        return False

    def is_tried(atom: Expr) -> bool:
        return atom.pure and atom.free <= counters | {THREAD}

    indices = [[_terms(expand(index)) for index in access.indices] for access in accesses]
    moduli = []
    for axis in zip(*indices, strict=True):
        others = [{(id(atom), n): (atom, n) for atom, n in terms if not is_tried(atom)} for terms, _ in axis]
        cancelled = {key for key, (atom, _) in others[0].items() if atom.pure and atom.free <= fixed}
        cancelled = cancelled.intersection(*others)
        moduli.append(
            math.gcd(*(x.multiple * n for own in others for key, (x, n) in own.items() if key not in cancelled))
        )
    points = []
    for access, axes in zip(accesses, indices, strict=True):
        threads = access.stmt.threads
        named = list({var for terms, _ in axes for atom, _ in terms if is_tried(atom) for var in atom.free} - {THREAD})
        ranges = [range(threads.first, threads.end), *(range(x.lo, x.hi + 1) for x in named)]
        if threads.copies > 1 or math.prod(map(len, ranges)) > _MOST_TRIED:
            return False
        grids = np.meshgrid(*ranges)
        values = {var: grid.ravel().astype(var.dtype.numpy) for var, grid in zip((THREAD, *named), grids, strict=True)}
        key = np.zeros(grids[0].size, np.int64)  # a hash, whose collisions only cost a barrier
        with np.errstate(all="ignore"):
            for (terms, offset), modulus in zip(axes, moduli, strict=True):
                at = offset + sum(np.int64(evaluate(atom, values)) * n for atom, n in terms if is_tried(atom))
                key = key * 1_000_003 + (at % modulus if modulus else at)
        points.append(np.stack([key, values[THREAD], np.full(key.size, access.writes)]))
    keys, thread, writes = np.concatenate(points, axis=1)
    _, first, element = np.unique(keys, return_index=True, return_inverse=True)
    return not np.isin(element[thread != thread[first][element]], element[writes != 0]).any()
