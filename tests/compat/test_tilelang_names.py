"""The names that TileLang's kernel libraries use, where the random programs do not reach them."""

import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
from marked_lines import marks
from programs import python

import tilewright as tw
from tilewright.compat import tilelang
from tilewright.compat.tilelang import language as T
from tilewright.compat.tilelang.tvm import tirx
from tilewright.compat.tilelang.tvm.tirx.stmt_functor import ir_transform

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize(("dtype", "meta", "transposed"), [("float16", "int16", False), ("float32", "int8", True)])
def test_a_sparse_operand_is_expanded(device, dtype, meta, transposed):
    pairs = [(0, 1), (2, 3)] if dtype == "float32" else list(itertools.combinations(range(4), 2))
    group, per_word = (2, 4) if dtype == "float32" else (4, 16)
    places = torch.tensor(pairs)[torch.randint(len(pairs), (64, 32 // group))]
    kept, b = torch.randint(-4, 5, (64, 16)), torch.randint(-4, 5, (32, 16))
    columns = places[..., :1] // 2 if dtype == "float32" else places
    dense = torch.zeros(64, 32 // group, group, dtype=torch.long).scatter(2, columns, kept.view(columns.shape))
    codes = (places[..., 0] | places[..., 1] << 2).view(64, 32 // per_word, -1)
    words = (codes << 4 * torch.arange(codes.shape[2])).sum(2)
    kept, words = (x.T.contiguous() if transposed else x for x in (kept, words))
    operands = [x.to(device, getattr(torch, kind)) for x, kind in ((kept, dtype), (words, meta), (b, dtype))]

    @tw.jit
    def product(A, E, B):
        A: T.Tensor(kept.shape, dtype)
        E: T.Tensor(words.shape, meta)
        B: T.Tensor(b.shape, dtype)
        out = T.empty((64, 16), "float32")
        with T.Kernel(1):
            tiles, acc = [T.alloc_shared(x.shape, x.dtype) for x in (A, E, B)], T.alloc_fragment((64, 16), "float32")
            for tensor, tile in zip((A, E, B), tiles, strict=True):
                T.copy(tensor, tile)
            T.gemm_sp(*tiles, acc, transpose_A=transposed, transpose_E=transposed, clear_accum=True)
            T.copy(acc, out)
        return out

    assert torch.equal(product(*operands).cpu(), (dense.flatten(1) @ b).float())


def unpacked(pairs):
    codes = pairs.cpu().view(torch.uint8).long()
    return E2M1[torch.stack([codes & 15, codes >> 4], -1).flatten(-2)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
def test_float4_is_read_two_to_a_byte(device, dtype):
    @tw.jit
    def widen(X):
        rows = T.dynamic("rows")
        X: T.Tensor((rows, 30), T.float4_e2m1fn)
        Out, Largest = T.empty((9, 32), T.bfloat16), T.empty((9,), T.float32)
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((9, 32), T.float4_e2m1fn)
            T.copy(X[0, 1], tile)
            T.copy(tile, Out)
            T.reduce_absmax(tile, Largest)
        return Out, Largest

    pairs = torch.randint(0, 256, (8, 15), dtype=torch.uint8)
    values = F.pad(unpacked(pairs)[:, 1:], (0, 3, 0, 1))
    out, largest = widen(pairs.to(device).view(dtype))
    assert torch.equal(out.cpu().float(), values) and torch.equal(largest.cpu(), values.abs().amax(1))


def test_float4_is_stored_rounded_to_even_and_saturated(device):
    @tw.jit
    def narrow(X: T.Tensor((3, 14), T.float32)):
        Copied, Negated = T.empty((3, 14), T.float4_e2m1fn), T.empty((3, 14), T.float4_e2m1fn)
        with T.Kernel(2, threads=32) as block:
            tile = T.alloc_fragment((4, 8), T.float32)
            T.copy(X[0, block * 8], tile)
            T.copy(tile, Copied[0, block * 8])
            for i, j in T.Parallel(4, 8):
                Negated[i, block * 8 + j] = -tile[i, j]
        return Copied, Negated

    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, 1e9, torch.inf, 0, 0.5, 3, 6])
    rounded = [[0, 1, 1, 2, 2, 4, 4], [0.5, 1, 1.5, 2, 3, 4, 6], [0, 0.5, 1, 1.5, 2, 3, 4]]
    right = torch.tensor([[*row, 6, 6, 6, 0, 0.5, 3, 6] for row in rounded])
    copied, negated = narrow(torch.stack([ties, ties * 1.001, ties * 0.999]).to(device))
    assert copied.shape == (3, 7) and torch.equal(unpacked(copied), right) and torch.equal(unpacked(negated), -right)


@pytest.mark.parametrize("pair", [T.bfloat16x2, T.float16x2])
def test_pairs(device, pair):
    half = T.dtype(pair.removesuffix("x2"))

    @tw.jit
    def combine(X: T.Tensor((32, 4), half)):
        Out = T.empty((32, 6), half)
        with T.Kernel(1, threads=32):
            me, results = T.get_thread_binding(), T.alloc_local(3, pair)
            a, b = pair(X[me, 0], X[me, 1]), pair(X[me, 2], X[me, 3])
            results[0], results[1] = T.max2(T.abs2(a), b), T.min2(T.add2(a, b), a)
            results[2] = T.mul2(T.sub2(a, b), b)
            T.copy(T.view(results, 6, half), Out[me, :])
        return Out

    x = torch.randn(32, 4).to(half.as_torch())
    a, b = x[:, :2], x[:, 2:]
    assert torch.equal(combine(x.to(device)).cpu(), torch.cat([a.abs().maximum(b), (a + b).minimum(a), (a - b) * b], 1))


def test_random_numbers_are_philox(device):
    """The first row is a known answer that comes with Random123."""

    @tw.jit
    def draw(Starts: T.Tensor((2,), T.int64)):
        Out, Uniform = T.empty((3, 4), T.int64), T.empty((2, 64), T.float32)
        with T.Kernel(2, threads=64) as block:
            if block == 0 and T.get_thread_binding() == 0:
                T.rng_init(0, 0, 0)
                for i in range(4):
                    Out[0, i] = T.rng_rand()
                for start in range(2):
                    T.rng_init(Starts[0], Starts[1], 3 * start)
                    for i in range(4):
                        Out[1 + start, i] = T.rng_rand()
            T.rng_init(0)
            Uniform[block, T.get_thread_binding()] = T.rng_rand_float()
        return Out, Uniform

    out, uniform = (x.cpu() for x in draw(torch.tensor([2**40 + 7, 5], device=device)))
    assert out[0].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert out[2, 0] == out[1, 3] and out.unique().numel() == 11
    assert uniform[0, 0] == pytest.approx(0x6627E8D5 / 2**32) and uniform.unique().numel() == 128


@pytest.mark.parametrize("threads", [(8, 8), (32, 2), (64, 2), (3, 5)])
@pytest.mark.parametrize("axis", [0, 1])
def test_thread_allreduce(device, threads, axis):
    @tw.jit
    def totals(X: T.Tensor(threads, T.int32)):
        Out = T.empty(threads, T.int32)
        with T.Kernel(1, threads=threads):
            x, total = T.thread_binding(0, threads[0], thread="threadIdx.x"), T.alloc_local(1, T.int32)
            for y in T.thread_binding(threads[1], "threadIdx.y"):
                with T.attr(T.comm_reducer(lambda a, b: a + b, [T.Cast("int32", 0)]), "reduce_scope", 0):
                    T.evaluate(T.tvm_thread_allreduce(T.uint32(1), X[x, y], X[x, y] > 0, total[0], (x, y)[axis]))
                Out[x, y] = total[0]
        return Out

    x = torch.randint(-99, 99, threads, dtype=torch.int32)
    assert torch.equal(totals(x.to(device)).cpu().long(), x.relu().sum(axis, keepdim=True).expand(threads))


@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, 1), (2, 2, 0)])
def test_im2col(device, stride, dilation, pad):
    images = torch.randn(2, 7, 6, 4)
    windows = F.unfold(images.permute(0, 3, 1, 2), 3, dilation, pad, stride).unflatten(1, (4, 9))
    right = windows.permute(0, 3, 2, 1).reshape(-1, 36)

    @tw.jit
    def columns(Images: T.Tensor(images.shape, T.float32)):
        Out = T.empty((96, 48), T.float32)
        with T.Kernel(3, 3) as (down, across):
            tile = T.alloc_shared((32, 16), T.float32)
            T.im2col(Images, tile, down, across, 3, stride, dilation, pad)
            T.copy(tile, T.Tensor((3, 32, 48), T.float32, Out.data)[down, 0, across * 16])
        return Out

    assert torch.equal(columns(images.to(device)).cpu(), F.pad(right, (0, 12, 0, 96 - len(right))))


def test_neighbouring_elements_and_cuda_functions(device):
    @tw.jit
    def mixed(Bytes: T.Tensor((32, 8), T.int8), X: T.Tensor((32, 4), T.float32), Sums: T.Tensor(8, T.float32)):
        Dots, Halves = T.empty(32, dtype=T.int32), T.empty(32, dtype=T.float16)
        with T.Kernel(1, threads=32):
            me, dot = T.get_lane_idx(), T.alloc_local(1, T.int32)
            dot[0] = 5
            T.dp4a(Bytes[me, 0], Bytes[me, 4], dot[0])
            Dots[me], Halves[me] = dot[0], T.call_extern(T.float16, "__float2half_rz", X[me, 0] * (1 - 2.0**-14))
            T.atomic_addx4(Sums[0], X[me, 0])
            T.atomic_addx2(Sums[4], X[me, 2])
        return Dots, Halves

    codes, x = torch.randint(-128, 128, (32, 8), dtype=torch.int8), torch.randint(1, 9, (32, 4)).float()
    sums = torch.zeros(8, device=device)
    dots, halves = mixed(codes.to(device), x.to(device), sums)
    assert torch.equal(dots.cpu().long(), (codes[:, :4].long() * codes[:, 4:]).sum(1) + 5)
    assert torch.equal(halves.cpu().view(torch.int16), x[:, 0].half().view(torch.int16) - 1)
    assert sums.tolist() == [*x.sum(0).tolist(), *x.sum(0)[2:].tolist(), 0, 0]


def test_threads_return_from_within_loops(device):
    @tw.jit
    def count(Stops: T.Tensor(64, T.int32), Out: T.Tensor((64, 2), T.int32)):
        with T.Kernel(1, threads=64):
            me = T.get_thread_binding()
            if me >= 50:
                T.thread_return()
            for i in range(3):
                for j in range(4):
                    if i * 4 + j == Stops[me]:
                        T.thread_return()
                    Out[me, 0] += 1
            Out[me, 1] = 1

    stops, out = torch.arange(64, dtype=torch.int32) % 15, torch.zeros(64, 2, dtype=torch.int32, device=device)
    count(stops.to(device), out)
    assert out.tolist() == [[min(stop, 12), int(stop >= 12)] for stop in stops[:50].tolist()] + [[0, 0]] * 14


def test_a_pass_of_the_authors_takes_markers_out(device):
    @T.prim_func
    def marked(X: T.Tensor(32, T.int32)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(32):
                T.evaluate(T.call_extern("handle", "marker", i))  # here
                X[i] = i

    def without_marker(node):
        is_marker = isinstance(node, tirx.Evaluate) and node.value.args[0].value == "marker"
        return tirx.Evaluate(tirx.IntImm("int32", 0)) if is_marker else node

    body = ir_transform(marked.body, None, without_marker)
    stripped = tirx.PrimFunc(params=list(marked.params), body=body, attrs=marked.attrs)
    assert tw.compile(stripped, out_idx=0)().tolist() == list(range(32))
    with pytest.raises(tw.KernelError, match="`marker` is not offered") as refusal:
        tw.compile(marked)
    assert marks(refusal.value.site) == {"here"}


def test_the_tuner_overrides_values_that_only_bind_the_call(device):
    @tilelang.autotune([{"threads": 0}, {"threads": 64}], do_not_specialize=["threads"], warmup=1, rep=1)
    @tilelang.jit(out_idx=0)
    def build(threads):
        @T.prim_func
        def kernel(Out: T.Tensor(1, T.int32)):
            with T.Kernel(1, threads=threads):
                Out[0] = threads

        return kernel

    assert build(threads=32).config == {"threads": 64} and build(threads=32)().item() == 64


MISTAKES = {}


def mistake(message):
    return lambda function: MISTAKES.setdefault(function.__name__, (T.macro(function), message))


@mistake("takes only updates such as `total\\[i\\] \\+= x`")
def reducer_is_scaled(x):
    total = T.alloc_reducer(1, T.float32)
    T.clear(total)
    for i in T.Parallel(32):
        total[0] = total[0] * 2 + x[i]  # here


@mistake("until T.finalize_reducer")
def reducer_is_read_early(x):
    total = T.alloc_reducer(1, T.float32, "max")
    T.clear(total)
    x[0] = total[0]  # here


@mistake("needs a T.fill")
def reducer_is_never_filled(x):
    T.finalize_reducer(T.alloc_reducer(1, T.float32))  # here


@mistake("must finalize it together")
def reducer_is_finalized_by_some(x):
    total = T.alloc_reducer(1, T.float32)
    T.clear(total)
    if T.get_thread_binding() < 32:
        T.finalize_reducer(total)  # here


@mistake("share a byte")
def half_of_a_byte_is_stored(x):
    T.view(x, dtype=T.float4_e2m1fn)[T.get_thread_binding()] = 1  # here


@mistake("cannot stand inside T.Parallel")
def an_iteration_returns(x):
    for i in T.Parallel(32):
        if x[i] > 0:
            T.thread_return()  # here


@mistake("inside a serial loop")
def an_iteration_breaks(x):
    for _ in range(2):
        for _i in T.Parallel(32):
            T.loop_break()  # here


@mistake("all 32 lanes")
def half_of_a_warp_shuffles(x):
    x[0] = T.shfl_xor(x[1], 1, mask=0xFFFF)  # here


@mistake("do not work on bfloat16x2")
def pairs_are_added(x):
    _ = T.bfloat16x2(x[0], x[1]) + T.bfloat16x2(x[2], x[3])  # here


@mistake("raw C cannot be simulated.*@T.macro")
def raw_c(x):
    x[0] = T.call_extern("float32", "my_function", x[1])  # here


@mistake("T.ptx_mma is not offered.*use T.gemm")
def missing_name(x):
    T.ptx_mma(x)  # here


@mistake("all the threads of a block")
def some_threads_wait_for_the_grid(x):
    if T.get_thread_binding() < 32:
        T.sync_grid()  # here


@pytest.mark.parametrize("name", MISTAKES)
def test_mistakes(name):
    body, message = MISTAKES[name]

    def kernel(x: T.Tensor(32, T.float32)):
        with T.Kernel(1, threads=64):
            body(x)

    with pytest.raises(tw.KernelError, match=message) as refusal:
        tw.compile(T.prim_func(kernel))
    assert marks(refusal.value.site) == {"here"}


IMPORTS = """
import tilelang
import tvm.tirx as tx
from tilelang.carver.arch import CUDA, driver
from tilelang.contrib import nvcc
from tilelang.jit.adapter.base import BaseKernelAdapter
from tilelang.profiler.bench import do_bench
from tilelang.utils.device import get_current_device
from tilelang.utils.target import determine_target
from tvm import DataType
from tvm.tirx.stmt_functor import ir_transform

version = nvcc.get_target_compute_version(determine_target(return_object=True))
print(nvcc.parse_compute_version(version), driver.get_num_sms(), get_current_device(), DataType("float16").bits)
print(tilelang.jit(out_idx=0)(print).options)
print(nvcc.get_target_compute_version("cuda -arch=sm_100a"), tx.const(3, "uint8").dtype)
try:
    CUDA("cuda")
except NotImplementedError as error:
    print(error)
"""


def test_modules_that_libraries_import():
    lines = python("-m", "tilewright", "run", "--simulate", sys.executable, "-c", IMPORTS).stdout.splitlines()
    assert lines[:3] == ["(9, 0) 4 cpu 16", "{'out_idx': 0}", "10.0 uint8"] and "roller" in lines[3]
