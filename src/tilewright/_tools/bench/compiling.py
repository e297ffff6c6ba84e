"""`tilewright bench compile`: the tutorial's GEMM from source to cubin, here and in TileLang. It needs no GPU."""

import importlib.util
import inspect
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tilewright._runtime.cache import CACHE_VARIABLE
from tilewright._tools.examples import example
from tilewright.compat._launcher import OPTIONS_VARIABLE

_ROUNDS = 3
_PROGRAM = """\
import time
import torch
import {library} as tw
import {library}.language as T

{kernel}
start = time.perf_counter()
kernel = matmul.compile(M=4096, N=4096, K=4096, block_m=128, block_n=256)
{finish}
print(time.perf_counter() - start)
"""


def seconds_to_compile(library: str) -> float:
    """In a new process with empty caches, after its imports."""
    kernel = inspect.getsource(example("3_gemm")["matmul"]).replace(
        "jit", 'jit(target={"kind": "cuda", "arch": "sm_90a"})'
    )
    finish = "kernel.get_resources()" if library == "tilewright" else ""  # we put off NVRTC until something needs it
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "gemm.py")).write_text(_PROGRAM.format(library=library, kernel=kernel, finish=finish))
        caches = dict.fromkeys((CACHE_VARIABLE, "TILELANG_CACHE_DIR"), f"{folder}/cache")
        ended = subprocess.run([sys.executable, script], env=os.environ | caches, capture_output=True, text=True)
    if ended.returncode:
        raise ValueError(f"{library} cannot compile the GEMM: {ended.stderr.strip().rpartition(os.linesep)[2]}")
    return float(ended.stdout.split()[-1])


def report() -> str:
    """The medians of some rounds in which the two take turns."""
    if OPTIONS_VARIABLE in os.environ:
        raise ValueError("bench cannot run under `tilewright run`, where the name `tilelang` leads to our own compiler")
    libraries = ["tilewright", "tilelang"] if importlib.util.find_spec("tilelang") else ["tilewright"]
    rounds = [[seconds_to_compile(library) for library in libraries] for _ in range(_ROUNDS)]
    ours, *theirs = map(statistics.median, zip(*rounds, strict=True))
    text = f"The tutorial's GEMM, from source to cubin with an empty cache: {ours:.2f} s."
    if not theirs:
        return f"{text} TileLang is left out. To add it: pip install 'tilelang[nvcc]'"
    return f"{text} TileLang takes {theirs[0]:.2f} s, {theirs[0] / ours:.1f} times as long."
