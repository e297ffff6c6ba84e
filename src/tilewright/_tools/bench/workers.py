"""Processes that compile the workloads side by side, and then time them one after another.

Several peers keep what they compile only in memory, so a workload is timed by the process that has prepared it.
"""

import gc
import os
import random
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from functools import cache
from queue import SimpleQueue

import torch

from tilewright._runtime.processes import process_pool
from tilewright._tools.bench.measure import Outcome, SpoiledGpu, Timer, WorkerFailure, brief, measure
from tilewright._tools.bench.rig import OURS, Rig
from tilewright._tools.bench.workload import Workload
from tilewright._tools.testbed import is_usable

_OUT_OF_MEMORY = re.compile("out of memory|alloc", re.IGNORECASE)
_SLOW_TO_COMPILE = "flex", "backward", "sparse_backward", "moe"


def _in_order_of_preparation(workloads: Sequence[Workload]) -> list[Workload]:
    """The slowest start first. The rest is shuffled, so that large tensors seldom meet on the GPU."""
    shuffled = random.Random(0).sample(workloads, len(workloads))
    return sorted(shuffled, key=lambda workload: not workload.family.startswith(_SLOW_TO_COMPILE))


@cache
def _own_rig(device: torch.device, peers: frozenset[str], timer: Timer) -> Rig:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the other cores have workers of their own
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with suppress(RuntimeError):
        timer({OURS: torch.zeros(1, device=device).neg_})  # the profiler takes seconds to start
    return Rig(device, peers)


def _measure(
    workload: Workload, device: torch.device, peers: frozenset[str], timer: Timer, times: bool, failed: dict[str, str]
) -> Outcome:
    """In a worker, which hands its memory back each time."""
    try:
        return measure(workload, _own_rig(device, peers, timer), timer if times else None, failed)
    except SpoiledGpu:
        raise
    except Exception as error:
        failure = WorkerFailure(brief(error), is_usable(device))
    finally:
        gc.collect()
        with suppress(RuntimeError):
            torch.cuda.empty_cache()
    raise failure


class Workers(ExitStack):
    """A worker whose GPU context is spoiled, or that dies, is replaced."""

    def __init__(self, count: int, rig: Rig, timer: Timer) -> None:
        super().__init__()
        self._settings, self._pools = (rig.device, rig.peers, timer), [self._hire() for _ in range(count)]
        self._owners: dict[tuple[str, str], int] = {}
        self._failed: dict[tuple[str, str], dict[str, str]] = {}

    def prepare(self, workloads: Sequence[Workload]) -> Iterator[None]:
        """Yields as each is done. A failure is dropped here, since `measure` meets it again."""
        idle: SimpleQueue[int] = SimpleQueue()
        for index in range(len(self._pools)):
            idle.put(index)

        def prepare_one(workload: Workload) -> None:
            index = self._owners[workload.family, workload.label] = idle.get()
            with suppress(WorkerFailure):
                self._run(workload, times=False)
            idle.put(index)

        threads = ThreadPoolExecutor(len(self._pools))
        try:
            jobs = [threads.submit(prepare_one, workload) for workload in _in_order_of_preparation(workloads)]
            for done in as_completed(jobs):
                yield done.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def measure(self, workload: Workload) -> Outcome:
        return self._run(workload, times=True)

    def _hire(self) -> ProcessPoolExecutor:
        return self.enter_context(process_pool(1))

    def _replace(self, index: int) -> None:
        self._pools[index].shutdown()
        self._pools[index] = self._hire()

    def _run(self, workload: Workload, times: bool) -> Outcome:
        key = workload.family, workload.label
        index, failed = self._owners.get(key, 0), self._failed.setdefault(key, {})
        try:
            outcome = self._pools[index].submit(_measure, workload, *self._settings, times, failed).result()
        except SpoiledGpu as error:
            self._replace(index)
            failed.update([error.args])
            return self._run(workload, times)
        except BrokenProcessPool:
            self._replace(index)
            raise WorkerFailure("its process has died") from None
        except WorkerFailure as failure:
            if not failure.args[1]:
                self._replace(index)
            raise
        # Side by side, workloads may not fit into the GPU's memory.
        failed |= {name: why for name, why in outcome.left_out.items() if not _OUT_OF_MEMORY.search(why)}
        return outcome
