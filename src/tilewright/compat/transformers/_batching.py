"""Admits our attention to continuous batching, which has no extension point and goes by the word "flash" in a name.

Ours takes what FlashAttention takes there: packed sequences with no mask, and block tables for decoding.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from tilewright.compat.transformers._attention import attention


def admit() -> None:
    """Three functions get another answer for our name, and stay as they are for any other."""
    try:
        from transformers.generation.continuous_batching import continuous_api, initialization
    except ImportError:
        return
    manager = continuous_api.ContinuousBatchingManager
    answers: list[tuple[Any, str, Callable[..., Any], Any]] = [
        (manager, "switch_to_cb_friendly_attn", lambda _, model, *rest, **options: _name(model.config), None),
        (initialization, "is_flash_attention_requested", lambda config=None, *rest, **options: _name(config), True),
        (initialization, "lazy_import_flash_attention", lambda name, *rest, **options: name, ((attention,) * 3,)),
    ]
    if all(hasattr(owner, function) for owner, function, _, _ in answers):  # an older release refuses the name
        for owner, function, name_in, answer in answers:
            setattr(owner, function, _answering(getattr(owner, function), name_in, answer))


def _name(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def _answering(original: Callable[..., Any], name_in: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    @wraps(original)
    def function(*arguments: Any, **options: Any) -> Any:
        return answer if name_in(*arguments, **options) == "tilewright" else original(*arguments, **options)

    return function
