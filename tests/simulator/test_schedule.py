"""What the simulator finds must not depend on how many blocks are resident, and it must always end."""

import pytest
import torch
from marked_lines import marks

import tilewright as tw
import tilewright.language as T

BLOCKS = 6


@tw.jit
def last_block_sums(order):
    @T.prim_func
    def kernel(parts: T.Tensor(BLOCKS, "int32"), count: T.Tensor(1, "int32"), total: T.Tensor(1, "int32")):
        with T.Kernel(BLOCKS, threads=32) as block:
            if T.elect():
                parts[block] = block + 1  # here
                if T.atomic_add(count[0], 1, order, return_prev=True) == BLOCKS - 1:
                    for other in range(BLOCKS):
                        total[0] += parts[other]  # there

    return kernel


def zeros(*sizes):
    return [torch.zeros(size, dtype=torch.int32) for size in sizes]


@pytest.mark.parametrize("sms", [1, 2, BLOCKS])
def test_blocks_are_ordered_by_atomics_and_not_by_taking_turns(sms):
    with tw.simulate(sms=sms):
        last_block_sums("acq_rel")(*(tensors := zeros(BLOCKS, 1, 1)))
        assert tensors[-1].item() == sum(range(BLOCKS + 1))
        with pytest.raises(tw.SimulationError, match="race") as caught:
            last_block_sums("relaxed")(*zeros(BLOCKS, 1, 1))
    assert marks(caught.value.site, caught.value.earlier) == {"here", "there"}


@pytest.mark.parametrize("sms", [1, 2])
def test_a_block_overwrites_what_another_has_read(sms):
    @T.prim_func
    def shift(x: T.Tensor(3, "int32")):
        with T.Kernel(2, threads=32) as block:
            x[block] = x[block + 1] + 1

    story = "reads `x`, which .* writes|writes `x`, which .* reads"
    with tw.simulate(sms=sms), pytest.raises(tw.SimulationError, match=story) as caught:
        tw.compile(shift)(*zeros(3))
    assert "block 0" in caught.value.message and "block 1" in caught.value.message


@tw.jit
def waits_for_the_last_block(load):
    @T.prim_func
    def kernel(flag: T.Tensor(1, "int32")):
        with T.Kernel(2, threads=32) as block:
            if block == 1:
                T.atomic_exchange(flag[0], 1, "release")
            while load(flag[0]) == 0:  # here
                pass

    return kernel


@pytest.mark.parametrize("load", [T.atomic_load, T.abs], ids=["atomic", "plain"])
def test_spinning_on_a_block_that_cannot_start(load, monkeypatch):
    monkeypatch.setattr("tilewright._simulator.machine._LONGEST_SPIN", 100)
    with tw.simulate(sms=1), pytest.raises(tw.SimulationError, match="deadlock") as caught:
        waits_for_the_last_block(load)(*zeros(1))
    assert marks(caught.value.site) == {"here"}


def test_a_seed_fixes_the_order():
    @T.prim_func
    def draw(count: T.Tensor(1, "int32"), tickets: T.Tensor(BLOCKS, "int32")):
        with T.Kernel(BLOCKS, threads=1) as block:
            tickets[block] = T.atomic_add(count[0], 1, return_prev=True)

    def order(seed):
        with tw.simulate(seed=seed) as simulation:
            tw.compile(draw)(*(tensors := zeros(1, BLOCKS)))
        assert simulation.launches == ["draw"]
        return tuple(tensors[1].tolist())

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(4)}) > 1
