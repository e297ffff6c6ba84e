"""Lets whoever traces Python code see the values that it makes. Outside a trace they pass unchanged."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Tracer:
    def read(self, value: Any) -> Any:
        """Python evaluates an element or a variable now."""
        return value

    def computed(self, value: Any) -> Any:
        """Python has applied an operator or a function."""
        return value


NO_TRACER = Tracer()


class _Active(threading.local):
    tracer = NO_TRACER


active = _Active()


@contextmanager
def traced_by(tracer: Tracer) -> Iterator[None]:
    outer, active.tracer = active.tracer, tracer
    try:
        yield
    finally:
        active.tracer = outer
