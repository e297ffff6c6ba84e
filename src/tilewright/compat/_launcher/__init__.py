"""What each Python process under `tilewright run` does at its start. None of it imports PyTorch."""

import json
import os
from importlib import import_module

from tilewright.compat import install
from tilewright.compat._hooks.importing import after_import, provide

OPTIONS_VARIABLE = "TILEWRIGHT_RUN"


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
    install(*options["only"])


def _map_devices(simulate: bool, npu: bool) -> None:
    from tilewright.compat._launcher.devices import map_devices

    map_devices(simulate, npu)
