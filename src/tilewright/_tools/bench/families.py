"""All the families, and the choice of workloads from them."""

import random
from collections.abc import Collection, Sequence
from importlib import import_module

from tilewright._tools.bench.workload import Family, Workload

_FILES = [  # beside this one, each with its own `FAMILIES`
    "gemm",
    "fp8",
    "moe",
    "attention",
    "training",
    "flex",
    "engine",
    "indexer",
    "sparse",
    "mla_decode",
    "tutorials",
]
FAMILIES: dict[str, Family] = {
    name: family for file in _FILES for name, family in import_module(f"{__package__}.{file}").FAMILIES.items()
}


def choose_families(words: Sequence[str], among: Collection[str] = FAMILIES.keys()) -> list[str]:
    """The families that the words name. A word that is no family's name is taken as a prefix; no word means all."""
    chosen = set()
    for word in words or [""]:
        matches = [word] if word in among else [name for name in among if name.startswith(word.rstrip("*"))]
        if not matches:
            raise ValueError(f"no family starts with {word!r}; choose from {', '.join(among)}")
        chosen.update(matches)
    return [name for name in among if name in chosen]


def workloads(families: Sequence[str], drawn: int | None = None, seed: int = 0) -> list[Workload]:
    """Each family's fixed workloads, or `drawn` random ones, which depend on the seed and the family alone."""
    chosen = []
    for name in families:
        family, rng = FAMILIES[name], random.Random(f"{name} {seed}")
        all_sizes = family.fixed if drawn is None else [family.draw(rng) for _ in range(drawn)]
        chosen += [Workload(name, family.build, sizes) for sizes in all_sizes]
    return chosen
