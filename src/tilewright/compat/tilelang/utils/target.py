"""Targets, which are strings here."""

from typing import Any

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang.contrib.nvcc import get_target_compute_version

__getattr__ = not_offered(__name__)


def determine_target(target: Any = "auto", return_object: bool = False) -> Any:
    if target != "auto":
        return target
    return f"cuda -arch=sm_{get_target_compute_version().replace('.', '')}" if return_object else "cuda"
