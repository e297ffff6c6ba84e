"""Compiles a kernel again until its PTX holds nothing that ptxas gets wrong."""

from tilewright._compiler.codegen.printer import print_cuda
from tilewright._ir.program import Lowered
from tilewright._runtime import nvrtc
from tilewright._runtime.ptxas_faults import compared_clamp, dropped_negation, stale_index, unwrapped_negation

FAULTS = {
    "dropped negation": dropped_negation.is_at_risk,
    "stale index": stale_index.is_at_risk,
    "unwrapped negation": unwrapped_negation.is_at_risk,
    "compared clamp": compared_clamp.is_at_risk,
}

# ptxas sees through a move, but not through a permutation that leaves each byte in place.
_HIDE = """\
template <class T> __device__ inline T hide(T x) { return x; }
__device__ inline int hide(int x) { int y; asm("prmt.b32 %0, %1, 0, 0x3210;" : "=r"(y) : "r"(x)); return y; }
"""
_HIDDEN_EXTREMA = """\
template <class A, class B> __device__ inline auto hidden_max(A a, B b) { return max(hide(a), hide(b)); }
template <class A, class B> __device__ inline auto hidden_min(A a, B b) { return min(hide(a), hide(b)); }
#define max(...) hidden_max(__VA_ARGS__)
#define min(...) hidden_min(__VA_ARGS__)
"""


def _source(lowered: Lowered, avoided: set[str]) -> str:
    source = print_cuda(
        lowered,
        read_through="hide" if "stale index" in avoided else None,
        narrow_through="hide" if "unwrapped negation" in avoided else None,
    )
    hides_extrema = not avoided.isdisjoint(("dropped negation", "compared clamp"))
    return f"{_HIDE}{_HIDDEN_EXTREMA * hides_extrema}#line 1\n{source}" if avoided else source


def compile_kernel(lowered: Lowered, architecture: str) -> nvrtc.Compiled:
    avoided: set[str] = set()
    while True:
        compiled = nvrtc.compile_cuda(_source(lowered, avoided), architecture)
        risks = {name for name, is_at_risk in FAULTS.items() if is_at_risk(compiled.ptx)}
        if not risks:
            return compiled
        if risks <= avoided:  # NVVM itself made the pattern, such as a maximum of a comparison
            return nvrtc.compile_cuda(print_cuda(lowered), architecture, "--ptxas-options=-O0")
        avoided |= risks
