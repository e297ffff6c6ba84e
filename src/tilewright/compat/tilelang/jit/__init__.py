"""In TileLang, `jit` is a package as well as the decorator."""

import sys
from types import ModuleType

from tilewright.compat._hooks.drop_in import not_offered
from tilewright.language._jit import compile, jit, par_compile
from tilewright.language._jit_kernel import JITKernel

__all__ = ["JITKernel", "compile", "jit", "par_compile"]
__getattr__ = not_offered(__name__)


class _Decorator(ModuleType):
    """An import of this package puts it in place of `tilelang.jit`."""

    __call__ = staticmethod(jit)


sys.modules[__name__].__class__ = _Decorator
