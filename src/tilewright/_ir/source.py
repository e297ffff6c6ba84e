"""Source positions, and the errors that point at them."""

from __future__ import annotations

import linecache
from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A line of a kernel, and the line that called it if it lies in a helper."""

    file: str
    line: int
    caller: Site | None = None

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        here = f'  File "{self.file}", line {self.line}' + (f"\n    {text}" if text else "")
        return f"{self.caller}\n{here}" if self.caller else here


class KernelError(Exception):
    """A mistake in a kernel, with the author's line."""

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message, site)
        self.message = message
        self.site = site

    def __str__(self) -> str:
        return f"{self.message}\n{self.site}" if self.site else self.message


class SimulationError(KernelError):
    """A fault that the simulator found: `kind` says which, and `earlier` is the other line of a conflict."""

    def __init__(self, kind: str, message: str, site: Site | None = None, earlier: Site | None = None) -> None:
        super().__init__(message, site)
        self.args = kind, message, site, earlier
        self.kind = kind
        self.earlier = earlier

    def __str__(self) -> str:
        text = f"{self.kind}: {super().__str__()}"
        return f"{text}\nThe earlier one:\n{self.earlier}" if self.earlier else text
