"""The two GPU timers: CUDA events around stretches of work, and PyTorch's profiler for single kernels."""

import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch

_CYCLES_PER_MICROSECOND = 1800


class Stopwatch:
    """Times consecutive stretches of work on a device, from its creation to each `lap`, without waiting for any."""

    def __init__(self, device: torch.device, head_start: float = 0) -> None:
        """A GPU first idles for `head_start` microseconds, so that the host's time to launch is not counted."""
        self._on_gpu = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._instants: list[float] = []
        if self._on_gpu and head_start > 0:
            torch.cuda._sleep(int(head_start * _CYCLES_PER_MICROSECOND))
        self.lap()

    def lap(self) -> None:
        if self._on_gpu:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._instants.append(time.perf_counter())

    def microseconds(self) -> list[float]:
        if not self._on_gpu:
            return [(end - start) * 1e6 for start, end in pairwise(self._instants)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in pairwise(self._events)]


class KernelTime(NamedTuple):
    name: str
    microseconds: float


def profile_kernels(
    work: Callable[[], object], *, rehearse: bool = False, trace_path: str | None = None
) -> list[KernelTime]:
    """Each kernel that `work` launches, in the order of their starts.

    With `rehearse` it runs twice, and the first run only warms the profiler up.
    """
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1) if rehearse else None
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, schedule=schedule, acc_events=rehearse) as profiler:
        for _ in range(2 if rehearse else 1):
            work()
            torch.cuda.synchronize()
            if rehearse:
                profiler.step()
    if trace_path:
        profiler.export_chrome_trace(trace_path)
    kernels = [event for event in profiler.events() or [] if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels.sort(key=lambda kernel: kernel.time_range.start)
    return [KernelTime(kernel.name, kernel.device_time) for kernel in kernels]
