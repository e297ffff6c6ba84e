"""A workload whose contenders go wrong in chosen ways. The benchmark's worker processes import this."""

import os

import torch

from tilewright._tools.bench.rig import OURS
from tilewright._tools.bench.workload import Contest


def fake_clock(calls):
    for call in calls.values():
        call()
    return {name: 2.0 if name == OURS else 3.0 for name in calls}


def _refuse(*_):
    raise ValueError("not today")


def _illegal_access(*_):
    """From now on, waiting for the device fails too."""
    torch.cpu.synchronize = _illegal_access
    raise RuntimeError("an illegal memory access was encountered")


def scripted(rig, fault):
    x = torch.ones(2, 8)
    calls = {OURS: x.clone, "fa2": x.neg, "fa3": _refuse, "torch": x.clone}
    calls |= {
        "death": {"torch": lambda: os._exit(1)},
        "spoiled": {"torch": _illegal_access},
        "ours": {OURS: x.neg},
    }.get(fault, {})
    return Contest(1, calls, lambda call: [(call(), x)], x.dtype)
