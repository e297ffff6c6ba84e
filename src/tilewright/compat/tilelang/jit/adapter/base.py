"""SGLang patches this class as it is imported, against a fault that we do not have. No launch goes through it."""

from typing import Any

from tilewright.compat._hooks.drop_in import NotOffered, not_offered

__getattr__ = not_offered(__name__)


class BaseKernelAdapter:
    def _legalize_result_idx(self, result_idx: Any) -> Any:
        raise NotOffered("a kernel adapter of one's own")
