"""What the driver knows of the GPU."""

import torch

from tilewright._runtime.simulation import Simulation, active_simulation
from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def get_num_sms(device_id: int = 0) -> int:
    if (simulation := active_simulation()) or not torch.cuda.is_available():
        return (simulation or Simulation()).sms
    return torch.cuda.get_device_properties(device_id).multi_processor_count
