"""A mistake in a kernel is reported at its author's line, which is marked `here`, before anything is compiled."""

import pickle
from types import SimpleNamespace

import pytest
import torch
from marked_lines import marks

import tilewright as tw
import tilewright.language as T
from tilewright._compiler.layout.fragments import LayoutConflict

MISTAKES = {}


def mistake(words, threads=128):
    def register(body):
        MISTAKES[body.__name__] = T.macro(body), words, threads

    return register


def operands(m, n, k, dtype="float16"):
    total = "int32" if "int" in dtype else "float32"
    return T.alloc_shared((m, k), dtype), T.alloc_shared((k, n), dtype), T.alloc_fragment((m, n), total)


# The hardware's limits


@mistake("needs 262656 bytes of shared memory, of 232448: .*`large` 262144")
def too_much_shared_memory(x):
    small = T.alloc_shared(128, "int32")
    large = T.alloc_shared((4, 128, 128), "int32")  # here
    T.copy(small, large[0, 0, :])


@mistake(r"no wgmma has the shape \(32, 64, 64\)")
def wgmma_of_32_rows(x):
    T.wgmma_gemm(*operands(32, 64, 64))  # here


@mistake(r"no wgmma has the shape \(64, 12, 64\)")
def wgmma_of_12_columns(x):
    T.wgmma_gemm(*operands(64, 12, 64))  # here


@mistake(r"no wgmma has the shape \(64, 64, 8\)")
def wgmma_of_half_a_step(x):
    T.wgmma_gemm(*operands(64, 64, 8))  # here


@mistake("no wgmma for int8 has n = 40")
def integer_wgmma_of_40_columns(x):
    a, _, sums = operands(64, 40, 64, "int8")
    T.wgmma_gemm(a, T.alloc_shared((40, 64), "int8"), sums, transpose_B=True)  # here


@mistake("only with k contiguous")
def transposed_8_bit_operand(x):
    T.wgmma_gemm(*operands(64, 64, 64, "float8_e4m3fn"))  # here


@mistake("whole warpgroups", threads=64)
def wgmma_in_two_warps(x):
    T.wgmma_gemm(*operands(64, 64, 64))  # here


@mistake("whole warpgroups")
def wgmma_under_a_threads_own_condition(x):
    if x[T.get_thread_binding()] > 0:
        T.wgmma_gemm(*operands(64, 64, 64))  # here


@mistake("needs 154 registers, but a thread has 128 at the kernel's start", threads=512)
def accumulator_beyond_the_registers_at_entry(x):
    with T.ws(0):
        T.wgmma_gemm(*operands(64, 256, 64))  # here


@mistake("needs 90 registers, but a thread has 40 here", threads=384)
def accumulator_beyond_its_budget(x):
    with T.ws(0):
        T.dec_max_nreg(40)
        T.wgmma_gemm(*operands(64, 128, 64))  # here


@mistake(r"\[40, 240, 240\] add up to more than the 504", threads=384)
def budgets_beyond_the_register_file(x):
    with T.ws(0):
        T.dec_max_nreg(40)
    with T.ws(1, 2):
        T.inc_max_nreg(240)  # here


@mistake("cannot rise to 64", threads=384)
def budget_rises_to_less(x):
    T.inc_max_nreg(64)  # here


@mistake("multiple of 8")
def odd_budget(x):
    T.dec_max_nreg(100)  # here


@mistake("warpgroup|threads")
def role_beyond_the_block(x):
    with T.ws(1):  # here
        T.clear(x)


# Staging


@mistake("`slot` is rebound.*T.alloc_var")
def python_number_carried_by_a_loop(x):
    slot = 0
    for i in range(4):
        x[slot] = i
        slot = (slot + 1) % 2  # here


@mistake("`slot` is rebound.*T.alloc_var")
def attribute_carried_by_a_loop(x):
    ring = SimpleNamespace(slot=0)
    for i in range(4):
        x[ring.slot] = i
        ring.slot += 1  # here


@mistake("`best` is rebound.*T.alloc_var")
def name_rebound_in_a_branch(x):
    best = 0
    if x[0] > 0:
        best = 1
    x[1] = best  # here


@mistake("known only at run time")
def bool_of_a_run_time_value(x):
    x[1] = [3, 4][bool(x[0] > 0)]  # here


def plain_helper(x):
    if x[0] > 0:  # here
        x[1] = 1


@mistake("T.macro")
def branch_in_a_helper_that_is_no_macro(x):
    plain_helper(x)


def plain_loop(x):
    for i in range(x[0]):  # here
        x[i] = 1


@mistake("T.macro")
def loop_in_a_helper_that_is_no_macro(x):
    plain_loop(x)


@mistake("known only at run time")
def list_indexed_by_a_run_time_loop(x):
    for i in range(2):
        x[i] = [3, 4][i]  # here


@mistake("known at build time")
def tile_of_a_run_time_size(x):
    T.alloc_shared(x[0], "int32")  # here


@mistake("`return` cannot stand inside a run-time block")
def return_from_a_branch(x):
    if x[0] > 0:
        return  # here


@mistake("`break` cannot leave")
def break_from_an_unrolled_loop(x):
    for i in T.static_range(4):
        if x[i] > 0:
            break  # here


