"""A value is read when Python reads it, whatever holds it, and a side that is not picked does not run."""

from collections import deque
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from small_kernels import expect, kernel_of

import tilewright as tw
import tilewright.language as T


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@dataclass
class Box:
    value: object


def appended(value):
    items = []
    items.append(value)
    return items.pop


HOLDERS = {
    "list": appended,
    "dict": lambda value: partial({"key": value}.get, "key"),
    "deque": lambda value: deque([value]).pop,
    "object": lambda value: partial(getattr, Box(value), "value"),
    "closure": lambda value: lambda: value,
    "arithmetic": lambda value: appended(value * 2 - value),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_holder_keeps_what_it_was_given(device, holder):
    hold = HOLDERS[holder]

    @expect(device, ints(1, 2), ints(1, 2, 3, 4, 5), threads=1)
    def _(X, Out):
        tile, held, own = T.alloc_shared(2, "int32"), T.alloc_fragment(1, "int32"), T.alloc_local(1, "int32")
        tile[0], held[0], own[0] = X[1], 3, 4
        variable = T.alloc_var("int32", 5)
        getters = [hold(X[0]), hold(tile[0]), hold(held[0]), hold(own[0]), hold(variable)]
        X[0], held[0], own[0], variable = 0, 0, 0, 0
        T.clear(tile)
        for place, get in enumerate(getters):
            Out[place] = get()


def test_a_read_before_a_loop_is_not_repeated_in_it(device):
    @expect(device, ints(3), ints(3, 3, 3, 12), threads=1)
    def _(X, Out):
        saved = {"first": X[0]}
        for k in range(3):
            Out[k] = saved["first"]
            X[0] += 3
        Out[3] = X[0]


def test_a_read_is_not_moved_past_another_threads_store(device):
    x = torch.arange(128, dtype=torch.int32)

    @expect(device, x, x.flip(0))
    def _(X, Out):
        tile, thread = T.alloc_shared(128, "int32"), T.get_thread_binding()
        T.copy(X, tile)
        saved = {"other": tile[127 - thread]}
        tile[thread] = -1
        Out[thread] = saved["other"]


def test_operands_and_indices_are_evaluated_from_left_to_right(device):
    @T.macro
    def bump(x: T.Ref):
        x += 1
        return x

    @expect(device, ints(10, 0), ints(21, 1, 12, 11, 2, 7), threads=1)
    def _(X, Out):
        Out[0] = X[0] + bump(X[0])
        count = T.alloc_var("int32")
        Out[1] = count + bump(count)
        Out[2] = 11
        Out[2] += bump(Out[2]) - 11
        Out[3] = T.min(X[0], bump(X[0]))
        Out[4] = bump(count) if count < bump(X[1]) + 1 else 0
        place = {"element": Out[X[1] + 4]}
        X[1] = 0
        T.fill(place["element"], 7)


def test_a_reference_keeps_its_index(device):
    @T.macro
    def move_on(element: T.Ref, index: T.Ref):
        index += 1
        element = 5
        element += element

    @expect(device, ints(0), ints(10, 0), threads=1)
    def _(X, Out):
        index = T.alloc_var("int32")
        move_on(Out[index], index)


def test_variables_in_containers(device):
    @expect(device, ints(0), ints(2, 1, 7, 8, 6, 7), threads=1)
    def _(X, Out):
        a, b = T.alloc_var("int32", 1), T.alloc_var("int32", 2)
        old = [a, b]
        a = old[1]
        b = old[0]
        Out[0], Out[1] = a, b
        pair = [T.alloc_var("int32", 8), T.alloc_var("int32", 7)]
        copied = list(pair)
        pair[0] = copied[1]
        pair[1] = copied[0]
        Out[2], Out[3] = pair[0], pair[1]
        totals = [a, b]  # an entry that is assigned to is the variable itself
        for k in range(3):
            totals[0] = totals[0] + k
            totals[1] += 2
        Out[4], Out[5] = a + 1, b


def test_a_list_that_is_stored_through_holds_its_variables(device):
    @T.macro
    def add(total: T.Ref, value):
        total += value

    @T.macro
    def pair():
        return T.alloc_var("int32"), T.alloc_var("int32")

    @expect(device, ints(2), ints(6, 6, 2, 0), threads=1)
    def _(X, Out):
        (a, b), (c, d) = pair(), pair()
        held = [a, b, c, d]
        for _ in range(3):
            add(held[0], X[0])
            held[1][0] += X[0]
            T.fill(held[2], X[0])
            add(d, X[0])  # not through the list, which keeps the value that it was given
        for place, value in enumerate(held):
            Out[place] = value


def test_inner_macros_share_their_functions_names(device):
    @expect(device, ints(4), ints(12, 2), threads=1)
    def _(X, Out):
        total, calls = T.alloc_var("int32"), 0

        @T.macro
        def add(value):
            nonlocal total
            total = total + value

        def count():
            nonlocal calls
            calls += 1

        for _ in range(3):
            add(X[0])
        count()
        count()
        Out[0], Out[1] = total, calls


def test_only_the_picked_side_has_effects(device):
    x = (torch.arange(64) % 4 == 0).int()

    @expect(device, x, ints(16, 48, 16, 48, 16, 16), threads=64)
    def _(X, Out):
        def count(place):
            return T.atomic_add(Out[place], 1, return_prev=True)

        where = T.if_then_else
        for i in T.Parallel(64):
            X[i] += 0 * where(X[i] > 0, count(0), otherwise=count(1))
            X[i] += 0 * (X[i] and count(2)) + 0 * (X[i] or count(3))
            X[i] += 0 * (0 < X[i] < count(4))
            X[i] += 0 * (count(5) if X[i] else 0)


def test_a_shuffle_may_stand_in_if_then_else(device):
    x = torch.arange(1, 33, dtype=torch.int32)

    @expect(device, x, x - 1, threads=32)
    def _(X, Out):
        lane = T.get_thread_binding()
        Out[lane] = T.if_then_else(lane >= 1, T.shfl_up(X[lane], 1), 0)


def test_and_and_or_give_one_of_their_operands(device):
    pairs = [(a, b) for a in (0, -4) for b in (0, 9)]

    @expect(device, torch.tensor(pairs).int(), torch.tensor([[a or b, a and b, a > b or 2.5] for a, b in pairs]))
    def _(X, Out):
        for i in T.Parallel(len(pairs)):
            a, b = X[i, 0], X[i, 1]
            Out[i, 0], Out[i, 1], Out[i, 2] = a or b, a and b, a > b or 2.5


def test_a_build_time_while_keeps_what_its_test_does(device):
    @expect(device, ints(0), ints(3), threads=1)
    def _(X, Out):
        def goes_on(left):
            Out[0] += 1
            return left > 0

        left = 2
        while goes_on(left):
            left -= 1


class Buffers:
    def __init__(self):
        self.tiles, self.stage = [T.alloc_shared(1, "int32") for _ in range(2)], 0

    def advance(self):
        self.stage ^= 1


def swapped_attributes(X, Out):
    state = SimpleNamespace(now=T.alloc_shared(1, "int32"), next=T.alloc_shared(1, "int32"))
    for _ in range(4):
        state.next[0] = state.now[0]
        state.now, state.next = state.next, state.now


def reversed_list(X, Out):
    tiles = Buffers().tiles
    for k in range(4):
        tiles.reverse()
        tiles[0][0] = k


def advanced_by_a_method(X, Out):
    buffers = Buffers()
    for k in range(4):
        buffers.tiles[buffers.stage][0] = k
        buffers.advance()


def appended_in_a_branch(X, Out):
    terms = [1]
    if X[0] > 0:
        terms.append(2)
    Out[0] = sum(terms)


def replaced_in_a_branch(X, Out):
    chosen = {"tensor": X}
    if X[0] > 0:
        chosen["tensor"] = Out
    chosen["tensor"][0] = 1


def rebound_twice(X, Out):
    flag = 0
    if X[0] > 0:
        flag = 1
    if X[1] > 0:
        flag = 1
    Out[0] = flag


def rebound_by_an_inner_macro(X, Out):
    flag = 0

    @T.macro
    def raise_flag():
        nonlocal flag
        flag = 1

    if X[0] > 0:
        raise_flag()
    Out[0] = flag


def filled_in_a_branch(X, Out):
    state = SimpleNamespace(best=None)
    if X[0] > 0:
        state.best = 5
    Out[0] = state.best or 0


def added_in_a_branch(X, Out):
    seen = set()
    if X[0] > 0:
        seen.add("positive")
    Out[0] = "positive" in seen


def counted_by_a_plain_function(X, Out):
    count = 0

    def advance():
        nonlocal count
        count += 1

    for k in range(2):
        advance()
        Out[k] = count


def keyed_in_a_branch(X, Out):
    bonus = {}
    if X[0] > 0:
        bonus["row"] = 5
    Out[0] = "row" in bonus


def summed_under_a_new_key(X, Out):
    sums = {}
    for k in range(2):
        sums["row"] = sums.get("row", 0) + X[k]
        Out[k] = sums["row"]


def given_an_attribute_in_a_branch(X, Out):
    state = SimpleNamespace()
    if X[0] > 0:
        state.bonus = 5
    Out[0] = getattr(state, "bonus", 0)


STEPS = [0]


def counted_in_a_global_list(X, Out):
    for k in range(2):
        STEPS[0] += 1
        Out[k] = STEPS[0]


def popping(values):
    def popped_from_a_closure(X, Out):
        for k in range(2):
            Out[k] = values.pop()

    return popped_from_a_closure


CARRIED = [
    keyed_in_a_branch,
    summed_under_a_new_key,
    given_an_attribute_in_a_branch,
    counted_in_a_global_list,
    popping([1, 2]),
    filled_in_a_branch,
    added_in_a_branch,
    counted_by_a_plain_function,
    swapped_attributes,
    reversed_list,
    advanced_by_a_method,
    appended_in_a_branch,
    replaced_in_a_branch,
    rebound_twice,
    rebound_by_an_inner_macro,
]


@pytest.mark.parametrize("body", CARRIED)
def test_python_state_cannot_be_carried_at_run_time(body):
    with pytest.raises(tw.KernelError, match="only once, at build time") as caught:
        kernel_of(body, ints(0, 0), ints(0, 0))
    assert caught.value.site.file == __file__


class Numbering:
    def __init__(self):
        self.count = 0

    def take(self):
        self.count += 1
        return self.count


def numbered_by_a_method(X, Out):
    numbers = Numbering()
    for k in range(2):
        Out[k] = numbers.take()


def numbered_by_an_iterator(X, Out):
    numbers = iter([1, 2])
    for k in range(2):
        Out[k] = next(numbers)


@pytest.mark.parametrize("body", [numbered_by_a_method, numbered_by_an_iterator])
def test_state_that_plain_python_advances_draws_a_warning(body):
    with pytest.warns(UserWarning, match="`numbers` changes inside a run-time block") as caught:
        kernel_of(body, ints(0, 0), ints(0, 0))
    assert (caught[0].filename, caught[0].lineno) == (__file__, body.__code__.co_firstlineno + 2)


@contextmanager
def marking(Out):
    yield
    Out[0] = 1


def leaves_a_with(X, Out):
    for k in range(2):
        with marking(Out):
            if X[k] > 0:
                break


def leaves_a_try(X, Out):
    for k in range(2):
        try:
            if X[k] > 0:
                continue
        finally:
            Out[k] = 1


@pytest.mark.parametrize("body", [leaves_a_with, leaves_a_try])
def test_a_run_time_exit_cannot_skip_the_way_out(body):
    with pytest.raises(tw.KernelError, match="would skip") as caught:
        kernel_of(body, ints(0, 0), ints(0, 0))
    assert caught.value.site.file == __file__


def test_a_loop_may_be_left_inside_a_with(device):
    @expect(device, ints(0, 1, 0), ints(1, 7, 0), threads=1)
    def _(X, Out):
        with marking(Out):
            for k in range(2):
                if X[k] > 0:
                    break
                Out[k + 1] = 7


def test_run_time_values_among_listed_ones(device):
    @expect(device, ints(3, 1, 1), ints(1, 1, 0), threads=1)
    def _(X, Out):
        Out[0] = X[1] in {X[2], 7}
        Out[1] = 3 in {X[0], X[1]}
        Out[2] = X[0] in (X[1], 7)


@T.macro
def scaled(value, **options):
    return value * options.pop("by")


@pytest.mark.filterwarnings("error")
def test_a_cache_may_fill_in_a_branch(device):
    @expect(device, ints(0, 2), ints(0, 10), threads=1)
    def _(X, Out):
        cache = {}
        for k in T.static_range(2):
            if X[k] > 0:
                if "factor" not in cache:
                    cache["factor"] = 5
                for _ in range(2):
                    Out[k] = scaled(X[k], by=cache["factor"])


def note(log, entry):
    log.append(entry)


def test_python_state_that_is_the_same_in_every_iteration(device):
    @expect(device, ints(1, 2, 3), ints(9, 18, 27), threads=1)
    def _(X, Out):
        cache, spare, stack, state, log = {}, [], [], SimpleNamespace(source=Out), []
        for k in range(3):
            if "tile" not in cache:
                cache["tile"] = T.alloc_shared(1, "int32")
            if not spare:
                spare.append(T.alloc_shared(1, "int32"))
            state.source = X
            terms = [state.source[k]]
            terms.append(X[k] * 2)
            terms[0] = terms[0] * 3
            stack.append(X[k] * 4)
            note(log, "traced")
            cache["tile"][0] = sum(terms) + stack.pop()
            Out[k] = cache["tile"][0]


@pytest.mark.parametrize("form", ["fragment", "statement", "pipelined"])
def test_a_call_in_place(device, form):
    @T.prim_func
    def flip(X: T.Tensor((64, 64)), Y: T.Tensor((64, 64))):
        with T.Kernel(1, threads=128):
            held, tile = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((16, 64), "float32")
            if form == "fragment":
                T.copy(X, held)
                for i, j in T.Parallel(64, 64):
                    Y[i, 63 - j] = held[i, j]
            elif form == "statement":
                row, column = T.get_thread_binding() // 64, T.get_thread_binding() % 64
                for k in range(32):
                    Y[2 * k + row, column] = X[2 * k + row, 63 - column]
            else:
                for k in T.Pipelined(4, num_stages=2):
                    T.copy(X[16 * k, 0], tile)
                    for i, j in T.Parallel(16, 64):
                        Y[16 * k + i, j] = tile[i, 63 - j]

    kernel, x = tw.compile(flip), torch.randn(64, 64, device=device)
    apart = torch.empty_like(x)
    for target in apart, x:
        kernel(x, target)
    assert torch.equal(apart, x)
    kernel(x, apart)
    assert torch.equal(apart, x.flip(1))


def test_two_views_of_one_pointer(device):
    @T.prim_func
    def flip(address: T.ptr):
        with T.Kernel(1, threads=128):
            thread = T.get_thread_binding()
            T.make_tensor(address, (128,))[thread] = T.make_tensor(address, (2, 64))[1 - thread // 64, 63 - thread % 64]

    x = torch.randn(128, device=device)
    right = x.flip(0)
    tw.compile(flip)(x)
    assert torch.equal(x, right)


def test_a_copy_within_a_global_tensor(device):
    x = torch.arange(300.0)

    @expect(device, x, torch.cat([x[:1], x[:-1]]))
    def _(X, Out):
        T.copy(X, Out)
        T.copy(Out[:-1], Out[1:])


def test_an_iteration_reads_what_it_has_stored(device):
    x = torch.arange(1024.0)

    @expect(device, x, 5 * x + 6)
    def _(X, Out):
        tile = T.alloc_shared(1024, "float32")
        T.copy(X, tile)
        for i in T.Parallel(1024):
            old = tile[i]
            for _ in range(2):
                tile[i] = 2 * tile[i] + 2
            Out[i] = old + tile[i]


def test_threads_read_a_fragment_before_they_overwrite_it(device):
    x = torch.arange(60.0)

    @expect(device, x, torch.cat([x[1:33], x[32:]]), threads=32)
    def _(X, Out):
        held, thread = T.alloc_fragment(60, "float32"), T.get_thread_binding()
        T.copy(X, held)
        held[thread] = held[thread + 1]
        T.copy(held, Out)


def test_a_copy_between_views_of_one_tile(device):
    x = torch.arange(1024.0)

    @expect(device, x, x.half())
    def _(X, Out):
        tile = T.alloc_shared(1024, "float32")
        halves = T.view(tile, dtype="float16")
        T.copy(X, tile)
        T.copy(tile, halves[:1024])
        T.copy(halves[:1024], Out)


def test_a_run_time_value_among_python_numbers(device):
    @expect(device, ints(1, 2, 3, 4), ints(2, 1, 1, 2) + 8)
    def _(X, Out):
        for i in T.Parallel(4):
            Out[i] = (X[i] in {2, 3}) + 2 * (X[i] not in (2, 3)) + {0: 8}.get(T.get_block_binding(), 0)

    def looks_up(X, Out):
        Out[0] = {1: 5}.get(X[0], 0)

    with pytest.raises(tw.KernelError, match="known only at run time"):
        kernel_of(looks_up, ints(1), ints(0))


def test_indices_and_tests_are_read_before_anything_is_stored(device):
    x = torch.arange(128, dtype=torch.int32).flip(0)
    right = torch.arange(128, dtype=torch.int32).flip(0) + 200
    right[:64] = 0
    right[64:96] = -1

    @expect(device, x, right)
    def _(X, Out):
        tile, thread = T.alloc_shared(128, "int32"), T.get_thread_binding()
        T.copy(X, tile)
        tile[tile[thread]] = 200 + thread
        if tile[127 - thread] < 264:
            tile[thread] = 0
        if thread >= 64 and thread < 96 and tile[64] > 0:
            tile[thread] = -1
        T.copy(tile, Out)


def test_a_wide_store_stays_before_its_release(device):
    x = torch.arange(1024.0)

    @T.prim_func
    def handed_over(X: T.Tensor(1024), Between: T.Tensor(1024), Flags: T.Tensor(1024, "int32"), Out: T.Tensor(1024)):
        with T.Kernel(2) as block:
            if block == 0:
                for i in T.Parallel(1024):
                    Between[i] = X[i]
                    T.atomic_add(Flags[i], 1, memory_order="release")
            else:
                for i in T.Parallel(1024):
                    while T.atomic_load(Flags[i]) == 0:
                        pass
                    Out[i] = Between[i]

    between, flags = torch.zeros(1024, device=device), torch.zeros(1024, dtype=torch.int32, device=device)
    assert torch.equal(tw.compile(handed_over, out_idx=3)(x.to(device), between, flags).cpu(), x)


@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment, T.alloc_local])
def test_a_copy_of_a_run_time_extent_within_a_tile(device, allocate):
    x = torch.arange(40, 88, dtype=torch.int32)

    @expect(device, x, torch.cat([x[:1], x[:40], x[41:]]), threads=32)
    def _(X, Out):
        tile, count = allocate(48, "int32"), X[0]
        T.copy(X, tile)
        T.copy(tile[:count], tile[1 : count + 1])
        T.copy(tile, Out)


def test_a_plain_function_cannot_hold_back_an_atomic(device):
    def claim(test, counter: T.Ref):
        return T.if_then_else(test, T.atomic_add(counter, 1, return_prev=True), -1)

    def claim_anyway(test, counter):
        old = T.atomic_add(counter, 1, return_prev=True)
        return T.if_then_else(test, old, -1)

    def body_with(helper):
        def body(X, Out):
            Out[1] = helper(X[0] > 0, Out[0])

        return body

    expect(device, ints(0), ints(1, -1), threads=1)(body_with(claim_anyway))
    expect(device, ints(0), ints(0, -1), threads=1)(body_with(T.macro(claim)))
    with pytest.raises(tw.KernelError, match="even where its side is not picked"):
        kernel_of(body_with(claim), ints(0), ints(0, 0))


def test_a_warp_updates_a_small_matrix_in_place(device):
    x = torch.arange(64.0).view(8, 8).bfloat16()

    @expect(device, x, 2 * x, threads=32)
    def _(X, Out):
        tile = T.alloc_shared((8, 8), "bfloat16")
        T.copy(X, tile)
        for i, j in T.Parallel(8, 8):
            tile[i, j] *= 2
        T.copy(tile, Out)
