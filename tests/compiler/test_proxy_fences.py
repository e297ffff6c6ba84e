"""TMA must not overwrite what ordinary loads still read. The simulator reports a kernel in which it could."""

import pytest
import torch

import tilewright as tw
import tilewright.language as T

STEPS, ROWS, COLUMNS = 6, 64, 64


def by_copy(tile, total):
    part = T.alloc_fragment((ROWS, COLUMNS), "float16")
    T.copy(tile, part)
    for i, j in T.Parallel(ROWS, COLUMNS):
        total[i, j] += part[i, j]


def by_element(tile, total):
    for i, j in T.Parallel(ROWS, COLUMNS):
        total[i, j] += tile[i, j]


def after_changing_it(tile, total):
    for i, j in T.Parallel(ROWS, COLUMNS):
        tile[i, j] = -tile[i, j]
    for i, j in T.Parallel(ROWS, COLUMNS):
        total[i, j] -= tile[i, j]


def under_a_condition(tile, total):
    if T.get_block_binding() % 2 == 0:
        T.macro(by_copy)(tile, total)
    else:
        T.macro(by_element)(tile, total)


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("add_tile", [by_copy, by_element, after_changing_it, under_a_condition])
def test_a_pipelined_tile_that_is_read_into_registers(device, add_tile, stages):
    blocks = 2 if device.type == "cpu" else 4096

    @T.prim_func
    def sums(x: T.Tensor((blocks, STEPS * ROWS, COLUMNS), "float16"), out: T.Tensor((blocks, ROWS, COLUMNS))):
        with T.Kernel(blocks) as block:
            tile, total = T.alloc_shared((ROWS, COLUMNS), "float16"), T.alloc_fragment((ROWS, COLUMNS), "float32")
            T.clear(total)
            for step in T.Pipelined(STEPS, num_stages=stages):
                T.copy(x[block, step * ROWS, 0], tile)
                T.macro(add_tile)(tile, total)
            T.copy(total, out[block, 0, 0])

    kernel, x = tw.compile(sums, out_idx=1), torch.randint(-9, 9, (blocks, STEPS * ROWS, COLUMNS), device=device).half()
    assert torch.equal(kernel(x), x.float().unflatten(1, (STEPS, ROWS)).sum(1))
    assert "tma_load" in kernel.get_kernel_source()


def test_a_tile_that_only_wgmma_reads_needs_no_fence():
    @T.prim_func
    def gram(x: T.Tensor((ROWS, STEPS * COLUMNS), "float16"), out: T.Tensor((ROWS, ROWS - 1))):
        with T.Kernel(1):
            tile, total = T.alloc_shared((ROWS, COLUMNS), "float16"), T.alloc_fragment((ROWS, ROWS), "float32")
            T.clear(total)
            for step in T.Pipelined(STEPS, num_stages=2):
                T.copy(x[0, step * COLUMNS], tile)
                T.gemm(tile, tile, total, transpose_B=True)
            T.copy(total, out[0, 0])

    source = tw.compile(gram).get_kernel_source()
    assert "tma_load" in source
    assert source.count("fence.proxy.async") == source.count("fence.mbarrier_init")
