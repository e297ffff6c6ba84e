"""The error that a library function raises for a bad argument."""


class ArgumentError(RuntimeError, ValueError):
    """An argument has the wrong type, shape, stride or device.

    PyTorch and the libraries that we stand in for raise RuntimeError for this, and Python code expects ValueError,
    so it is both. `problem` continues the sentence that `argument` starts: ("b", "must be 2-D, not 3-D").
    """

    def __init__(self, argument: str, problem: str) -> None:
        super().__init__(argument, problem)
        self.argument = argument
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.argument} {self.problem}"
