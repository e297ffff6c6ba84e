"""Where new tensors belong."""

import torch

from tilewright._runtime.kernel import device_of
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def get_current_device() -> torch.device:
    return device_of(())
