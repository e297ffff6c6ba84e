"""Counters in device memory, through which the blocks of one launch share out work and find who came last.

A kernel finds them zero and must leave them zero. So one set serves all launches of a stream, and no call pays for
clearing it.
"""

import threading
from concurrent.futures import Future

import torch

COUNT = 4096

_sets: dict[tuple[torch.device, int], torch.Tensor] = {}


def counters(device: torch.device) -> torch.Tensor:
    """COUNT int32 zeros for the next launch on the current stream."""
    if device.type != "cuda":
        owner = threading.get_ident()
    elif torch.cuda.is_current_stream_capturing():  # a graph may be replayed on any stream, so it owns its counters
        return torch.zeros(COUNT, dtype=torch.int32, device=device)
    else:
        owner = torch._C._cuda_getCurrentRawStream(device.index)
    found = _sets.get((device, owner))
    if found is None:
        found = _sets.setdefault((device, owner), _lasting_zeros(device))
    return found


def _lasting_zeros(device: torch.device) -> torch.Tensor:
    """Made by another thread: while `torch.compile` warms up a CUDA graph, this one allocates from the graph's pool."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    made: Future[torch.Tensor] = Future()

    def make() -> None:
        try:
            if stream is not None:
                # For good: to restore a new thread's stream would select GPU 0, and make a context there.
                torch.cuda.set_stream(stream)
            made.set_result(torch.zeros(COUNT, dtype=torch.int32, device=device))
        except Exception as error:
            made.set_exception(error)

    threading.Thread(target=make).start()  # not an executor, which refuses work once the main thread has returned
    return made.result()
