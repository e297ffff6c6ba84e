"""Guard bands around all that a call may write: the outputs that it is given, and its own results and scratch."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from gemm_problems import GUARD, Guarded

from tilewright._ops.plan import ABSENT, Allocation, Plan
from tilewright._runtime.tensors import reach

BAND_BYTES = 4096
POISON = 255  # in every byte, it is NaN in all types of float, and -1 as an index

_outputs, _allocations = [], []


def guarded(shape, dtype, device, margin=8):
    """An output of NaN, with bands between its rows too."""
    _outputs.append(Guarded(shape, dtype, device, margin))
    return _outputs[-1].view


def _allocate(like, device):
    memory = torch.full((reach(like) + -reach(like) % 16 + 2 * BAND_BYTES,), POISON, dtype=torch.uint8, device=device)
    _allocations.append((memory, BAND_BYTES + reach(like)))
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    return tensor.set_(memory.untyped_storage(), BAND_BYTES // like.itemsize, like.shape, like.stride())


@contextmanager
def guarded_allocations():
    """Within this, new plans take their results and their scratch from poisoned memory."""
    allocate = Plan.allocate

    def allocate_guarded(plan, stand_in):
        count, slot = len(plan.allocations), allocate(plan, stand_in)
        if len(plan.allocations) > count:
            plan.allocations[-1] = Allocation(ABSENT, partial(_allocate, stand_in, plan.device))
        return slot

    with mock.patch.object(Plan, "allocate", allocate_guarded):
        yield


class Bands:
    """Takes over those that were made since the last time."""

    def __init__(self):
        self.outputs, self.allocations = _outputs.copy(), _allocations.copy()
        _outputs.clear()
        _allocations.clear()

    def are_intact(self):
        """A list of boolean tensors, so that the host need not wait for each. It overwrites the outputs."""
        for output in self.outputs:
            output.view.fill_(GUARD)
        verdicts = [(output.whole == GUARD).all() for output in self.outputs]
        if bands := [band for memory, end in self.allocations for band in (memory[:BAND_BYTES], memory[end:])]:
            verdicts.append((torch.cat(bands) == POISON).all())
        return verdicts
