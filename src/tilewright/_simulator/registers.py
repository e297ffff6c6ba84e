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

    def __init__(self, registers: Registers) -> None:
        self.name, self.packing = registers.name, registers.packing
        # All ones are NaN, so a use of an unwritten register shows.
        self.words: Array = np.full((registers.words, 128), -1).astype(UNSIGNED[max(registers.dtype.bits, 32)].numpy)
        self.loans: dict[Loan, tuple[int, Site | None]] = {}  # with the group that ends each

    def _check(self, index: Any, packing: int, mask: Any, writes: bool) -> Any:
        """The index, safe to use in threads that do not run."""
        limit = len(self.words) * packing
        if self.loans or index.min() < 0 or index.max() >= limit:
            used = index if mask is None else np.broadcast_arrays(index, mask)[0][np.broadcast_arrays(index, mask)[1]]
            if np.any((used < 0) | (used >= limit)):
                raise SimulationError("out of bounds", f"`{self.name}` is indexed outside its {limit} elements")
            for loan, (_, site) in self.loans.items():
                if (writes or loan.written) and np.any((used >= loan.start * packing) & (used < loan.end * packing)):
                    message = f"`{self.name}` is used while a product still has it; T.wait_wgmma must come first"
                    raise SimulationError("use before wait", message, None, site)
            return np.clip(index, 0, limit - 1)
        return index

    def _elements(self, dtype: DType) -> tuple[Array, int]:
        packing = max(32 // dtype.bits, 1)
        return self.words.view(dtype.numpy).reshape(len(self.words), 128, packing), packing

    @staticmethod
    def _key(index: Any, packing: int) -> tuple[Any, ...]:
        if index.ndim and index.shape[-1] > 1:
            return index // packing, THREADS, index % packing
        index = index[..., 0] if index.ndim else index
        return (index, slice(None), 0) if packing == 1 else (index // packing, slice(None), index % packing)

    def get(self, index: Any, dtype: DType, mask: Any) -> Array:
        elements, packing = self._elements(dtype)
        found = elements[self._key(self._check(index, packing, mask, False), packing)]
        return found if index.ndim else found.copy()

    def set(self, index: Any, value: Any, dtype: DType, mask: Any) -> None:
        elements, packing = self._elements(dtype)
        index = self._check(index, packing, mask, True)
        if mask is None and np.ndim(value) <= max(index.ndim, 1):
            elements[self._key(index, packing)] = value
            return
        index, value, threads, running = np.broadcast_arrays(index, value, THREADS, True if mask is None else mask)
        index = index[running]
        elements[index // packing, threads[running], index % packing] = value[running]

    def end_loans(self, group: int) -> None:
        self.loans = {loan: held for loan, held in self.loans.items() if held[0] > group}
