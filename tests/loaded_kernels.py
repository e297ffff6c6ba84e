"""What an engine's worker has loaded of Tilewright's, which it may never have imported."""

import gc
import sys


def loaded_kernels():
    gc.unfreeze()  # the engines hide what their start has made
    kernel_type = getattr(sys.modules.get("tilewright._runtime.kernel"), "Kernel", None)
    return sorted(repr(x) for x in gc.get_objects() if type(x) is kernel_type and x._functions)
