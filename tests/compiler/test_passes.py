"""Every pass's output can be read, and the verifier notices what a faulty pass would leave."""

import re
from dataclasses import replace

import pytest
from programs import ROOT

import tilewright as tw
import tilewright.language as T
from tilewright._compiler import passes
from tilewright._ir import arith
from tilewright._ir.statements import Break, Fill, For, Let, Write, walk
from tilewright._ir.verifier import InvalidIR


@T.prim_func
def gram(X: T.Tensor((64, 256), "float16"), Out: T.Tensor((64, 64)), scale: T.float32):
    with T.Kernel(1):
        tile, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
        T.clear(acc)
        for k in T.Pipelined(4, num_stages=2):
            T.copy(X[:, 64 * k : 64 * k + 64], tile)
            T.gemm(tile, tile, acc, transpose_B=True)
        factor = scale * 2
        for i, j in T.Parallel(64, 64):
            Out[i, j] = acc[i, j] * factor if i != j else 0


TRACED = """\
kernel gram(X: float16[64, 256], Out: float32[64, 64], scale: float32), grid=(1), threads=128:
  fragment acc: float32[64, 64]
  shared tile: float16[64, 64], swizzle=128
  Fill(target=acc, value=0.0)
  for k in range(0, 4, 1, stages=2):
    Copy(source=X[:+64, 64 * k:+64], target=tile)
    Gemm(a=tile, b=tile, c=acc, transpose_a=False, transpose_b=True, accumulate=True)
  let factor: float32 = scale * 2.0
  for i, j in parallel(64, 64):
    Out[i, j] = (acc[i, j] * factor) if (i != j) else 0.0
"""


def test_each_pass_shows_what_it_did():
    kernel = tw.compile(gram)
    texts = {step.name: kernel.get_ir(step.name) for step in passes.PASSES}
    assert texts["trace"] == TRACED and texts["lower_to_threads"] == kernel.get_ir()
    for words, first in ("Wgmma(", "select_mma"), ("TmaCopy(", "pipeline_loops"), ("TmaLoad<", "lower_to_threads"):
        assert next(name for name, text in texts.items() if words in text) == first
    assert "acc: float32[64, 64], threads(4:2@1 8:1@0 4:16@0) registers(2:1@1 2:8@0 8:8@1)" in texts["infer_layouts"]
    assert "MmaSync(" in kernel.get_ir("select_mma", "sm_80")
    with pytest.raises(ValueError, match=r"trace, .*rasterize"):
        kernel.get_ir("optimize")


def test_the_docs_list_the_passes_in_order():
    section = (ROOT / "docs/architecture.md").read_text().split("## The passes")[1].split("\n## ")[0]
    assert re.findall(r"^\|[^|]*\| `(\w+)` \|", section, re.M) == [step.name for step in passes.PASSES]


def first(kind, program):
    return next(stmt for stmt in walk(program.body) if isinstance(stmt, kind))


FAULTS = {
    "`factor` is used where it is not defined": lambda p: p.body.remove(first(Let, p)),
    "`factor` is defined twice": lambda p: p.body.append(replace(first(Let, p))),
    "is float32, but gets int32": lambda p: setattr(first(Let, p), "value", arith.lift(1)),
    "one Fill stands in two places": lambda p: first(For, p).body.append(first(Fill, p)),
    "a Break has no loop to leave": lambda p: p.body.append(Break()),
    "a Write does not belong": lambda p: p.body.append(Write(None, arith.lift(0), arith.lift(0))),
}


@pytest.mark.parametrize("words", FAULTS)
def test_the_verifier_names_the_faulty_pass(monkeypatch, words):
    monkeypatch.setattr(passes, "PASSES", (passes.Pass("faulty", lambda c: FAULTS[words](c.program)), *passes.PASSES))
    with pytest.raises(InvalidIR, match=f"after faulty: .*{words}"):
        tw.compile(gram)