def kernel_of(body, threads=128):
    @T.prim_func
    def kernel(x: T.Tensor(128, "int32")):
        with T.Kernel(1, threads=threads):
            body(x)

    return tw.compile(kernel)


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_line(name):
    body, words, threads = MISTAKES[name]
    with pytest.raises(tw.KernelError, match=words) as caught:
        kernel_of(body, threads)
    assert marks(caught.value.site) == {"here"}
    assert "body(x)" in str(caught.value)


BAD_SETTINGS = {
    "a grid or a block must be an integer from -3 to 2, not": [
        lambda x: T.get_block_binding(3),  # here
        lambda x: T.get_thread_binding(-4),  # here
        lambda x: T.get_grid_extent(3),  # here
    ],
    r"a tensor of shape \(128,\) has no axis": [
        lambda x: T.bounded(x, 1, 5),  # here
        lambda x: T.bounded(x, -2, 5),  # here
    ],
    "that a wait leaves must be an integer": [
        lambda x: T.ptx_wait_group(-1),  # here
        lambda x: T.ptx_wait_group(1.5),  # here
        lambda x: T.tma_store_wait(-1),  # here
        lambda x: T.wait_wgmma(8),  # here
    ],
    "must be an integer of at least": [
        lambda x: T.alloc_named_barrier(128, 0),  # here
        lambda x: T.dynamic("n", multiple=0),  # here
        lambda x: T.wgmma_layout((64, 64), 0),  # here
        lambda x: T.row_layout((64, 64), 8, -2),  # here
        lambda x: T.dec_max_nreg(128 / 2),  # here
    ],
    "counts whole warps": [
        lambda x: T.alloc_named_barrier(2048),  # here
        lambda x: T.sync_threads(1, 0),  # here
    ],
    "an integer, not float32": [
        lambda x: T.dynamic("n", "float32"),  # here
    ],
    "a reducer holds numbers of at least 8 bits": [
        lambda x: T.alloc_reducer(2, "int4"),  # here
        lambda x: T.alloc_reducer(2, "float4_e2m1fn", "max"),  # here
        lambda x: T.alloc_reducer(2, "bool"),  # here
        lambda x: T.alloc_reducer(2, "float16x2"),  # here
    ],
    "from 1 to 32, not 0": [lambda x: T.annotate_min_blocks_per_sm(0)],  # here
    "takes the whole fragment": [lambda x: T.merge_partials(T.alloc_fragment(8, "float32")[:4])],  # here
}


@pytest.mark.parametrize(("words", "body"), [(words, body) for words in BAD_SETTINGS for body in BAD_SETTINGS[words]])
def test_a_bad_setting_is_named_where_it_is_given(words, body):
    with pytest.raises(tw.KernelError, match=words) as caught:
        kernel_of(body)
    assert marks(caught.value.site) == {"here"}


def test_a_negative_axis_counts_from_z():
    @T.prim_func
    def kernel(out: T.Tensor((3, 4, 2), "int32")):
        with T.Kernel(1, 1, 3, threads=(2, 4, 1, 1)):
            out[T.get_block_binding(-1), T.get_thread_binding(-2), T.get_thread_binding(-3)] = T.get_grid_extent(-1)

    out = torch.zeros(3, 4, 2, dtype=torch.int32)
    tw.compile(kernel)(out)
    assert (out == 3).all()


@pytest.mark.parametrize("threads", [(2, 2, 2, 16), (-2, -64), ()])
def test_a_block_has_up_to_three_positive_extents(threads):
    with pytest.raises(tw.KernelError, match="1 to 3 positive extents"):
        kernel_of(lambda x: None, threads)


@pytest.mark.parametrize(
    "error",
    [
        tw.KernelError("wrong"),
        tw.SimulationError("race", "wrong"),
        LayoutConflict(SimpleNamespace(name="x"), "is wrong"),
    ],
    ids=["kernel", "simulation", "layout"],
)
def test_a_mistake_can_leave_a_worker_process(error):
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


@pytest.mark.nvrtc
def test_a_hopper_instruction_on_an_older_gpu():
    with pytest.raises(tw.KernelError, match="needs a Hopper GPU") as caught:
        kernel_of(lambda x: T.dec_max_nreg(40)).get_resources("sm_80")  # here
    assert marks(caught.value.site) == {"here"}


@pytest.mark.parametrize(
    ("turns", "traces"),
    [(None, 1), ([0, 1, 2], 3), ((0, 1, 2), 3), (T.static_range(3), 3)],
    ids=["range", "list", "tuple", "static"],
)
def test_range_runs_on_the_device_and_the_others_unroll(device, turns, traces):
    traced = []

    @T.macro
    def body(x):
        total = T.alloc_var("int32")
        if turns is None:
            for i in range(3):
                traced.append(i)
                total += i + 1
        else:
            for i in turns:
                traced.append(i)
                total += i + 1
        x[T.get_thread_binding()] = total

    x = torch.zeros(128, dtype=torch.int32, device=device)
    kernel_of(body)(x)
    assert len(traced) == traces and x.tolist() == [6] * 128


def test_a_method_keeps_its_state_in_a_variable(device):
    class Ring:
        def __init__(self):
            self.slot = T.alloc_var("int32")

        @T.macro
        def advance(self):
            self.slot += 1
            if self.slot == 3:
                self.slot = 0

    @T.macro
    def body(x):
        ring = Ring()
        for i in range(128):
            x[i] = ring.slot
            ring.advance()

    x = torch.zeros(128, dtype=torch.int32, device=device)
    kernel_of(body, threads=1)(x)
    assert x.tolist() == [i % 3 for i in range(128)]
