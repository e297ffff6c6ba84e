"""The two clocks: a call's time on the GPU, and its time on the host. Both give microseconds for each contender."""

import statistics
import time
from collections.abc import Iterable, Sequence

import torch

from tilewright._runtime.timing import profile_kernels
from tilewright._tools.bench.rig import Calls

ROUNDS = 9
HOST_BATCH = 200  # few enough for CUDA's queue, so that the host never waits for the GPU
_FLUSH_KERNEL = "bitwise_not"
_FLUSH_BYTES = 256 << 20
_ATTEMPTS = 3


def turns(names: Sequence[str]) -> list[str]:
    """Each round starts one contender later, so that none always runs on the warmest chip."""
    return [names[(start + step) % len(names)] for start in range(ROUNDS) for step in range(len(names))]


def _medians(order: Sequence[str], times: Sequence[float]) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in order}
    for name, microseconds in zip(order, times, strict=True):
        samples[name].append(microseconds)
    return {name: statistics.median(values) for name, values in samples.items()}


def time_per_turn(kernels: Iterable[tuple[str, float]]) -> list[float]:
    """The summed time of the kernels that follow each flush, from (name, time) in the order of their starts."""
    totals: list[float] = []
    for name, microseconds in kernels:
        if _FLUSH_KERNEL in name:
            totals.append(0.0)
        elif totals:
            totals[-1] += microseconds
    return totals


def device_times(calls: Calls) -> dict[str, float]:
    """The median device time of all the kernels in a call, with the L2 cache flushed before it."""
    order = turns(list(calls))
    flushed = torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")

    def take_turns() -> None:
        for name in order:
            flushed.bitwise_not_()
            calls[name]()

    for _ in range(_ATTEMPTS):  # the profiler now and then loses a record
        torch.cuda.synchronize()
        time.sleep(0.1)  # every workload starts on a rested chip
        totals = time_per_turn(profile_kernels(take_turns))
        if len(totals) == len(order) and all(totals):
            return _medians(order, totals)
    raise RuntimeError("PyTorch's profiler did not record every call; is another profiler attached?")


def host_times(calls: Calls) -> dict[str, float]:
    """The median time that a call takes to return."""
    order, times = turns(list(calls)), []
    for name in order:
        call = calls[name]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(HOST_BATCH):
            call()
        times.append((time.perf_counter() - start) * 1e6 / HOST_BATCH)
    torch.cuda.synchronize()
    return _medians(order, times)
