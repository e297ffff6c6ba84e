"""The plug-in for vLLM. Until a user asks for Tilewright, it only adds the name of an attention back end."""

from functools import cache
from typing import Any

from tilewright.compat._engines.hooks import optional, wrap
from tilewright.compat._hooks.importing import after_import

BACKEND = "TILEWRIGHT"  # for --attention-backend
SETTING = "tilewright"  # in --additional-config

_is_under_run = False


@cache
def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    with optional(f"--attention-backend {BACKEND}"):
        from vllm.v1.attention.backends.registry import register_backend

        register_backend(BACKEND, f"{__name__}.attention.TilewrightBackend")
    after_import("vllm.v1.worker.gpu_worker", _attach)


def enable() -> None:
    """Under `tilewright run`, which must work even where VLLM_PLUGINS leaves us out."""
    global _is_under_run
    _is_under_run = True
    after_import("vllm.plugins", _register_with_plugins)


def _register_with_plugins() -> None:
    with optional("all layers"):
        from vllm import plugins

        wrap(plugins, "load_general_plugins", _load_plugins)


def _load_plugins(load: Any) -> None:
    load()
    register()


def _attach() -> None:
    with optional("all layers"):
        from vllm.v1.worker.gpu_worker import Worker

        wrap(Worker, "load_model", _load_model)


def _load_model(load: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
    finish = None
    with optional("all layers"):
        settings, attention = worker.vllm_config.additional_config, worker.vllm_config.attention_config
        wants_all = bool(settings.get(SETTING, _is_under_run)) if isinstance(settings, dict) else _is_under_run
        chosen = attention.backend, *getattr(attention, "backend_per_kind", {}).values()
        if wants_all or any(backend is not None and backend.name == BACKEND for backend in chosen):
            from tilewright.compat._engines.vllm.worker import take_over

            finish = take_over(worker, wants_all)
    result = load(worker, *args, **kwargs)
    if finish:
        finish()
    return result
