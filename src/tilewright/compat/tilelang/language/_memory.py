"""TileLang's pointers, and the copies and atomics that take them or an element's neighbours."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright import language as T
from tilewright._compiler.layout.vectorize import is_contiguous
from tilewright._ir import arith, builder
from tilewright._ir.buffers import Buffer, Load, Scope, unflattened
from tilewright._ir.expr import constant, substitute
from tilewright._ir.instructions.memory import AsyncCopy, AsyncCopyCommit, AsyncCopyHold
from tilewright._ir.source import KernelError
from tilewright._ir.statements import Call, For, Stmt, Store
from tilewright.language._barriers import mbarrier_address
from tilewright.language._hints import ignore
from tilewright.language._loops import every_index
from tilewright.language._program import Annotation, TensorType
from tilewright.language._reads import without_points
from tilewright.language._regions import region
from tilewright.language._scopes import current


@Annotation
def Tensor(shape: Any, dtype: Any = "float32", data: Buffer | None = None, *, aligned: bool = True) -> Any:
    """A row-major tensor's type; or, with another tensor's `data`, a view of that."""
    return TensorType.of(shape, None, dtype, aligned) if data is None else T.view(data, shape, dtype)


class _Pointer:
    def __init__(self, element: Load) -> None:
        self.element = element


def access_ptr(base: Any, access_type: Any = "r", *extents: Any, offset: Any = 0, extent: Any = None) -> _Pointer:
    """The place of an element, or of a region's first, for `T.ptx_cp_async`."""
    corner = base if isinstance(base, Load) else region(base).element((), ())
    return _Pointer(_neighbour(corner, offset))


def tvm_access_ptr(dtype: Any, data: Buffer, offset: Any, extent: Any, rw_mask: Any) -> _Pointer:
    if T.dtype(dtype) is not data.dtype:
        raise KernelError(f"`{data.name}` holds {data.dtype}, not {dtype}; make a T.view of it first")
    return _Pointer(data[unflattened(arith.lift(offset), data.shape)])


def _neighbour(element: Load, distance: Any) -> Load:
    return element.buffer[(*element.args[:-1], element.args[-1] + distance)]


def _start_copy(target: Load, source: Load, size: int, predicate: Any = True) -> None:
    exists = arith.binary("and", predicate, source.buffer.contains(source.args))
    addresses = target.buffer.locate(target.args), source.buffer.locate(source.args)
    builder.emit(Call(AsyncCopy(size), (*addresses, arith.select(exists, size, 0)), writes=(target.buffer,)))


def _suits_cp_async(target: Load, source: Any, count: int) -> bool:
    if not isinstance(source, Load) or (target.buffer.scope, source.buffer.scope) != (Scope.SHARED, Scope.GLOBAL):
        return False
    return count * target.dtype.bits in (32, 64, 128) and target.dtype.bits >= 8 and source.buffer.safe_value is None


def ptx_cp_async(dst_access_ptr: Any, src_access_ptr: Any, num_elems: int, predicate: Any = None) -> None:
    """Each thread starts a copy of so many elements. They are zeros where they do not exist, or `predicate` fails."""
    if not isinstance(dst_access_ptr, _Pointer) or not isinstance(src_access_ptr, _Pointer):
        raise KernelError("T.ptx_cp_async takes two results of T.access_ptr")
    target, source = dst_access_ptr.element, src_access_ptr.element
    if not _suits_cp_async(target, source, int(num_elems)):
        raise KernelError("T.ptx_cp_async copies 4, 8 or 16 bytes from global to shared memory")
    _start_copy(target, source, int(num_elems) * target.dtype.bytes, True if predicate is None else predicate)


def ptx_commit_group() -> None:
    builder.call(AsyncCopyCommit())


def cp_async_barrier_noinc(barrier: Any) -> None:
    """Each thread arrives once its copies have landed. Programs rely on this to publish their plain stores too."""
    builder.call(AsyncCopyHold(), mbarrier_address(barrier))
    T.mbarrier_arrive(barrier)


