"""What each Python process under `tilewright run` does at its start. None of it imports PyTorch."""

import json
import os
from importlib import import_module

from tilewright.compat import install
from tilewright.compat._hooks.importing import after_import, provide
from tilewright.compat._hooks.overlay import spare

OPTIONS_VARIABLE = "TILEWRIGHT_RUN"
ENGINES = "vllm", "sglang"  # which have plug-ins


def start() -> None:
    if OPTIONS_VARIABLE not in os.environ:
        return
    options = json.loads(os.environ[OPTIONS_VARIABLE])
    if options["report"]:
        from tilewright.compat._launcher.report import report_at_exit

        report_at_exit()
    if options["simulate"] or options["npu"]:
        after_import("torch", lambda: _map_devices(options["simulate"], options["npu"]))
    if options["npu"]:
        provide("torch_npu", lambda: import_module(f"{__name__}.torch_npu"))
    _switch_over(options["only"])


def _switch_over(only: list[str]) -> None:
    libraries = [name for name in only if name not in ENGINES]
    for engine in ENGINES:
        if not only or engine in only:
            import_module(f"tilewright.compat._engines.{engine}").enable()
            spare(engine)  # what its plug-in declines must not reach us by a drop-in, with no kernel ready
    if libraries or not only:
        install(*libraries)


def _map_devices(simulate: bool, npu: bool) -> None:
    from tilewright.compat._launcher.devices import map_devices

    map_devices(simulate, npu)
