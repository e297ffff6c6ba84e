"""Changes to the generated CUDA, which the simulator could not follow."""

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.compat.tilelang._unusable import unusable

__getattr__ = not_offered(__name__)

register_cuda_postproc_callback = unusable("a callback that edits the generated CUDA")
