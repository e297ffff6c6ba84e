"""What a launch hands to the driver. CI has no GPU, so a stand-in for the driver reads the arguments back."""

import ctypes
import struct
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import tilewright as tw
import tilewright.language as T
from tilewright._ir.target import HOPPER
from tilewright._runtime import driver
from tilewright._runtime.binding import bind
from tilewright._runtime.gpu_plan import GpuPlan
from tilewright._runtime.kernel import plan

rows = T.dynamic("rows")
FORMATS = {"x": "Q", "out": "Q", "#rows": "i", "big": "q", "factor": "f", "half": "e", "small": "B", "flag": "?"}
NUMBERS = 200, 0.5, -(2**40), 1.5, True


@T.prim_func
def combine(
    x: T.Tensor((rows, 32)), out: T.Tensor((rows, 32)),
    small: T.uint8, factor: T.float32, big: T.int64, half: T.float16, flag: T.bool,
):  # fmt: skip
    with T.Kernel(1):
        tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(128)
        T.tma_copy(x[0, 0], tile, full)
        T.mbarrier_arrive(full)
        T.mbarrier_wait_parity(full, 0)
        for i, j in T.Parallel(8, 32):
            out[i, j] = tile[i, j] * factor + small + (big >> 38) + half + flag


class StandIn:
    """Its tensor map is the tensor's address."""

    CUtensorMap = ctypes.c_uint64.from_address

    def __init__(self, arguments):
        self.arguments, self.launches, self.encoded = arguments, [], 0
        self.can_move, self.meanwhile = True, []

    def tensor_map(self, device, address, *description):
        self.encoded += 1
        return address.to_bytes(128, "little")

    def cuTensorMapReplaceAddress(self, tensor_map, address):
        assert ctypes.addressof(tensor_map) % 64 == 0
        tensor_map.value = address if self.can_move else 0
        return (int(not self.can_move),)

    def cuLaunchKernel(self, *settings):
        while self.meanwhile:
            self.meanwhile.pop()()
        formats = {"map": "Q"} | {name: FORMATS[name] for name, _ in self.arguments}
        table = (ctypes.c_uint64 * len(formats)).from_address(settings[-2])
        places = zip(formats.items(), table, strict=True)
        found = {
            name: struct.unpack(code, ctypes.string_at(at, struct.calcsize(code)))[0] for (name, code), at in places
        }
        self.launches.append(SimpleNamespace(**found))
        return (0,)


@pytest.fixture
def rig(monkeypatch):
    interface = tw.compile(combine)._interface
    gpu = StandIn(interface.arguments)
    monkeypatch.setattr(driver, "library", lambda: gpu)
    monkeypatch.setattr(driver, "tensor_map", gpu.tensor_map)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, raising=False)
    return GpuPlan(bind(interface, [*torch.empty(2, 5, 32), *NUMBERS]), None, 0, False), gpu


def test_numbers_arrive_in_their_types(rig):
    launch, gpu = rig
    launch(1024, 2048)
    (got,) = gpu.launches
    assert (got.small, got.factor, got.big, got.half, got.flag) == NUMBERS and vars(got)["#rows"] == 5


@pytest.mark.parametrize("can_move", [True, False])
def test_new_and_old_addresses_arrive(rig, can_move):
    launch, gpu = rig
    gpu.can_move = can_move
    calls = [(1024 * (i % 3 or i), 2**40 + 16 * (i % 2)) for i in range(1, 1000)]
    for addresses in calls:
        launch(*addresses)
    assert [(got.map, got.out) for got in gpu.launches] == calls
    assert (gpu.encoded == 1) == can_move


def test_a_launch_keeps_its_arguments_while_another_thread_launches(rig):
    launch, gpu = rig
    launch(16, 32)
    gpu.meanwhile.append(lambda: launch(16, 32))
    launch(48, 64)
    assert [(got.map, got.out) for got in gpu.launches] == [(16, 32), (16, 32), (48, 64)]


def test_a_misaligned_address_is_refused(rig):
    launch, gpu = rig
    launch(16, 32)
    with pytest.raises(ValueError, match="`x` must start on a 16-byte boundary"):
        launch(20, 32)
    assert len(gpu.launches) == 1


def test_one_plan_serves_many_tensors(device):
    inputs = [torch.randint(99, (5, 32), device=device).float() for _ in range(3)]
    launch = plan(tw.compile(combine), inputs[0], inputs[0], *NUMBERS)
    for x in inputs * 2:
        out = torch.empty_like(x)
        launch(x.data_ptr(), out.data_ptr())
        assert torch.equal(out, x * 0.5 + 200 - 4 + 1.5 + 1)


@pytest.mark.nvrtc
def test_the_placeholder_is_a_variable_of_a_module(monkeypatch):
    cuda = SimpleNamespace(
        cuModuleLoadData=lambda cubin: (0, cubin),
        cuModuleGetGlobal=lambda cubin, name: (0, 4096, 16) if b"\0" + name + b"\0" in cubin else (500,),
    )
    monkeypatch.setattr(driver, "library", lambda: cuda)
    monkeypatch.setattr(driver, "context", nullcontext)
    monkeypatch.setattr(driver, "target", lambda device: HOPPER)
    assert driver.placeholder.__wrapped__(0, False) == 4096


@pytest.mark.gpu
def test_an_empty_tensor_reads_as_zeros_beside_a_graph_s_temporaries():
    driver.placeholder.cache_clear()
    x, out = torch.empty(0, 32, device="cuda"), torch.ones(8, 32, device="cuda")

    @T.prim_func
    def first_rows(x: T.Tensor((rows, 32)), out: T.Tensor((8, 32))):
        with T.Kernel(1):
            tile, full = T.alloc_shared((8, 32), "float32"), T.alloc_barrier(128)
            T.tma_copy(x[0, 0], tile, full)
            T.mbarrier_arrive(full)
            T.mbarrier_wait_parity(full, 0)
            T.copy(tile, out)

    kernel, graph = tw.compile(first_rows), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.full((1 << 16,), torch.nan, device="cuda")
        kernel(x, out)
    graph.replay()
    assert not out.any()
