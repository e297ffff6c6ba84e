"""Runs one round. Each call is made alone, and then on each of two streams, while a third keeps the GPU busy."""

import gc
import traceback
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch

import tilewright as tw
from stress.kinds import KINDS
from stress.memory import Bands, guarded_allocations
from stress.trials import Dice
from tilewright._ops import op
from tilewright._ops.counters import counters
from tilewright._ops.plan import Plan
from tilewright._ops.route import served

BATCH = 10  # calls that are in flight together
HEAD_START = 4_000_000  # the cycles for which the streams wait, so that their queues fill and their kernels meet
MOST_REDRAWS = 12
MOST_GROWTH = 1 << 22  # in bytes; what a round would leak with each call adds up to more


class Round(NamedTuple):
    """The same round makes the same calls."""

    kind: str
    seed: int
    calls: int
    is_small: bool = False


class Refused(Exception):
    pass


class KernelPool:
    """A kernel takes seconds to compile, and sizes choose among many. A closed pool refuses those that it lacks."""

    def __init__(self):
        self.kernels, self.is_open = set(), True

    @contextmanager
    def watching(self):
        def watched(method):
            def call(plan, kernel, /, **arguments):
                if kernel not in self.kernels and not self.is_open:
                    raise Refused
                self.kernels.add(kernel)
                return method(plan, kernel, **arguments)

            return call

        methods = {name: watched(getattr(Plan, name)) for name in ("launch", "resident_clusters")}
        with mock.patch.multiple(Plan, **methods), mock.patch.object(op, "_plans", {}):
            yield


class Run(NamedTuple):
    results: tuple
    bands: Bands


@cache
def _streams(device):
    return [torch.get_device_module(device).Stream() for _ in range(3)]


@cache
def _counters(device):
    """Each stream's, which are meant to last."""
    backend, found = torch.get_device_module(device), []
    for stream in backend.current_stream(), *_streams(device):
        with backend.stream(stream):
            found.append(counters(device))
    return found


def _memory_in_use(device):
    if device.type != "cuda":
        return 0
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    return torch.cuda.memory_allocated()


def _bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _judge(trial, runs):
    first, *others = (run.results for run in runs)
    repeats = [
        (_bits(x) == _bits(y)).all() for other in others for x, y in zip(first[: trial.steady], other, strict=False)
    ]
    for results in [first] if trial.steady is None else [first, *others]:
        trial.check(*results)
    verdicts = torch.stack(repeats + [verdict for run in runs for verdict in run.bands.are_intact()]).tolist()
    assert all(verdicts[: len(repeats)]), f"two runs gave different bits; equal results: {verdicts[: len(repeats)]}"
    assert all(verdicts), "a guard band was written"


class Runner:
    """Tells `report(event, text)` what it is `"doing"` or `"awaiting"`, and of each call that `"passed"` or `"failed"`.

    On the CPU the kernels run in the simulator, where each of a call's three runs has its own order of warps.
    """

    def __init__(self, round_, device, report, has_bands=True):
        self.round, self.device, self.report, self.has_bands = round_, device, report, has_bands
        self.backend, self.streams, self.pool = torch.get_device_module(device), _streams(device), KernelPool()
        self.name, self.variants, self.drawn = f"{round_.kind} seed {round_.seed}", KINDS[round_.kind].variants, 0

    def run(self):
        """A wrong result is reported, and the round goes on. Any other error is raised."""
        torch.manual_seed(self.round.seed)
        draw = KINDS[self.round.kind].start(Dice(self.name, self.device, self.round.is_small))
        lasting = _counters(self.device)
        memory, fallbacks = _memory_in_use(self.device), served["pytorch"]
        with ExitStack() as patches:
            patches.enter_context(self.pool.watching())
            if self.has_bands:
                patches.enter_context(guarded_allocations())
            for first in range(0, self.round.calls, BATCH):
                self._run_batch([self._rehearse(draw) for _ in range(min(BATCH, self.round.calls - first))])
        assert not any(each.any() for each in lasting), "a kernel has left a counter above zero"
        assert served["pytorch"] == fallbacks, "a call ran on plain PyTorch"
        assert _memory_in_use(self.device) <= memory + MOST_GROWTH, "the memory in use has grown"

    def _call(self, trial, order):
        with tw.simulate(seed=order):  # which tensors on a GPU ignore
            return Run(trial.call(), Bands())

    def _rehearse(self, draw):
        """A trial and its first run, which also plans and compiles, so that later runs follow each other closely."""
        self.drawn += 1
        for redraws in range(MOST_REDRAWS + 1):
            self.pool.is_open, known = self.variants > 0 or redraws == MOST_REDRAWS, len(self.pool.kernels)
            trial = draw()
            trial.label = f"{self.name}, call {self.drawn}: {trial.label}"
            self.report("doing", trial.label)
            try:
                run = self._call(trial, 0)
            except Refused:
                Bands()
                continue
            self.variants -= len(self.pool.kernels) > known
            self.report("awaiting", trial.label)
            self.backend.synchronize()
            return trial, [run]
        raise AssertionError("an open pool has refused a kernel")

    def _keep_busy(self):
        for stream in self.streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(HEAD_START)
        with torch.cuda.stream(self.streams[2]):
            matrix = torch.ones(4096, 2048, dtype=torch.bfloat16, device=self.device)
            for _ in range(8):
                (matrix @ matrix[:2048]).neg_()

    def _run_batch(self, batch):
        """The second stream takes the trials in reverse, so that different calls run side by side."""
        self.pool.is_open, ends = True, []  # a check may call the library too
        if self.device.type == "cuda":
            self._keep_busy()
        for turn in range(len(batch)):
            for side, (trial, runs) in enumerate((batch[turn], batch[-1 - turn])):
                with self.backend.stream(self.streams[side]):
                    runs.append(self._call(trial, 1 + side))
                    ends.append((trial, self.backend.Event()))
                    ends[-1][1].record()
        for trial, end in ends:
            self.report("awaiting", f"{trial.label} (on two streams)")
            end.synchronize()
        self.backend.synchronize()
        for trial, runs in batch:
            self.report("doing", f"{trial.label} (its check)")
            try:
                with tw.simulate():
                    _judge(trial, runs)
            except AssertionError:
                self.report("failed", f"{trial.label}\n{traceback.format_exc(limit=-2)}")
            else:
                self.report("passed", self.round.kind)
        Bands()
