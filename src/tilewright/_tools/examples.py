"""The tutorials that the demo and the benchmark run. `pyproject.toml` lists them for the wheel."""

import runpy
from functools import cache
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parents[1]
_IS_CHECKOUT = _PACKAGE.parent.name == "src" and (_PACKAGE.parents[1] / "examples").is_dir()
FOLDER = _PACKAGE.parents[1] / "examples" if _IS_CHECKOUT else _PACKAGE / "_examples"


@cache
def example(stem: str) -> dict[str, Any]:
    """The names that its file defines."""
    return runpy.run_path(str(FOLDER / f"{stem}.py"))
