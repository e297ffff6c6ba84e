"""The GPU's compute capability. The simulator counts as a Hopper GPU, and so does a machine with none."""

import re
from typing import Any

import torch

from tilewright._runtime.simulation import active_simulation
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def get_target_compute_version(target: Any = None) -> str:
    """Such as "9.0": that of a target that names an architecture, or else of the current GPU."""
    if named := re.search(r"sm_(\d+)(\d)", str(target)):
        return f"{named[1]}.{named[2]}"
    on_gpu = not active_simulation() and torch.cuda.is_available()
    return "{}.{}".format(*torch.cuda.get_device_capability()) if on_gpu else "9.0"


def parse_compute_version(compute_version: str) -> tuple[int, int]:
    if not (parts := re.match(r"(\d+)\.(\d+)", compute_version)):
        raise ValueError(f'a compute version looks like "9.0", not {compute_version!r}')
    return int(parts[1]), int(parts[2])