def _copied_chunks(loop: For) -> list[tuple[Any, Any]]:
    """The target and the source of each statement, if all of them copy one aligned chunk."""
    count, stores = constant(loop.stop), without_points(loop.body)
    if not count or not loop.vectorized or (constant(loop.start), constant(loop.step)) != (0, 1):
        return []
    copies: list[tuple[Any, Any]] = [(Load(x.buffer, x.indices), x.value) for x in stores if isinstance(x, Store)]
    if len(copies) < len(stores) or not all(_suits_cp_async(target, source, count) for target, source in copies):
        return []
    return copies if all(is_contiguous(side, loop.var, count) for copy in copies for side in copy) else []


def _as_async_copies(loop: For) -> None:
    if not (copies := _copied_chunks(loop)):
        builder.emit(loop).body = builder.expanded(loop.body, For, _as_async_copies)
        return
    builder.open_block().extend(stmt for stmt in loop.body if not isinstance(stmt, Store))
    for copy in copies:
        target, source = (substitute(side, {loop.var: arith.lift(0)}) for side in copy)
        assert isinstance(target, Load) and isinstance(source, Load)
        _start_copy(target, source, int(loop.stop) * target.dtype.bytes)


@contextmanager
def attr(node: Any, attr_key: str, value: Any) -> Iterator[None]:
    """In an "async_scope", vectorised loads become `cp.async`. A "reduce_scope" names a reduction's operator."""
    if attr_key == "async_scope":
        statements: list[Stmt] = []
        with builder.into(statements):
            yield
        builder.open_block().extend(builder.expanded(statements, For, _as_async_copies))
    elif attr_key == "reduce_scope":
        current().extras[attr_key] = node
        yield
        del current().extras[attr_key]
    else:
        raise KernelError(f'T.attr takes the keys "async_scope" and "reduce_scope", not {attr_key!r}')


def _add_neighbours(count: int, dst: Any, value: Any) -> None:
    target, source = access_ptr(dst).element, access_ptr(value).element
    for distance in range(count):
        T.atomic_add(_neighbour(target, distance), _neighbour(source, distance))


def atomic_addx2(dst: Any, value: Any) -> None:
    """Adds an element and the next one of its row."""
    _add_neighbours(2, dst, value)


def atomic_addx4(dst: Any, value: Any) -> None:
    _add_neighbours(4, dst, value)


def dp4a(A: Any, B: Any, C: Any) -> None:
    """Adds to an element the products of four bytes of A and of B."""
    a, b, total = (access_ptr(operand).element for operand in (A, B, C))
    builder.store(total, total + sum(T.int32(_neighbour(a, at)) * T.int32(_neighbour(b, at)) for at in range(4)))


def im2col(
    img: Buffer, col: Any, nhw_step: Any, c_step: Any, kernel: int, stride: int, dilation: int, pad: int, **hints: Any
) -> None:
    """Loads one tile of the matrix that has a row for each output pixel, and the pixel's window in its columns.

    `img` is [images, height, width, channels], and the steps count tiles down and across.
    """
    ignore(hints)
    if not isinstance(img, Buffer) or len(img.shape) != 4 or len(region(col).shape) != 2:
        raise KernelError("T.im2col takes a tensor of [images, height, width, channels], and a matrix")
    _, *sizes, channels = img.shape
    height, width = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in sizes)
    with every_index(col.shape) as (row, column):
        pixel, term = nhw_step * col.shape[0] + row, c_step * col.shape[1] + column
        y = pixel // width % height * stride + term // channels // kernel * dilation - pad
        x = pixel % width * stride + term // channels % kernel * dilation - pad
        is_whole = constant(arith.lift(kernel * kernel * channels % col.shape[1])) == 0
        y = y if is_whole else arith.select(term // channels < kernel * kernel, y, -1)
        col[row, column] = img[pixel // (height * width), y, x, term % channels]
