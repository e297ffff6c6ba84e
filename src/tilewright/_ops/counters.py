"""Counters in device memory, through which the blocks of one launch share out work and find who came last.

A kernel finds them zero and must leave them zero. So one set serves all launches of a stream, and no call pays for
clearing it.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch

from tilewright._runtime import driver

COUNT = 4096
_GRAPH_SETS = 256  # a serving engine captures about 50 graphs

_sets: dict[tuple[torch.device, int], torch.Tensor] = {}
_graph_sets: dict[tuple[torch.device, int, int], torch.Tensor] = {}
# Set aside for graphs, since a capture's memory is not kept.
_unclaimed: dict[torch.device, Iterator[torch.Tensor]] = {}


def counters(device: torch.device) -> torch.Tensor:
    """COUNT int32 zeros for the next launch on the current stream."""
    if device.type != "cuda":
        owner = threading.get_ident()
    else:
        owner = torch._C._cuda_getCurrentRawStream(device.index)
        if torch.cuda.is_current_stream_capturing():
            return _captured(device, owner)
        if device not in _unclaimed:
            _unclaimed[device] = iter(_lasting_zeros(device, _GRAPH_SETS * COUNT).split(COUNT))
    found = _sets.get((device, owner))
    if found is None:
        found = _sets.setdefault((device, owner), _lasting_zeros(device))
    return found


def guarded(launch: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """For the simulator, whose launches can stop halfway and leave the process usable."""

    def run(*addresses: int) -> None:
        try:
            launch(*addresses)
        except BaseException:
            _sets.pop((device, threading.get_ident()), None)
            raise

    return run


def _captured(device: torch.device, stream: int) -> torch.Tensor:
    """A graph may be replayed on any stream, so it has its own set, which it clears before its first use."""
    owner = device, stream, driver.capture_id(stream)
    if owner not in _graph_sets:
        claimed = next(_unclaimed.get(device, iter(())), None)
        if claimed is None:
            return torch.zeros(COUNT, dtype=torch.int32, device=device)
        _graph_sets[owner] = claimed.zero_()
    return _graph_sets[owner]


def _lasting_zeros(device: torch.device, count: int = COUNT) -> torch.Tensor:
    """Made by another thread: while `torch.compile` warms up a CUDA graph, this one allocates from the graph's pool."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    made: Future[torch.Tensor] = Future()

    def make() -> None:
        try:
            if stream is not None:
                # For good: to restore a new thread's stream would select GPU 0, and make a context there.
                torch.cuda.set_stream(stream)
            made.set_result(torch.zeros(count, dtype=torch.int32, device=device))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=make).start()  # not an executor, which refuses work once the main thread has returned
    return made.result()
