"""Lowers a parallel loop to array operations: wide loads first, then the body, then packing and wide stores."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright._compiler.analysis.accesses import Access, accesses, has_conditional_reads
from tilewright._compiler.layout.fragments import check_access, register_behind
from tilewright._compiler.layout.vectorize import CopyAtom, choose_atom, vector_atom
from tilewright._compiler.lowering.scalars import Scalars
from tilewright._ir import arith, builder, linear
from tilewright._ir.buffers import Load, Scope
from tilewright._ir.dtypes import float32, int8, int32, int64, uint32
from tilewright._ir.expr import Expr, Op, Var, constant, expand, substitute
from tilewright._ir.expr import walk as walk_expr
from tilewright._ir.instructions.memory import AcquireLoad, AsyncCopy, AsyncStoreWords, Atomic
from tilewright._ir.source import KernelError
from tilewright._ir.statements import (
    Assign,
    Call,
    Each,
    For,
    Let,
    Loop,
    Parallel,
    Read,
    Registers,
    Run,
    Stmt,
    Store,
    Write,
    set_in,
    walk,
)
from tilewright._ir.target import Feature

_LARGEST_INLINED = 64  # nodes of an index. Without a limit, a chain of names could double the source at each link.


class Deferred(NamedTuple):
    """A store that happens after the body. `values` collects its elements, and `words` holds them packed."""

    store: Store
    atom: CopyAtom | None
    values: Registers | None
    words: Registers


def element_key(load: Load) -> tuple[int, ...]:
    return id(load.buffer), *map(id, load.args)


def may_be_skipped(access: Access) -> bool:
    """Whether a condition may be all that keeps a read within its tile."""
    sizes = zip(access.indices, access.buffer.shape, strict=True)
    if access.buffer.scope is Scope.GLOBAL or all(index.lo >= 0 and index.hi < size for index, size in sizes):
        return False
    return has_conditional_reads(access.stmt)


def _orders_memory(stmt: Stmt) -> bool:
    """Whether no load may move before it, or no store behind it."""
    instruction = stmt.instruction if isinstance(stmt, Call) else None
    return isinstance(instruction, AcquireLoad) or (isinstance(instruction, Atomic) and instruction.order != "relaxed")


class LoopBody(Scalars):
    """Lowers `count` of each thread's iterations, from its iteration `first`."""

    def __init__(self, loop: Parallel, outer: Scalars, first: Expr, count: int) -> None:
        super().__init__(outer.resources)
        assert loop.layout
        self.loop, self.layout, self.first, self.count = loop, loop.layout, first, count
        self.values = dict(outer.values)
        self.sole_writer = self.layout.is_first_copy(loop.threads.rank)
        self.touched = list(accesses(loop.body))
        statements = list(walk(loop.body))
        self.changed = {access.buffer.root for access in self.touched if access.writes}
        self.changed |= {buffer.root for stmt in statements if isinstance(stmt, Call) for buffer in stmt.writes}
        self.assigned: set[Var] = {stmt.var for stmt in statements if isinstance(stmt, Assign)}
        self.inner = set_in(loop.body, Let, For)
        private = {stmt.var for stmt in statements if isinstance(stmt, Assign) and stmt.declares}
        accumulates = loop.takes_turns or any(map(self._accumulates, self.touched))
        self.independent = self.assigned <= private and not accumulates
        self.body = self._with_names_inlined(loop.body)
        self.staged: dict[tuple[int, ...], Registers] = {}
        self.deferred: dict[Stmt, Deferred] = {}
        self.checked: set[tuple[object, ...]] = set()
        self.iteration = arith.lift(0)

    def _accumulates(self, access: Access) -> bool:
        """Whether several iterations of one thread may write the same element."""
        named = frozenset().union(*(expand(index).free for index in access.indices))
        repeating = {self.loop.vars[digit.axis] for digit in self.layout.register_digits if digit.axis is not None}
        held = self.resources.layouts.get(access.buffer)
        repeats = not repeating <= named or (held is not None and held.registers < self.layout.registers)
        return access.writes and (access.buffer.scope is Scope.LOCAL or repeats)

    def _is_stable(self, expr: Expr) -> bool:
        """Whether a value is the same before, in and after the body."""
        read = {node.buffer.root for node in walk_expr(expr) if isinstance(node, Load)}
        return expr.free.isdisjoint(self.assigned | self.inner) and read.isdisjoint(self.changed)

    def _with_names_inlined(self, body: list[Stmt]) -> list[Stmt]:
        """Indices spelled out in the loop's variables, so that they can be analysed and evaluated elsewhere."""
        names: dict[Var, Expr] = {}
        return [self._inlined(stmt, names) for stmt in body]

    def _inlined(self, stmt: Stmt, names: dict[Var, Expr]) -> Stmt:
        """A name that it gives joins the `names`."""
        if isinstance(stmt, Let | Assign):
            stmt = replace(stmt, value=substitute(stmt.value, names))
            if isinstance(stmt, Let) and stmt.value.dtype.is_integer and self._is_stable(stmt.value):
                names[stmt.var] = stmt.value if stmt.value.size <= _LARGEST_INLINED else stmt.var
        elif isinstance(stmt, Store):
            indices = tuple(substitute(index, names) for index in stmt.indices)
            stmt = replace(stmt, indices=indices, value=substitute(stmt.value, names))
        return stmt

    def _go_to(self, iteration: Expr, atom: CopyAtom | None = None) -> Expr:
        """Bind the loop's variables for one iteration, and return whether that iteration exists."""
        self.iteration, rank = iteration, self.loop.threads.rank
        register = self.first + iteration
        at = atom.coordinates(self.layout, rank, register) if atom else self.layout.coordinates(rank, register)
        self.values.update(zip(self.loop.vars, at, strict=True))
        return self.layout.holds(at)

    def register(self, access: Access) -> Expr:
        if access.buffer.scope is Scope.LOCAL:
            return super().register(access)
        held = self.resources.layouts[access.buffer]
        if (key := (element_key(access.element), access.writes)) not in self.checked:
            check_access(access, held, self.layout, self.loop.vars)
            self.checked.add(key)
        first_thread = dict(zip(self.loop.vars, self.layout.coordinates(0, self.first + self.iteration), strict=True))
        own = [self.value(index) for index in access.indices]
        return register_behind(held, own, [substitute(expand(index), first_thread) for index in access.indices])

    def load(self, load: Load) -> Expr:
        staged = self.staged.get(element_key(load))
        return Read(staged, self.iteration, load.dtype) if staged else super().load(load)

    def store(self, store: Store) -> None:
        deferred = self.deferred.get(store)
        if deferred is None:
            super().store(store)
        elif deferred.values:
            value = self.value(store.value)
            if deferred.values.dtype is not value.dtype:
                value = value.args[0] if deferred.values.dtype is float32 else arith.cast(arith.bits_of(value), uint32)
            builder.emit(Write(deferred.values, self.iteration, value))

    def may_reorder_memory(self) -> bool:
        return self.independent and not any(map(_orders_memory, walk(self.body)))

    def lower(self) -> None:
        if self.loop.asynchronous:
            self._copy_asynchronously()
            return
        if self.may_reorder_memory():
            self._plan()
        iteration = Var("i", int32, (0, self.count - 1))
        exists = self._go_to(iteration)
        if lowered := self.block(self.body):
            iterations = Each(iteration, self.count)
            with builder.inside(iterations if self.independent else iterations.as_loop()), builder.when(exists):
                for stmt in lowered:
                    builder.emit(stmt)
        for deferred in self.deferred.values():
            self._finish(deferred)

    def _atom(self, element: Load, stores: bool) -> CopyAtom | None:
        indirect = any(isinstance(node, Load) for index in element.args for node in walk_expr(index))
        # Matrix instructions touch other lanes' elements, and nothing would order those lanes' loads before the stores.
        root = element.buffer.root
        is_updated = root in self.changed and any(not x.writes and x.buffer.root is root for x in self.touched)
        atom = choose_atom(self.loop, element, stores, indirect or is_updated)
        if atom and stores and atom.kind != "vector" and not self.resources.target.has(Feature.STMATRIX):
            atom = choose_atom(self.loop, element, stores, True)
        return atom and self._usable(atom, element)

    def _usable(self, atom: CopyAtom, element: Load) -> CopyAtom | None:
        placing = element.buffer.placing  # one instruction reaches one view, and runs outside the body
        is_one_view = all(part.free.isdisjoint(self.loop.vars) for part in placing)
        is_stable = is_one_view and all(map(self._is_stable, (*element.args, *placing)))
        if not is_stable or element.buffer.safe_value is not None or self.count % atom.elements:
            return None
        self.resources.rely_on_alignment(element.buffer, 4 * atom.words)
        return atom

    def _plan(self) -> None:
        """Issue the wide loads, and set aside the stores that can be packed."""
        touched = list(accesses(self.body))
        called = {buffer.root for stmt in walk(self.body) if isinstance(stmt, Call) for buffer in stmt.writes}
        for position, access in enumerate(touched):
            root = access.buffer.root
            if root in called or not any(access.stmt is stmt for stmt in self.body):
                continue
            if isinstance(access.stmt, Store) and access.writes:
                if not any(later.buffer.root is root for later in touched[position + 1 :]):
                    self._defer(access.stmt)
            elif access.buffer.in_memory and not may_be_skipped(access) and not self._is_read_again(access, touched):
                self._stage(access.element)

    def _is_read_again(self, read: Access, touched: list[Access]) -> bool:
        """Whether any read of this element may follow a store to its buffer, and so must not see the early load."""
        stores = [at for at, x in enumerate(touched) if x.writes and x.buffer.root is read.buffer.root]
        if not stores:
            return False
        repeated = {inner for stmt in walk(self.body) if isinstance(stmt, For | Loop) for inner in walk(stmt.body)}
        reads = (
            (at, x)
            for at, x in enumerate(touched)
            if not x.writes and element_key(x.element) == element_key(read.element)
        )
        return any(at > stores[0] or x.stmt in repeated for at, x in reads)

    def _stage(self, element: Load) -> None:
        if element_key(element) in self.staged or (atom := self._atom(element, False)) is None:
            return
        words = Registers(f"{element.buffer.name}_part", element.dtype, self.count)
        for run, address, exists in self._instructions(atom, element, words):
            if not exists.lo:
                for word in range(atom.words):
                    builder.emit(Write(words, run.start + word, arith.cast(0, words.word_type)))
            with builder.when(exists):
                builder.call(atom.instruction(element.buffer.scope, False), run, address)
        self.staged[element_key(element)] = words

    def _instructions(self, atom: CopyAtom, element: Load, words: Registers) -> Iterator[tuple[Run, Expr, Expr]]:
        with builder.each(self.count // atom.elements) as step:
            exists = self._go_to(step * atom.elements, atom)
            address, inside = self.place(element.buffer, element.args)
            if element.buffer.scope is Scope.GLOBAL:
                address = _base_and_offset(self.place(element.buffer, [*map(self.value, element.args)])[0], step)
            yield Run(words, step * atom.words, atom.words), address, exists & inside

    def _defer(self, store: Store) -> None:
        element, dtype = Load(store.buffer, store.indices), store.buffer.dtype
        atom = self._atom(element, True) if store.buffer.in_memory else None
        if atom is None and not self._fills_whole_words(store):
            return
        words = Registers(f"{store.buffer.name}_part", dtype, self.count)
        values: Registers | None = words
        if isinstance(store.value, Load) and element_key(store.value) in self.staged:
            values, words = None, self.staged[element_key(store.value)]
        elif words.packing > 1:
            narrows = isinstance(store.value, Op) and store.value.op in (f"to_{dtype}", f"saturate_{dtype}")
            values = Registers(f"{store.buffer.name}_wide", float32 if narrows else uint32, self.count)
        self.deferred[store] = Deferred(store, atom, values, words)

    def _fills_whole_words(self, store: Store) -> bool:
        if store.buffer.scope is not Scope.FRAGMENT or not all(map(self._is_stable, store.indices)):
            return False
        packing, access = 32 // store.buffer.dtype.bits, Access(store.buffer, store.indices, True, store)
        if packing < 2 or self.count % packing:
            return False
        word, part = Var("word", int32, (0, self.count // packing - 1)), Var("part", int32, (0, packing - 1))
        self._go_to(word * packing)
        first = self.register(access)
        exists = self._go_to(word * packing + part)
        return bool(exists.lo) and first.multiple % packing == 0 and constant(self.register(access) - first - part) == 0

    def _finish(self, deferred: Deferred) -> None:
        store, atom, values, words = deferred
        if atom is None:
            with builder.each(words.words) as word:
                self._go_to(word * words.packing)
                register = self.register(Access(store.buffer, store.indices, True, store))
                value = _packed(values, words, word) if values else Read(words, word, uint32)
                builder.emit(Write(self.resources.registers(store.buffer), register // words.packing, value))
            return
        if values and values is not words:
            with builder.each(words.words) as word:
                builder.emit(Write(words, word, _packed(values, words, word)))
        self.resources.note_write(store.buffer)
        for run, address, exists in self._instructions(atom, Load(store.buffer, store.indices), words):
            with builder.when(exists & self.sole_writer):
                if store.buffer.barrier is None:
                    builder.call(atom.instruction(store.buffer.scope, True), run, address)
                else:
                    builder.call(AsyncStoreWords(atom.words), run, address, store.buffer.barrier)

    def _copy_asynchronously(self) -> None:
        (store,) = self.body
        assert isinstance(store, Store) and isinstance(store.value, Load)
        source, target = store.value, Load(store.buffer, store.indices)
        atom = vector_atom(self.loop, source, target)
        if atom is None or source.buffer.scope is not Scope.GLOBAL:
            raise KernelError(
                f"an asynchronous copy needs global rows that are known to be 4-byte aligned, which those of "
                f"`{source.buffer.name}` are not; declare its sizes and strides with T.dynamic(multiple=)"
            )
        size = 4 * atom.words
        self.resources.rely_on_alignment(source.buffer, size)
        with builder.each(self.count // atom.elements) as step:
            exists = self._go_to(step * atom.elements)
            address, inside = self.place(source.buffer, [self.value(index) for index in source.args])
            with builder.when(exists & self.sole_writer):
                place = self.place(target.buffer, target.args)[0]
                builder.call(AsyncCopy(size), place, _base_and_offset(address, step), arith.select(inside, size, 0))


def _base_and_offset(address: Expr, step: Expr) -> Expr:
    """Keeps the part that is constant once `step` is unrolled apart, so that it becomes the instruction's offset.

    NVRTC would otherwise add each offset to the tensor's address before the loop, in two registers apiece.
    """
    terms, offset = linear.terms_of(address)
    fixed = linear.combine([term for term in terms if term[0].pure and term[0].free <= step.free], offset, int64)
    return arith.rebuild("opaque", (address - fixed,), int64) + fixed


def _packed(values: Registers, words: Registers, word: Expr) -> Expr:
    parts: list[Expr] = [Read(values, word * words.packing + part, values.dtype) for part in range(words.packing)]
    if values.dtype is float32 and words.dtype is int8:
        return arith.call("saturate_int8x4", *parts)
    if values.dtype is float32:
        parts = [arith.call(f"pack_{words.dtype}", *parts[low : low + 2]) for low in range(0, len(parts), 2)]
    result = arith.cast(parts[0], uint32)
    for position, part in enumerate(parts[1:], 1):
        result |= arith.cast(part, uint32) << position * 32 // len(parts)
    return result
