"""Runs a round of random calls on two streams at once. The stress test's worker processes import this."""

import gc
import random
import traceback
from functools import cache

import torch
from gemm_problems import GUARD
from stress_trials import ROUNDS

from tilewright._ops.counters import counters
from tilewright._ops.route import served

BATCHES, BATCH = 10, 10  # of a round; the calls of a batch are in flight together
HEAD_START = 4_000_000  # the cycles for which both streams wait, so that their queues fill and their kernels meet


@cache
def two_streams():
    """Also allocates what is meant to last: each stream's counters, and cuBLAS's workspace for the references."""
    torch.set_num_threads(1)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    for stream in streams:
        with torch.cuda.stream(stream):
            counters(stream.device)
    torch.mm(*torch.ones(2, 8, 8, device="cuda"))
    return streams


def same_bits(x, y):
    return torch.equal(*(z.flatten().contiguous().view(torch.uint8) for z in (x, y)))


def run_batch(trials, streams):
    """The second stream takes the trials in reverse, so that different kernels run side by side."""
    outputs = [[trial.blank() for trial in trials] for _ in streams]
    results = [[None] * len(trials) for _ in streams]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(HEAD_START)
    for turn in range(len(trials)):
        for side, index in enumerate((turn, -1 - turn)):
            with torch.cuda.stream(streams[side]):
                results[side][index] = trials[index].call(outputs[side][index].view)
    torch.cuda.synchronize()

    for trial, first, second, *guarded in zip(trials, *results, *outputs, strict=True):
        assert all(map(same_bits, first, second)), "two runs gave different bits"
        trial.check(*first)
        for output in guarded:
            output.view.fill_(GUARD)
            assert (output.whole == GUARD).all(), "a guard band was written"


def memory_in_use():
    gc.collect()
    return torch.cuda.memory_allocated()


def run_round(name, seed):
    """Raises at the first fault. The same arguments give the same calls."""
    streams = two_streams()
    torch.manual_seed(seed)
    draw, memory = ROUNDS[name](random.Random(f"{name} {seed}"), streams[0].device), memory_in_use()
    for _ in range(BATCHES):
        run_batch([draw() for _ in range(BATCH)], streams)
    assert not served["pytorch"], "a call ran on plain PyTorch"
    assert memory_in_use() <= memory, "the memory in use has grown"


def fault_in(round_):
    try:
        run_round(*round_)
    except Exception:
        return f"run_round{round_}: {traceback.format_exc(limit=-3)}"
    return None
