"""A pipelined loop takes the fast form where it may, and gives the same result in every form."""

import pytest
import torch
from small_kernels import expect, kernel_of, whole

import tilewright as tw
import tilewright.language as T

FORMS = {
    "producer": ({}, ["tma_load", "wgmma"]),
    "no producer": ({"pass_configs": {"tl.disable_warp_specialized": True}}, ["cp.async.cg", "wgmma"]),
    "sm_80": ({"target": "sm_80"}, ["cp.async.cg", "mma.sync"]),
}


def with_turns(x, turns):
    x[0, 0] = turns
    return x.half()


def product(stages):
    def body(X, Out):
        a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
        sums = T.alloc_fragment((64, 64), "float32")
        T.clear(sums)
        for k in T.Pipelined(T.int32(X[0, 0]), num_stages=stages):
            first = 32 * k
            T.copy(X[0, first], a)
            T.copy(X[first, 0], b)
            T.gemm(a, b, sums)
        T.copy(sums, Out[0, 0])

    return body


def with_run_time_sizes(X: T.Tensor((64, T.dynamic("n")), "float16"), out: T.ptr, columns: T.int32):
    with T.Kernel(1):
        T.macro(product(2))(X, T.make_tensor(out, (64, columns)))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("turns", [0, 1, 5])
def test_a_product(device, form, turns):
    (options, instructions), x = FORMS[form], with_turns(whole(136, 136), turns)
    right = x[:60, : 32 * turns].float() @ x[: 32 * turns, :56].float()
    source = expect(device, x, right, **options)(product(3)).get_kernel_source()
    assert all(word in source for word in instructions)


@pytest.mark.parametrize(("columns", "by_tma"), [(56, True), (53, False)])
def test_an_accumulator_is_stored_by_tma_where_its_rows_allow(device, columns, by_tma):
    x = with_turns(whole(64, 64), 2)
    kernel = expect(device, x, (x[:60].float() @ x[:, :columns].float()).half())(product(3))
    assert ("tma_store" in kernel.get_kernel_source()) == by_tma


def test_run_time_rows_are_pipelined_in_the_calls_that_align_them(device):
    kernel = tw.compile(T.prim_func(with_run_time_sizes))
    for length, offset in (64, 0), (61, 0), (64, 1):
        x = with_turns(whole(64, length), 2)
        moved = torch.cat([x.new_zeros(offset), x.flatten()]).to(device)[offset:].view(x.shape)
        kernel(moved, out := torch.zeros(64, length, device=device), length)
        assert torch.equal(out.cpu(), x.float() @ x[:length].float())
    assert "tma_load" in kernel._aligned_launches[0].get_kernel_source()
    assert "tma_load" not in kernel.get_kernel_source()


def test_a_loop_gets_the_stages_that_fit(device):
    x = with_turns(whole(64, 64), 2)
    expect(device, x, x.float() @ x.float())(product(32))


@pytest.mark.nvrtc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_120"])
def test_other_gpus_get_their_own_instructions(architecture):
    kernel = kernel_of(product(3), torch.zeros(128, 128).half(), torch.zeros(64, 64))
    assert kernel.get_resources(architecture)["spilled_bytes"] == 0
    assert "ldmatrix" in kernel.get_kernel_source(architecture)


@pytest.mark.parametrize(("turns", "stages"), [(0, 2), (1, 2), (4, 2), (2, 1)])
def test_a_second_product_runs_beside_the_next_turn(device, turns, stages):
    x = with_turns(whole(128, 32), turns)
    right = torch.zeros(128, 32)
    for keys in x.float().split(32)[:turns]:
        right = (x.float() @ keys.T % 3) @ keys - right

    @expect(device, x, right, threads=256)
    def kernel(X, Out):
        q, k, v = (T.alloc_shared((rows, 32), "float16") for rows in (128, 32, 32))
        scores, weights, out = (T.alloc_fragment((128, 32), kind) for kind in ("float32", "float16", "float32"))
        T.copy(X, q)
        T.clear(out)
        for n in T.Pipelined(T.int32(X[0, 0]), num_stages=stages):
            T.copy(X[32 * n, 0], v)
            T.copy(X[32 * n, 0], k)
            T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(128, 32):
                scores[i, j] %= 3
            for i, j in T.Parallel(128, 32):
                weights[i, j], out[i, j] = scores[i, j], -out[i, j]
            T.gemm(weights, v, out)
        T.copy(out, Out)

    for sign in "wgmma.wait_group.sync.aligned 1", "bar.arrive":
        assert (sign in kernel.get_kernel_source()) == (stages > 1)


@pytest.mark.parametrize("form", FORMS)
def test_a_turn_that_reads_before_it_refills_sees_the_previous_tile(device, form):
    x = whole(4, 8, 32)

    @expect(device, x, torch.cat([torch.ones(1, 8, 32), x[:-1]]), **FORMS[form][0])
    def _(X, Out):
        tile = T.alloc_shared((8, 32), "float32")
        T.fill(tile, 1)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(tile, Out[k, :, :])
            T.copy(X[k, :, :], tile)


@pytest.mark.parametrize("form", FORMS)
def test_what_a_turn_stores_is_not_loaded_early(device, form):
    x = whole(8, 32)

    @expect(device, x, x * torch.arange(4.0)[:, None, None], **FORMS[form][0])
    def _(X, Out):
        tile = T.alloc_shared((8, 32), "float32")
        for k in T.Pipelined(3, num_stages=3):
            T.copy(Out[k, :, :], tile)
            for i, j in T.Parallel(8, 32):
                Out[k + 1, i, j] = tile[i, j] + X[i, j]
