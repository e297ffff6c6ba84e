"""The simulator must miss no wait of the GEMM kernel, and the kernel must have none to spare."""

from unittest import mock

import pytest
import torch
from gemm_problems import FP32, integers, tiled

import tilewright as tw
from tilewright._ir.instructions.sync import MbarrierWait
from tilewright._ir.instructions.tma import TmaStoreWait
from tilewright._ir.source import SimulationError
from tilewright._ir.statements import Call, Sync, WaitWgmma, walk
from tilewright._kernels.gemm.config import Config, Tiling
from tilewright._kernels.gemm.grouping import DENSE
from tilewright._kernels.gemm.sm90 import gemm
from tilewright._ops.gemm import launch
from tilewright._runtime.kernel import Kernel

TILING = Tiling(2, 64, 256, 64, "b")
CONFIG = Config(DENSE, "bfloat16", "float32", True, True, "", False, 1, TILING)
DEPTH = 64 * (CONFIG.stages + 1)  # over two tiles, the ring wraps twice
WAITS = 9


def is_wait(stmt):
    if isinstance(stmt, Call):
        return isinstance(stmt.instruction, MbarrierWait | TmaStoreWait)
    return isinstance(stmt, Sync | WaitWgmma)


def waits_by_line(program):
    """Unrolling repeats a line's statement, and an author who deletes the line deletes them all."""
    lines = {}
    for block in [program.body, *(block for stmt in walk(program.body) for block in stmt.blocks)]:
        for stmt in filter(is_wait, block):
            lines.setdefault(stmt.site, []).append((block, stmt))
    return list(lines.values())


def multiply_with(program):
    """One cluster of two blocks, with two tiles each."""
    a, b = integers(256, DEPTH), integers(DEPTH, 512, transposed=True)
    with tw.simulate(sms=2), tiled(TILING), mock.patch.object(launch, "kernel_for", lambda *recipe: Kernel.of(program)):
        return tw.matmul(a, b, out_dtype=FP32), a.float() @ b.float()


def test_the_kernel_passes_with_all_its_waits():
    program = gemm(CONFIG)
    assert len(waits_by_line(program)) == WAITS
    assert torch.equal(*multiply_with(program))


@pytest.mark.parametrize("which", range(WAITS))
def test_deleting_a_wait_is_reported_with_a_line(which):
    program = gemm(CONFIG)
    for block, wait in waits_by_line(program)[which]:
        block[:] = [stmt for stmt in block if stmt is not wait]
    with pytest.raises(SimulationError, match=r'_kernels.*\.py", line \d+'):
        multiply_with(program)
