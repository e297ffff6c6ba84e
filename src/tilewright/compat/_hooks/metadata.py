"""Package metadata for the libraries that we stand in for: Transformers and Diffusers look there, not at imports."""

import re
import sys
from collections.abc import Iterable, Iterator
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from tilewright.compat._hooks.drop_in import LIBRARIES


class _StandIn(Distribution):
    def __init__(self, module: str) -> None:
        library = LIBRARIES[module]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {library.distribution}\nVersion: {library.version}\n",
            "top_level.txt": "".join(f"{name}\n" for name in (*library.companions, module)),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


def stand_ins(modules: Iterable[str], context: Any, asker: object) -> Iterator[Distribution]:
    """The entries that the query `context` asks for, of those `modules` whose real library is not installed."""
    if context is not None and context.path != sys.path:  # a look into some other folder
        return
    wanted = getattr(context, "name", None)
    for module in modules:
        name = LIBRARIES[module].distribution
        if name and (not wanted or re.sub(r"[-_.]+", "-", wanted).lower() == name) and not is_installed(module, asker):
            yield _StandIn(module)


def is_installed(module: str, asker: object) -> bool:
    """Whether a real distribution supplies `module`: under upstream's name, or under another as forks do."""

    def real(name: str | None) -> Iterator[Distribution]:
        for finder in sys.meta_path:
            if finder is not asker and hasattr(finder, "find_distributions"):
                yield from finder.find_distributions(DistributionFinder.Context(name=name))

    name = LIBRARIES[module].distribution
    if name and next(real(name), None):
        return True
    return any(module in (found.read_text("top_level.txt") or "").split() for found in real(None))
