"""A warpgroup's register arrays, which the tensor cores may hold for a time."""

from typing import Any, NamedTuple

import numpy as np

from tilewright._ir.dtypes import UNSIGNED, DType
from tilewright._ir.instructions.base import Array
from tilewright._ir.source import SimulationError, Site
from tilewright._ir.statements import Registers

THREADS = np.arange(128)


class Loan(NamedTuple):
    start: int
    end: int
    written: bool


class RegisterArray:
    """Held as [word, thread], with narrow elements packed as on the GPU."""

    def __init__(self, registers: Registers, filler: int) -> None:
        self.name, self.packing = registers.name, registers.packing
        word = UNSIGNED[max(registers.dtype.bits, 32)]
        self.words: Array = np.full((registers.words, 128 * word.bytes), filler, np.uint8).view(word.numpy)
        self._unwritten: Array | None = np.full_like(self.words, np.iinfo(word.numpy).max)  # None once all are written
        self.has_read_unwritten = False
        self.loans: dict[Loan, tuple[int, Site | None]] = {}  # with the group that ends each

    def _check(self, index: Any, packing: int, mask: Any, writes: bool) -> Any:
        """The index, safe to use in threads that do not run."""
        limit = len(self.words) * packing
        low, high = (int(index.min()), int(index.max())) if index.ndim else (int(index),) * 2
        is_lent = any(low < loan.end * packing and high >= loan.start * packing for loan in self.loans)
        if is_lent or low < 0 or high >= limit:
            used = index if mask is None else np.broadcast_arrays(index, mask)[0][np.broadcast_arrays(index, mask)[1]]
            if np.any((used < 0) | (used >= limit)):
                raise SimulationError("out of bounds", f"`{self.name}` is indexed outside its {limit} elements")
            for loan, (_, site) in self.loans.items():
                if (writes or loan.written) and np.any((used >= loan.start * packing) & (used < loan.end * packing)):
                    message = f"`{self.name}` is used while a GEMM still has it; T.wait_wgmma must come first"
                    raise SimulationError("use before wait", message, None, site)
            return np.clip(index, 0, limit - 1)
        return index

    @staticmethod
    def _elements(words: Array, dtype: DType) -> Array:
        return words.view(dtype.numpy).reshape(len(words), 128, -1)

    @staticmethod
    def _key(index: Any, packing: int) -> tuple[Any, ...]:
        if index.ndim and index.shape[-1] > 1:
            return index // packing, THREADS, index % packing
        index = index[..., 0] if index.ndim else index
        return (index, slice(None), 0) if packing == 1 else (index // packing, slice(None), index % packing)

    def get(self, index: Any, dtype: DType, mask: Any) -> Array:
        elements = self._elements(self.words, dtype)
        packing = elements.shape[-1]
        key = self._key(self._check(index, packing, mask, False), packing)
        if self._unwritten is not None and not self.has_read_unwritten:
            unwritten = self._elements(self._unwritten, UNSIGNED[8 * dtype.bytes])[key] != 0
            self.has_read_unwritten = bool((unwritten if mask is None else unwritten & mask).any())
        return elements[key] if index.ndim else elements[key].copy()

    def set(self, index: Any, value: Any, dtype: DType, mask: Any) -> None:
        elements = self._elements(self.words, dtype)
        packing = elements.shape[-1]
        index = self._check(index, packing, mask, True)
        if mask is None and np.ndim(value) <= max(index.ndim, 1):
            key = self._key(index, packing)
        else:
            index, value, threads, running = np.broadcast_arrays(index, value, THREADS, True if mask is None else mask)
            index, value = index[running], value[running]
            key = index // packing, threads[running], index % packing
        elements[key] = value
        if self._unwritten is not None:
            self._elements(self._unwritten, UNSIGNED[8 * dtype.bytes])[key] = 0
            self._forget_if_all_written(self._unwritten)

    def lend(self, loan: Loan, is_read: bool, until: int, site: Site | None) -> Array:
        self.loans[loan] = until, site
        if self._unwritten is not None:
            self.has_read_unwritten |= is_read and bool(self._unwritten[loan.start : loan.end].any())
            if loan.written:
                self._unwritten[loan.start : loan.end] = 0
                self._forget_if_all_written(self._unwritten)
        return self.words[loan.start : loan.end]

    def _forget_if_all_written(self, unwritten: Array) -> None:
        self._unwritten = unwritten if np.count_nonzero(unwritten) else None

    def end_loans(self, group: int) -> None:
        self.loans = {loan: held for loan, held in self.loans.items() if held[0] > group}
