"""The plug-in for SGLang. Until a user asks for Tilewright, it only adds the name of an attention back end."""

import os
from functools import cache
from typing import Any

from tilewright.compat._engines.hooks import optional, wrap
from tilewright.compat._hooks.importing import after_import

BACKEND = "tilewright"  # for --attention-backend

_ASKED_VARIABLE = "TILEWRIGHT_SGLANG_ASKED_BY"  # the process whose option the schedulers that it starts follow
_is_under_run = False


@cache
def register() -> None:
    """The entry point in `sglang.srt.plugins`."""
    with optional(f"--attention-backend {BACKEND}"):
        from sglang.srt.arg_groups.choices import add_attention_backend_choices
        from sglang.srt.server_args import ServerArgs

        wrap(ServerArgs, "resolve_once", _resolve_arguments)
        add_attention_backend_choices([BACKEND])
    after_import("sglang.srt.model_executor.model_runner", _attach)


def enable() -> None:
    """Under `tilewright run`, which must work even where SGLANG_PLUGINS leaves us out."""
    global _is_under_run
    _is_under_run = True
    after_import("sglang.srt.plugins", _register_with_plugins)


def _register_with_plugins() -> None:
    with optional("all layers"):
        from sglang.srt import plugins

        wrap(plugins, "load_plugins", _load_plugins)


def _load_plugins(load: Any) -> None:
    load()
    register()


def _resolve_arguments(resolve: Any, arguments: Any) -> Any:
    """SGLang tests its back ends' names in dozens of places. So it chooses one as usual, and we replace its kernels."""
    if not getattr(arguments, "_resolution_finished", False) and os.environ.get(_ASKED_VARIABLE) == str(os.getpid()):
        del os.environ[_ASKED_VARIABLE]  # that was for an earlier engine
    for option in "attention_backend", "prefill_attention_backend", "decode_attention_backend":
        if getattr(arguments, option, None) == BACKEND:
            setattr(arguments, option, None)
            os.environ[_ASKED_VARIABLE] = str(os.getpid())
    return resolve(arguments)


def _attach() -> None:
    with optional("all layers"):
        from sglang.srt.model_executor.model_runner import ModelRunner

        wrap(ModelRunner, "init_attention_backends", _init_attention_backends)


def _init_attention_backends(initialize: Any, runner: Any, *args: Any, **kwargs: Any) -> Any:
    finish = None
    if _is_under_run or _ASKED_VARIABLE in os.environ:
        with optional("all layers"):
            from tilewright.compat._engines.sglang.runner import take_over

            finish = take_over(runner, wants_all=_is_under_run)
    result = initialize(runner, *args, **kwargs)
    if finish:
        finish()
    return result
