"""The one mark that programs take from TVM's tests."""

import importlib.util
from typing import Any

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def requires_package(*names: str) -> Any:
    import pytest

    missing = [name for name in names if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
