"""Deals rounds to worker processes that share the GPU, and watches them."""

import math
import multiprocessing
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from multiprocessing.connection import wait

import torch

from stress.kinds import KINDS
from stress.rounds import Round, Runner
from tilewright._runtime.processes import end_with_parent

PROGRESS_SECONDS = 10
SLOWER_ON_THE_HOST = 6  # times the patience, since a call may have to compile first
SHOWN_FAULTS = 3  # of a round


def rounds_for(calls, seed=0, kinds=KINDS, is_small=False):
    """One of each kind comes before the second of any, so that a run which is cut short has tried them all."""
    pairs = sorted(
        ((turn, name) for name in kinds for turn in range(1 if is_small else KINDS[name].rounds)), key=lambda x: x[0]
    )
    return [Round(name, 100 * seed + turn, math.ceil(calls / len(pairs)), is_small) for turn, name in pairs]


def _work(pipe, device, has_bands):
    """After an error that is no wrong result, the process ends: CUDA does not recover from an illegal access."""
    end_with_parent()
    torch.set_num_threads(1)
    device = torch.empty(0, device=device).device
    while round_ := pipe.recv():
        try:
            Runner(round_, device, lambda *event: pipe.send(event), has_bands).run()
        except Exception:
            pipe.send(("broke", traceback.format_exc(limit=-6)))
            return
        pipe.send(("finished", ""))


@dataclass
class Worker:
    process: multiprocessing.Process
    task: str = ""
    is_awaiting: bool = False
    faults: int = 0
    since: float = field(default_factory=time.monotonic)


class Campaign:
    def __init__(self, rounds, device, patience=20, has_bands=True):
        """`patience` is the seconds for which one call may hold the GPU."""
        self.left, self.device, self.patience, self.has_bands = list(rounds), device, patience, has_bands
        self.planned, self.passed, self.faults = sum(each.calls for each in rounds), Counter(), []
        self.workers, self.start = {}, time.monotonic()

    def run(self, jobs, seconds=math.inf):
        """Returns the faults, which it has printed too. After so many `seconds` it stops, and that is no fault."""
        next_progress = PROGRESS_SECONDS
        try:
            while (self.left or self.workers) and self._elapsed() < seconds:
                while self.left and len(self.workers) < jobs:
                    self._hire()
                for pipe in wait(list(self.workers), timeout=1):
                    self._hear(pipe)
                self._watch()
                if self._elapsed() > next_progress:
                    next_progress += PROGRESS_SECONDS
                    self._say_progress()
        finally:
            for pipe, worker in list(self.workers.items()):
                print(f"Cut short after {time.monotonic() - worker.since:.0f} s in {worker.task}")
                self._dismiss(pipe)
            print("Passed:", ", ".join(f"{name} {count}" for name, count in sorted(self.passed.items())))
            self._say_progress()
        return self.faults

    def _elapsed(self):
        return time.monotonic() - self.start

    def _say_progress(self):
        counts = f"{self.passed.total()} of {self.planned} calls passed, of {len(self.passed)} kinds"
        print(f"{self._elapsed():.0f} s: {counts}; {len(self.faults)} faults", flush=True)

    def _hire(self):
        context = multiprocessing.get_context("spawn")
        pipe, theirs = context.Pipe()
        process = context.Process(target=_work, args=(theirs, self.device, self.has_bands))
        process.start()
        theirs.close()
        self.workers[pipe] = Worker(process)
        self._deal(pipe)

    def _deal(self, pipe):
        """Without a round, the worker ends by itself, so that a sanitizer can finish its report."""
        round_ = self.left.pop(0) if self.left else None
        self.workers[pipe] = Worker(self.workers[pipe].process, str(round_ or ""))
        pipe.send(round_)

    def _dismiss(self, pipe):
        process = self.workers.pop(pipe).process
        process.kill()
        process.join(5)

    def _fault(self, worker, text):
        self.faults.append(text)
        worker.faults += 1
        if worker.faults <= SHOWN_FAULTS:
            print(f"FAULT {text}", flush=True)

    def _hear(self, pipe):
        worker = self.workers[pipe]
        try:
            event, text = pipe.recv()
        except (EOFError, OSError):
            event, text = "broke", "Its process has died."
        worker.since, worker.is_awaiting = time.monotonic(), event == "awaiting"
        if event in ("doing", "awaiting"):
            worker.task = text
        elif event == "passed":
            self.passed[text] += 1
        elif event == "failed":
            self._fault(worker, text)
        elif event == "finished":
            self._deal(pipe)
        else:
            self._end(pipe, text)

    def _watch(self):
        for pipe, worker in list(self.workers.items()):
            limit = self.patience * (1 if worker.is_awaiting else SLOWER_ON_THE_HOST)
            if time.monotonic() - worker.since > limit and not pipe.poll():
                self._end(pipe, f"It hangs: nothing for {limit:g} s.")

    def _end(self, pipe, cause):
        worker = self.workers[pipe]
        if worker.task:
            worker.faults = 0
            self._fault(worker, f"{worker.task}\n{cause}")
        else:
            worker.process.join(self.patience)
        self._dismiss(pipe)
