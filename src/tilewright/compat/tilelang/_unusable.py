"""Names that programs import at their top, and use only on paths that most runs never take."""

from collections.abc import Callable
from typing import Any, NoReturn

from tilewright.compat._hooks.drop_in import NotOffered


def unusable(what: str) -> Callable[..., NoReturn]:
    """It can be imported, and a call raises an error that names `what`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotOffered(what)

    return refuse
