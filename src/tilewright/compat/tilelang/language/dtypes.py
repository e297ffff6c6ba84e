"""The types, under their own module's name."""

import torch

from tilewright import language as _T
from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language import dtype as dtype

__getattr__ = not_offered(__name__)

_TYPES = {name: kind for name, kind in vars(_T).items() if isinstance(kind, _T.DType)}
vars().update(_TYPES)
_TORCH_DTYPE_TO_STR = {getattr(torch, kind): str(kind) for kind in _TYPES.values() if hasattr(torch, kind)}
