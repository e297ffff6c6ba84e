"""Checks a range of seeds in worker processes. One that crashes or hangs is replaced, and its program has failed."""

import gc
import itertools
import multiprocessing
import os
import random
import time
import traceback
from collections import Counter
from multiprocessing.connection import wait

import torch

from random_programs.checking import Outcome, check
from random_programs.programs import write_program

_ARCHITECTURES = "sm_90a", "sm_80", "sm_90a", "sm_120"


def candidates(seed, device):
    """A seed's program is the first of these whose result is defined."""
    stream = random.Random(seed)
    while True:
        yield write_program(stream, is_repeated=device == "cuda")


def architecture_for(seed, compile_every):
    """NVRTC takes several times as long as the simulator, so it gets only one program in so many."""
    if not compile_every or seed % compile_every:
        return None
    return _ARCHITECTURES[seed // compile_every % len(_ARCHITECTURES)]


def _work(connection, device, compile_every):
    torch.set_num_threads(1)
    gc.freeze()  # or each collection walks all of PyTorch
    gc.set_threshold(50_000)
    while True:
        seed = connection.recv()
        architecture = architecture_for(seed, compile_every) if device == "cpu" else None
        for source in candidates(seed, device):
            connection.send(source)
            try:
                outcome = check(source, device, architecture)
            except Exception as error:
                outcome = Outcome("failed", f"{type(error).__name__} in the reference", traceback.format_exc(-4))
            connection.send(outcome)
            if outcome.verdict != "undefined":
                break


class Worker:
    def __init__(self, device, compile_every):
        # A fork spares each worker the import of PyTorch. It is safe because this process never touches CUDA.
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, device, compile_every), daemon=True)
        self.process.start()
        theirs.close()
        self.seed, self.source, self.started = None, "", 0.0

    def start(self, seed):
        self.seed, self.source, self.started = seed, "", time.monotonic()
        self.connection.send(seed)

    def outcome(self, patience):
        """None while it is at work."""
        try:
            while self.connection.poll():
                message = self.connection.recv()
                if isinstance(message, Outcome):
                    return message
                self.source = message
        except (EOFError, ConnectionError):
            return Outcome("failed", "the process died")
        return Outcome("failed", "it does not end") if time.monotonic() - self.started > patience else None

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


class Tally:
    def __init__(self, folder):
        self.folder, self.verdicts, self.reasons, self.first_seeds = folder, Counter(), Counter(), {}
        self.compared = self.unknown = 0

    def add(self, seed, source, outcome):
        kind = outcome.verdict, outcome.reason
        self.verdicts[outcome.verdict] += 1
        self.compared += outcome.compared
        self.unknown += outcome.unknown
        if outcome.verdict == "agreed":
            return
        self.reasons[kind] += 1
        self.first_seeds.setdefault(kind, seed)
        if outcome.verdict == "failed" or (outcome.verdict == "refused" and self.reasons[kind] == 1):
            self.folder.mkdir(parents=True, exist_ok=True)
            (self.folder / f"{outcome.verdict}_{seed}.py").write_text(annotated(source, outcome), encoding="utf-8")

    def __str__(self):
        lines = [
            f"{count:6} {' '.join(kind)} (seed {self.first_seeds[kind]})"
            for kind, count in sorted(self.reasons.items())
        ]
        counts = ", ".join(f"{self.verdicts[verdict]} {verdict}" for verdict in ("agreed", "refused", "failed"))
        lines.append(f"{counts}; {self.verdicts['undefined']} more had no defined result, and were drawn again")
        lines.append(f"{self.compared - self.unknown} elements compared, and {self.unknown} left out as undefined")
        return "\n".join(lines)


def annotated(source, outcome):
    lines = [f"{outcome.verdict}: {outcome.reason}", *outcome.details.splitlines()]
    return "".join(f"# {line}\n" for line in lines) + source


def run_campaign(seeds, folder, *, device="cpu", jobs=1, seconds=float("inf"), patience=60, compile_every=0):
    tally, seeds, deadline = Tally(folder), iter(seeds), time.monotonic() + seconds
    workers = []
    try:
        for seed in itertools.islice(seeds, jobs):
            workers.append(Worker(device, compile_every))
            workers[-1].start(seed)
        while workers and time.monotonic() < deadline:
            wait([worker.connection for worker in workers], timeout=1)
            for worker in list(workers):
                outcome = worker.outcome(patience)
                if outcome is None:
                    continue
                tally.add(worker.seed, worker.source, outcome)
                if outcome.verdict == "undefined":
                    continue
                seed = next(seeds, None)
                if seed is None or outcome.verdict == "failed":  # a fault may have spoilt the CUDA context
                    worker.stop()
                    workers.remove(worker)
                    if seed is None:
                        continue
                    workers.append(worker := Worker(device, compile_every))
                worker.start(seed)
    finally:
        for worker in workers:
            worker.stop()
    return tally


def cpu_seconds():
    times = os.times()
    return times.children_user + times.children_system
