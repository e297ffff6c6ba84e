"""TileLang brings its own `tvm`, which programs import after it. Ours answers only where no other does."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from tilewright.compat._hooks.importing import SearchPath, spec_of_alias

_OURS = "tilewright.compat.tilelang."
_MODULES = "tvm.ir", "tvm.testing", "tvm.tirx", "tvm.tirx.stmt_functor"


class TvmFinder:
    def find_spec(self, name: str, path: SearchPath, target: ModuleType | None = None) -> ModuleSpec | None:
        stands_in = getattr(sys.modules.get("tilelang"), "__name__", "") == _OURS[:-1]
        if name != "tvm" or not stands_in:
            return None
        return spec_of_alias(name, _load)


def _load() -> ModuleType:
    sys.modules.update({name: importlib.import_module(_OURS + name) for name in _MODULES})
    return importlib.import_module(_OURS + "tvm")
