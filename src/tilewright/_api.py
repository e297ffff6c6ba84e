"""The names of the `tilewright` namespace."""

from tilewright import compat as compat
from tilewright._ir.source import KernelError as KernelError
from tilewright._ir.source import SimulationError as SimulationError
from tilewright._ops.attention.api import attention as attention
from tilewright._ops.gemm.api import grouped_matmul as grouped_matmul
from tilewright._ops.gemm.api import masked_matmul as masked_matmul
from tilewright._ops.gemm.api import matmul as matmul
from tilewright._ops.indexer.api import index_scores as index_scores
from tilewright._ops.indexer.api import top_indices as top_indices
from tilewright._ops.mla.api import sparse_attention as sparse_attention
from tilewright._ops.quantize.api import quantize as quantize
from tilewright._runtime.simulation import simulate as simulate
from tilewright.language._autotune import autotune as autotune
from tilewright.language._jit import compile as compile
from tilewright.language._jit import jit as jit
