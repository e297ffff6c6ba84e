"""What a workload is, and how a result on it is checked."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._ir.integers import round_up
from tilewright._tools.bench.rig import OURS, Calls, Rig

Sizes = dict[str, Any]
Samples = Iterable[tuple[Tensor, Tensor]]  # pieces of a result, each with its fp32 reference

# The most that a row may differ from its reference, in L2 norm, by the least precise type on its way.
TOLERANCES = {torch.float32: 2**-10, torch.float16: 2**-8, torch.bfloat16: 2**-6, torch.float8_e4m3fn: 2**-3}


class WrongResult(Exception):
    pass


def worst_row_error(result: Tensor, reference: Tensor) -> float:
    """The largest distance of a row from its reference, relative to that. NaN if the result holds one."""
    return ((result.float() - reference).norm(dim=-1) / reference.norm(dim=-1).clamp_min(1e-30)).max().item()


@dataclass
class Contest:
    """A workload with its inputs allocated."""

    flops: int
    calls: Calls
    sample: Callable[[Callable[[], Any]], Samples]  # makes the given call once, and samples its result
    precision: torch.dtype
    adapters: dict[str, Callable[[Any], Any]] = field(default_factory=dict)  # give a peer's result our form, untimed

    def check(self, contender: str = OURS) -> None:
        call, adapt = self.calls[contender], self.adapters.get(contender, lambda result: result)
        for result, reference in self.sample(lambda: adapt(call())):
            if not (error := worst_row_error(result, reference)) <= TOLERANCES[self.precision]:
                raise WrongResult(f"a row differs from the fp32 reference by {error:.2g} of its norm")


class Family(NamedTuple):
    build: Callable[..., Contest]  # takes a rig, and sizes by keyword
    fixed: list[Sizes]
    draw: Callable[[random.Random], Sizes]  # other realistic sizes


class Workload(NamedTuple):
    family: str
    builder: Callable[..., Contest]
    sizes: Sizes

    @property
    def label(self) -> str:
        return " ".join(f"{name}={str(size).removeprefix('torch.')}" for name, size in self.sizes.items())

    def build(self, rig: Rig) -> Contest:
        torch.manual_seed(0)
        rig.left_out.clear()
        contest = self.builder(rig, **self.sizes)
        contest.calls = {name: call for name, call in contest.calls.items() if rig.admits(name)}
        return contest


def spread(count: int, most: int) -> list[int]:
    """Up to `most` indices below `count`: the first, the last, and others at random."""
    if count <= most:
        return list(range(count))
    return [0, *sorted(random.Random(count).sample(range(1, count - 1), most - 2)), count - 1]


def first(results: Any) -> Tensor:
    """The output of a function that may return more."""
    return results if isinstance(results, Tensor) else results[0]


def require_finite(results: Sequence[Tensor]) -> None:
    """Looks at all of a result, which sampling does not: a tile that was skipped still holds its NaN."""
    if not all(result.isfinite().all() for result in results):
        raise WrongResult("the result holds NaN or infinity")


def between(rng: random.Random, low: int, high: int, multiple: int = 1) -> int:
    """A size from `low` to `high`, each doubling as likely as the next."""
    return max(1, round(low * (high / low) ** rng.random() / multiple)) * multiple


def uneven(mean: int, count: int, multiple: int = 1) -> list[int]:
    """Sizes within 30% of their mean, the same on every run."""
    rng = random.Random(mean * count)
    sizes = [int(mean * rng.uniform(0.7, 1.3)) for _ in range(count)]
    return [round_up(size, multiple) for size in sizes]
