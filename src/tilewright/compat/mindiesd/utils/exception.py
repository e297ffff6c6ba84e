"""MindIE-SD's error for a bad argument."""

from tilewright.compat._hooks.drop_in import not_offered

__all__ = ["ParametersInvalid"]


class ParametersInvalid(Exception):
    def __init__(self, message: str = "") -> None:
        super().__init__(message)

    def __str__(self) -> str:
        return f"[MIE06E000001] Parameters invalid. {self.args[0]}"


__getattr__ = not_offered(__name__)
