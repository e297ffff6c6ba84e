"""Compiles CUDA C++ with NVRTC, which needs no GPU."""

import re
from functools import cache
from typing import Any, NamedTuple

import torch  # noqa: F401  (first, so that the NVRTC that PyTorch ships is the one that loads)


class Report(NamedTuple):
    """What ptxas said about a kernel."""

    log: str

    @property
    def registers(self) -> int:
        found = re.search(r"Used (\d+) registers", self.log)
        return int(found[1]) if found else 0

    @property
    def spilled_bytes(self) -> int:
        return sum(map(int, re.findall(r"(\d+) bytes spill stores", self.log)))

    @property
    def slowdowns(self) -> list[str]:
        """Its notes on serialised `wgmma`s and ignored register budgets, which are otherwise silent."""
        return [line for line in self.log.splitlines() if re.search(r"\bC75\d\d\b", line)]


class CompileError(RuntimeError):
    """NVRTC refused the source. The argument is its log."""


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        message = 'compiling for a GPU needs NVRTC, on Linux: pip install cuda-bindings "cuda-toolkit[nvrtc]"'
        raise RuntimeError(message) from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0] != 0:
        raise RuntimeError(f"NVRTC failed with {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def version() -> tuple[int, int]:
    return _checked(_library().nvrtcVersion())


def options(architecture: str) -> list[str]:
    # NVRTC's own cache can drop ptxas's log.
    own_cache = ["--no-cache"] * (version() >= (12, 9))
    return [f"-arch={architecture}", "-std=c++17", "--ptxas-options=-v", "--diag-suppress=177,550", *own_cache]


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    report: Report


def compile_cuda(source: str, architecture: str, *more_options: str) -> Compiled:
    nvrtc, flags = _library(), [*options(architecture), *more_options]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))

    def fetch(what: str) -> bytes:
        data = bytearray(_checked(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != 0:
            raise CompileError(log)
        return Compiled(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), Report(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
