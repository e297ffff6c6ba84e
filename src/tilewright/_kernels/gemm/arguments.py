"""The parameters that all GEMM kernels have."""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright._kernels.common.parameters import BOOL, INT, Parameter
from tilewright._kernels.gemm.config import Config
from tilewright._kernels.gemm.epilogue import Fused, adding
from tilewright._kernels.gemm.scheduler import SCHEDULERS, Problem, Scheduler
from tilewright._kernels.gemm.stream_k import StreamArguments


def matrices(name: str, rows: T.Int, columns: T.Int, dtype: str) -> Parameter:
    """The annotation of a stack of row-major matrices that TMA can address."""
    strides = T.dynamic(f"{name}_matrix, {name}_pitch", "int64", multiple=16 // T.dtype(dtype).bytes)
    return T.StridedTensor((T.dynamic(f"{name}_count"), rows, columns), (*strides, 1), dtype)


def _addend(config: Config, m: T.Int) -> Parameter:
    """The annotation of the tensor to add, which may broadcast."""
    pair = 2 if config.add_in_pairs else 1
    matrix, pitch, step = T.dynamic("add_matrix, add_pitch, add_step", "int64", multiple=pair)
    shape = T.dynamic("out_count"), m, T.dynamic("add_columns", multiple=pair)
    dtype = config.out_dtype if config.add == "out" else config.add
    return T.StridedTensor(
        shape, (matrix, pitch, 1 if config.add_in_pairs else step), dtype, aligned=config.add_in_pairs
    )


class Arguments(NamedTuple):
    """Each field holds its annotation at first, and its value inside the kernel."""

    a: T.GlobalTensor
    b: T.GlobalTensor
    out: T.GlobalTensor
    add: Any
    groups: Any
    stream: Any
    alignment: T.Expr = INT
    blocks: T.Expr = INT
    raster_m: T.Expr = INT
    evict_a_first: T.Expr = BOOL
    evict_b_first: T.Expr = BOOL

    @staticmethod
    def parameters(config: Config) -> "Arguments":
        m, n, k = T.dynamic("m, n, k")
        return Arguments(
            a=matrices("a", *((m, k) if config.a_k_major else (k, m)), config.dtype),
            b=matrices("b", *((n, k) if config.b_k_major else (k, n)), config.dtype),
            out=matrices("out", m, T.dynamic("padded_n"), config.out_dtype),
            add=_addend(config, m) if config.loads_addend else None,
            groups=None if config.grouping.is_dense else T.Tensor(T.dynamic("groups"), "int32", aligned=False),
            stream=StreamArguments.parameters(config) if config.tiling.stream_k else None,
        )

    def scheduler(self, config: Config) -> Scheduler:
        n, k = self.b.shape[1:] if config.b_k_major else reversed(self.b.shape[1:])
        out_matrices, m, _ = self.out.shape
        problem = Problem(m, n, k, self.groups, self.alignment, self.b.shape[0], out_matrices, self.raster_m)
        return SCHEDULERS[config.grouping](config, problem, self.stream)

    def adding(self, config: Config) -> Fused | None:
        return None if self.add is None else adding(config, self.add)
