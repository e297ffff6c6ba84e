import pytest
import torch

import tilewright as tw
import tilewright.language as T


def transposer(rows, columns, threads, dtype="int8", first_thread=0, swizzle=None):
    @T.prim_func
    def transpose(x: T.Tensor((rows, columns), dtype), y: T.Tensor((columns, rows), dtype)):
        with T.Kernel(1, threads=threads):
            source = T.alloc_shared((2, rows, columns), dtype, swizzle=swizzle)
            target = T.alloc_shared((columns, rows), dtype)
            T.copy(x, source[1])
            if T.get_thread_binding() >= first_thread:
                T.transpose_bytes(source[1], target)
            T.copy(target, y)

    return tw.compile(transpose)


@pytest.mark.parametrize(
    ("rows", "columns", "threads", "options"),
    [
        (128, 128, 128, {"dtype": "float8_e4m3fn"}),
        (128, 64, 128, {"first_thread": 64, "swizzle": 32}),
        (96, 80, 128, {}),
        (32, 16, 256, {}),
    ],
)
def test_columns_become_rows_in_the_order_of_slots(device, rows, columns, threads, options):
    x = torch.randint(0, 256, (rows, columns), dtype=torch.uint8, device=device)
    y, dtype = x.new_zeros(columns, rows), getattr(torch, options.get("dtype", "int8"))
    transposer(rows, columns, threads, **options)(x.view(dtype), y.view(dtype))
    order = [0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15]
    assert [T.row_in_slot(slot) for slot in range(16)] == order
    assert torch.equal(y, x.view(-1, 16, columns)[:, order].reshape(rows, columns).T)


def test_it_moves_whole_matrices():
    source = transposer(128, 64, 128).get_kernel_source()
    assert "ldmatrix.sync.aligned.m8n8.x4.trans" in source
    assert "stmatrix.sync.aligned.m8n8.x4" in source


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((48, 32, 128), r"\[32m, 16n\]"),
        ((32, 32, 128, "float16"), "8-bit type"),
        ((32, 32, 128, "int8", 8), "whole warps"),
        ((32, 24, 128), "multiples of 16"),
    ],
)
def test_what_it_cannot_move_is_refused(arguments, message):
    with pytest.raises(tw.KernelError, match=message):
        transposer(*arguments).get_kernel_source()
