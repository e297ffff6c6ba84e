"""Python imports this file at its start, because `tilewright run` puts this folder first on PYTHONPATH."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_hidden_sitecustomize() -> None:
    """The environment may have a file of this name too."""
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec(__name__, [path for path in sys.path if os.path.abspath(path) != here])
    if spec and spec.loader:
        module = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    try:
        from tilewright.compat._launcher import start
    except ImportError:
        print(f"tilewright run: {sys.executable} has no Tilewright installed, so it runs unchanged", file=sys.stderr)
    else:
        start()


try:
    _run_hidden_sitecustomize()
finally:
    _start()
