"""Helpers for pytest files. The simulator counts as a Hopper GPU."""

import importlib.util
import operator
import random
import sys
from functools import partial
from typing import Any, NoReturn

import numpy as np
import pytest
import torch

from tilewright._runtime.simulation import active_simulation
from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._profiler import torch_assert_close as torch_assert_close

__getattr__ = not_offered(__name__)


def _capability() -> tuple[int, int] | None:
    if active_simulation():
        return 9, 0
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else None


def requires_cuda(test: Any) -> Any:
    return pytest.mark.skipif(_capability() is None, reason="needs a GPU, or `tilewright run --simulate`")(test)


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> Any:
    found, wanted = _capability(), (major_version, minor_version)
    met = found is not None and getattr(operator, mode)(found, wanted)
    return pytest.mark.skipif(not met, reason=f"needs a compute capability that is {mode} {wanted}")


requires_cuda_compute_version_ge = partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = partial(requires_cuda_compute_version, mode="lt")
requires_cuda_or_cdna = requires_cuda
requires_rocm = requires_cdna = requires_gfx950 = pytest.mark.skip(reason="needs an AMD GPU")
requires_metal = pytest.mark.skip(reason="needs an Apple GPU")
requires_llvm = pytest.mark.skip(reason="needs TVM's CPU backend")


def requires_package(*names: str) -> Any:
    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def main() -> NoReturn:
    """Runs the tests of the calling file."""
    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))
