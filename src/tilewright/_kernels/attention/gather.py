"""Copies of rows that lie anywhere in a tensor.

Each thread works out where its few rows start, and lists that in shared memory for the threads that copy them.
"""

import tilewright.language as T

_PANEL_BYTES = 128


class RowGather:
    def __init__(self, tensor: T.GlobalTensor, rows: int, is_aligned: bool = True) -> None:
        """`tensor` is [batch or pages, tokens, heads, head_dim]. Aligned rows go by `cp.async`, and commit nothing."""
        self.tensor, self.is_aligned = tensor, is_aligned
        self.unit = 16 // tensor.dtype.bytes if is_aligned else 1
        self.places = T.named(T.alloc_shared(rows, T.int64), "places")

    @T.macro
    def list_row(self, row: T.Expr, counts: T.Bool, batch: T.Int, token: T.Int, head: T.Int) -> None:
        """A row that does not count arrives as zeros. A barrier must stand between the lists and the copies."""
        place = T.int64(0)
        for index, stride in zip((batch, token, head), self.tensor.strides, strict=False):
            step = T.uint64(stride) // self.unit
            place += T.int64(T.uint64(T.uint32(index)) * step)
        self.places[row] = place | T.int64(T.int32(counts) - 1)  # or -1, with no branch around the products

    @T.macro
    def copy(self, first_column: T.Int, columns: int, tile: T.Region, at_once: int) -> None:
        """It takes rows `at_once`, panel by panel, so that a thread finds each address once."""
        tensor = self.tensor
        shape, strides = (1 << 62, tensor.shape[3]), (self.unit, tensor.strides[3])
        matrix = T.make_tensor(tensor.address, shape, tensor.dtype, strides)  # in which a row starts at every `unit`
        panel = min(tile.shape[1], _PANEL_BYTES // tensor.dtype.bytes) if self.is_aligned else tile.shape[1]
        for first in T.serial(0, tile.shape[0], at_once, unroll=False):
            first = T.assume_within(first, 0, tile.shape[0] - at_once)
            places = T.alloc_fragment(at_once, T.int64)
            T.copy(self.places[first : first + at_once], places)
            for left in T.static_range(0, columns, panel):
                source = T.gather(matrix[:, first_column + left : first_column + left + panel], places)
                target = tile[first : first + at_once, left : left + panel]
                if self.is_aligned:
                    T.async_copy(source, target, commit=False)
                else:
                    T.copy(source, target)
