"""Brings every kernel that a server can need onto its GPU, before the first request."""

import fcntl
import os
import pickle
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from tilewright import __version__
from tilewright._ops import route
from tilewright._ops.warmup import kernels_for
from tilewright._runtime import cache
from tilewright._runtime.kernel import Kernel, is_cached, load
from tilewright.compat._engines.hooks import warn_once
from tilewright.compat._launcher import OPTIONS_VARIABLE

_FEW_KERNELS = 2  # compile sooner than a new process imports PyTorch


class Workload(NamedTuple):
    """A function that makes, on meta tensors, calls that between them take all the kernels of one kind of layer."""

    function: Callable[..., None]
    sizes: tuple[tuple[str, Hashable], ...]


def workload(function: Callable[..., None], **sizes: Hashable) -> Workload:
    return Workload(function, tuple(sizes.items()))


class Layer(NamedTuple):
    """One that has become ours."""

    kind: str
    workloads: list[Workload]


class Startup:
    """What one worker has prepared so far."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._workloads: set[Workload] = set()
        self._kernels: set[Kernel] = set()
        self._kinds: Counter[str] = Counter()
        self._compiled, self._seconds = 0, 0.0

    def prepare(self, layers: Iterable[Layer]) -> None:
        """`layers` are all of the model's. A second call pays only for what has changed."""
        start, layers = time.perf_counter(), list(layers)
        self._kinds = Counter(layer.kind for layer in layers)
        new = {each for layer in layers for each in layer.workloads} - self._workloads
        kernels = kernels_of(new, route.sm_count(self._device))
        self._compiled += _compile_side_by_side(kernels)
        for kernel in kernels:
            load(kernel, self._device)
        self._workloads |= new
        self._kernels.update(kernels)
        self._seconds += time.perf_counter() - start

    def summary(self) -> str:
        if not self._kinds:
            return f"Tilewright {__version__} serves no layer of this model"
        layers = ", ".join(f"{count} {kind}" for kind, count in sorted(self._kinds.items()))
        kernels = f"{len(self._kernels)} kernels ({self._compiled} newly compiled) were ready in {self._seconds:.1f} s"
        return f"Tilewright {__version__} serves these layers: {layers}. Their {kernels}"


def kernels_of(workloads: Iterable[Workload], sms: int) -> list[Kernel]:
    token = route.meta_sms.set(sms)
    try:
        return kernels_for(partial(function, **dict(sizes)) for function, sizes in workloads)
    finally:
        route.meta_sms.reset(token)


def _compile_side_by_side(kernels: list[Kernel]) -> int:
    """Returns how many the cache lacked. Whatever is still missing afterwards compiles as it is loaded."""
    missing = [kernel for kernel in kernels if not is_cached(kernel)]
    if len(missing) > _FEW_KERNELS:
        try:
            with _cache_to_ourselves():
                if missing := [kernel for kernel in missing if not is_cached(kernel)]:
                    command = [sys.executable, "-m", f"{__package__}.compiler"]
                    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
                    environment.pop(OPTIONS_VARIABLE, None)
                    subprocess.run(command, input=pickle.dumps(missing), env=environment, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            warn_once(f"Tilewright compiles its kernels one after another, since doing so side by side failed: {error}")
    return len(missing)


@contextmanager
def _cache_to_ourselves() -> Iterator[None]:
    """The ranks of one server need the same kernels, so the first compiles them and the others wait."""
    cache.folder().mkdir(parents=True, exist_ok=True)
    if not os.access(cache.folder(), os.W_OK):
        raise PermissionError(f"{cache.folder()} is read-only; {cache.CACHE_VARIABLE} chooses another folder")
    folder = os.open(cache.folder(), os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
