"""The one mark that programs take from TVM's tests."""

from typing import Any

from tilewright.compat._hooks.drop_in import not_offered

__getattr__ = not_offered(__name__)


def requires_package(*names: str) -> Any:
    from tilewright.compat.tilelang import testing  # it needs pytest

    return testing.requires_package(*names)
