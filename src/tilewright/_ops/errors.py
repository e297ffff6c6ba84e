"""The error that a library function raises for a bad argument."""

from collections.abc import Mapping


class ArgumentError(RuntimeError, ValueError):
    """An argument has the wrong type, shape, stride or device.

    PyTorch and the libraries that we stand in for raise RuntimeError for this, and Python code expects ValueError,
    so it is both. `problem` continues the sentence that `argument` starts: ("b", "must be 2-D, not 3-D").
    """

    # No `__init__`: `torch.compile` cannot trace one in an exception, and the drop-ins raise and catch this.
    @property
    def argument(self) -> str:
        return self.args[0]

    @property
    def problem(self) -> str:
        return self.args[1]

    def __str__(self) -> str:
        return f"{self.argument} {self.problem}"


def renamed(error: ArgumentError, names: Mapping[str, str]) -> ArgumentError:
    """The error with its argument as a drop-in's caller knows it: `names` maps our names to theirs."""
    return ArgumentError(names.get(error.argument, error.argument), error.problem)
