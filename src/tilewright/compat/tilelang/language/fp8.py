"""The names of the GPU's 8-bit floats."""

import torch

from tilewright._ir.dtypes import DType, float8_e4m3fn, float8_e5m2
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def determine_fp8_type(fp8_format: str = "e4m3") -> DType:
    if fp8_format not in ("e4m3", "e5m2"):
        raise ValueError(f'fp8_format is "e4m3" or "e5m2", not {fp8_format!r}')
    return float8_e4m3fn if fp8_format == "e4m3" else float8_e5m2


def determine_torch_fp8_type(fp8_format: str = "e4m3") -> torch.dtype:
    return determine_fp8_type(fp8_format).as_torch()
