"""Finds the parameters that share memory in a call, for which a kernel has a form with more barriers."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import torch

from tilewright._runtime.interface import Parameter
from tilewright._runtime.tensors import reach


class Pair(NamedTuple):
    """Two parameters, by their places among a call's addresses. They overlap at these `gaps` between the two."""

    first: int
    second: int
    gaps: range
    names: tuple[str, str]


def pairs_to_watch(parameters: Sequence[Parameter], args: Sequence[Any], outputs: Sequence[int]) -> list[Pair]:
    """Those of which one is written. An output is new memory, and of a bare address only the start is known."""
    addressed = [index for index, parameter in enumerate(parameters) if parameter.kind != "scalar"]
    sizes = {index: reach(args[index]) if torch.is_tensor(args[index]) else 1 for index in addressed}
    given = [index for index in addressed if index not in outputs and sizes[index]]
    pairs = []
    for a, b in combinations(given, 2):
        if parameters[a].written or parameters[b].written:
            names = parameters[a].name, parameters[b].name
            pairs.append(Pair(addressed.index(a), addressed.index(b), range(1 - sizes[a], sizes[b]), names))
    return pairs


def overlapping(pairs: Sequence[Pair], addresses: Sequence[int]) -> list[tuple[str, str]]:
    return [names for first, second, gaps, names in pairs if addresses[first] - addresses[second] in gaps]
