"""Attaching to an engine whose version we may not have met."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

logger = logging.getLogger("tilewright")


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


@contextmanager
def optional(part: str) -> Iterator[None]:
    """If the block fails, that costs a warning. So it must change the engine last, when nothing more can fail."""
    try:
        yield
    except Exception as error:
        logger.debug("attaching %s failed", part, exc_info=True)
        warn_once(f"Tilewright leaves {part} to the engine: {type(error).__name__}: {error}")


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Calls of `owner.name` become `around(original, *arguments)`. Wrapping twice alike is wrapping once."""
    original = getattr(owner, name)
    if not callable(original):  # vLLM's platforms answer None to any name
        raise AttributeError(f"{type(owner).__name__} has no function {name}")
    if getattr(original, "_tilewright_around", None) is around:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapped)["_tilewright_around"] = around
    setattr(owner, name, wrapped)


def require(owner: Any, *names: str) -> None:
    """An override of a name that the engine has dropped would never be called."""
    for name in names:
        getattr(owner, name)
