"""Every public function under torch.compile, opcheck, autocast, CUDA graphs, side streams and threads.

On the CPU most of these run the plain forms: what is tested lies above the kernels, which have tests of their own.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from public_calls import CALLS, dense, halves, heads
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw

every_call = pytest.mark.parametrize("name", CALLS)
either_place = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "tilewright":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def outcome(function, arguments):
    """What a call returns, and what it leaves in copies of its arguments."""
    copies = [x.clone() for x in arguments]
    return function(*copies), copies


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@every_call
@either_place
def test_one_graph_serves_all_lengths(name, place):
    function, make = CALLS[name]
    backend = "inductor" if place == "cuda" else "aot_eager"
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for length, stance in (24, "default"), (40, "fail_on_recompile"):
        arguments = make(place, length)
        with torch.compiler.set_stance(stance):
            assert_same(outcome(compiled, arguments), outcome(function, arguments))


def test_inductor_runs_our_kernels(device):
    def block(x, weight, out):
        q, k, v = tw.matmul(x, weight.t()).view(1, -1, 3, 1, 64).unbind(2)
        return tw.attention(q, k, v, causal=True, out=out)

    arguments = halves(device, (24, 64), (192, 64), (1, 24, 1, 64))
    with tw.simulate() as simulation:
        found = outcome(torch.compile(block, fullgraph=True), arguments)
    assert device.type == "cuda" or len(simulation.launches) == 2
    assert_same(found, outcome(block, arguments))


@every_call
@either_place
def test_opcheck(name, place):
    function, make = CALLS[name]
    with Recorder() as recorder:
        function(*make(place, 24))
    ((operator, arguments),) = recorder.calls
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if place == "cuda":  # on the CPU, this would repeat the test of one graph for all lengths
        checks.append("test_aot_dispatch_dynamic")
    in_fp8 = any(getattr(x, "dtype", None) == torch.float8_e4m3fn for x in arguments)  # the first check takes none
    torch.library.opcheck(operator, arguments, test_utils=checks[1:] if in_fp8 else checks)


@pytest.mark.parametrize(
    "name", ["matmul", "grouped_matmul", "grouped_matmul along k", "attention", "sparse_attention"]
)
@either_place
def test_opcheck_with_gradients(name, place):
    function, make = CALLS[name]
    with Recorder() as recorder:
        function(*[x.requires_grad_(x.is_floating_point()) for x in make(place, 24)])
    torch.library.opcheck(*recorder.calls[0])


@every_call
def test_an_ordinary_call_skips_the_dispatcher(name):
    function, make = CALLS[name]
    arguments = [torch.nn.Parameter(x, x.is_floating_point()) for x in make("cpu", 24)]
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        function(*arguments)
    assert not [event for event in profile.function_events if event.name.startswith("tilewright::")]


@every_call
@either_place
@pytest.mark.parametrize("context", ["autocast", "inference_mode"])
def test_a_context_changes_no_bits(name, place, context):
    function, make = CALLS[name]
    arguments = make(place, 24)
    with torch.autocast(place, torch.float16) if context == "autocast" else torch.inference_mode():
        found = outcome(function, arguments)
    assert_same(found, outcome(function, arguments))


@pytest.mark.parametrize("name", ["matmul", "grouped_matmul", "attention", "sparse_attention", "flash_attn"])
@pytest.mark.parametrize("compiled", [False, True])
@either_place
def test_autocast_narrows_float32(name, compiled, place):
    function, make = CALLS[name]
    arguments = make(place, 24)
    wide = [x.float() if x.is_floating_point() else x for x in arguments]
    with torch.autocast(place, torch.bfloat16):
        found = (torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function)(*wide)
    assert_same(found, function(*arguments))


@every_call
@either_place
def test_threads_with_streams_of_their_own(name, place):
    function, make = CALLS[name]
    problems = [make(place, length) for length in (24, 40, 24, 32)]
    expected = [outcome(function, arguments) for arguments in problems]

    def work(arguments):
        with torch.cuda.stream(torch.cuda.Stream()) if place == "cuda" else nullcontext():
            if place == "cuda":
                torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
                torch.cuda._sleep(2_000_000)  # a launch on any other stream would overtake the copies
            results = [outcome(function, arguments) for _ in range(3)]
            if place == "cuda":
                torch.cuda.current_stream().synchronize()
            return results

    with ThreadPoolExecutor(len(problems)) as pool:
        for results, wanted in zip(pool.map(work, problems), expected, strict=True):
            assert_same(results, [wanted] * 3)


CAPTURED = [name for name in CALLS if name != "mindiesd unfused"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", CAPTURED)
def test_cuda_graph(name):
    function, make = CALLS[name]
    held, graph = make("cuda", 56), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function(*held)
    for _ in range(2):
        arguments = list(make("cuda", 56))
        torch._foreach_copy_(list(held), arguments)
        graph.replay()
        assert_same((results, list(held)), outcome(function, arguments))


@pytest.mark.gpu
def test_cuda_graphs_of_the_compiler():
    def step(x, weight, k, v):
        return tw.attention(tw.matmul(x, weight).view(2, 1, 8, 128), k, v)

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # warms up, records, and replays
        arguments = halves("cuda", (2, 64), (64, 1024), (2, 8192, 2, 128), (2, 8192, 2, 128))
        assert_same(compiled(*arguments), step(*arguments))


def test_export_with_an_open_length():
    class Block(torch.nn.Module):
        def forward(self, x, weight):
            q = tw.matmul(x, weight).view(1, -1, 2, 16)
            return tw.attention(q, q, q, causal=True)

    rows = {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(Block(), tuple(dense("cpu", 24)[:2]), dynamic_shapes=(rows, None))
    arguments = dense("cpu", 40)[:2]
    assert_same(program.module()(*arguments), Block()(*arguments))


def test_a_row_count_that_depends_on_data():
    def chosen(a, b):
        return tw.matmul(a[(a[:, 0] > 0).nonzero()[:, 0]], b)

    a, b, _ = dense("cpu", 24)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_same(torch.compile(chosen, fullgraph=True, backend="aot_eager")(a, b), chosen(a, b))


def test_vmap():
    a, b = halves("cpu", (3, 8, 64), (64, 32))
    assert_same(torch.vmap(tw.matmul, (0, None))(a, b), torch.stack([tw.matmul(x, b) for x in a]))


def test_fake_tensors_are_checked():
    with FakeTensorMode():
        q, k, v = heads("cpu", 24)
        assert tw.attention(q, k, v).shape == q.shape
        with pytest.raises(ValueError, match="v must have shape"):
            tw.attention(q, k, v[:, 1:])


def test_tangents_are_never_dropped():
    a, b, _ = dense("cpu", 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        tw.matmul(forward_ad.make_dual(a, a), b)
