"""The tutorials run and check themselves, and those that `tilewright bench` times compile cleanly."""

import re
import runpy

import pytest
from programs import ROOT

import tilewright as tw
import tilewright.language as T
from tilewright._tools.bench import compiling

TUTORIALS = {path.stem: str(path) for path in sorted(ROOT.glob("examples/[0-9]_*.py"))}
TIMED = {
    "softmax": ("2_softmax", {"M": 4096, "N": 8192}),
    "rms_norm": ("2_softmax", {"M": 4096, "N": 8192}),
    "matmul": ("3_gemm", {"M": 4096, "N": 4096, "K": 4096}),
    "attention": ("4_flash_attention", {"batch": 4, "seqlen": 4096, "heads": 16, "head_dim": 128, "causal": True}),
}


@pytest.mark.parametrize("name", TUTORIALS)
def test_a_tutorial_checks_itself(name, capsys):
    runpy.run_path(TUTORIALS[name], run_name="__main__")
    assert " right on " in capsys.readouterr().out


@pytest.mark.nvrtc
@pytest.mark.parametrize("name", TIMED)
def test_a_timed_kernel_compiles_cleanly(name):
    tutorial, sizes = TIMED[name]
    kernel = runpy.run_path(TUTORIALS[tutorial])[name].compile(**sizes)
    resources = kernel.get_resources()
    assert (resources["spilled_bytes"], resources["slowdowns"]) == (0, [])


def test_the_scheduled_tutorial_needs_its_wait(tmp_path):
    source = (ROOT / "examples/5_scheduled_gemm.py").read_text().replace("on_hopper else", "False else")
    (broken := tmp_path / "broken.py").write_text(source.replace("T.wait_wgmma(1)", "pass"))
    with pytest.raises(tw.SimulationError, match="race"):
        runpy.run_path(str(broken), run_name="__main__")


@pytest.mark.nvrtc
@pytest.mark.slow
def test_a_compilation_is_timed():
    assert 0.01 < compiling.seconds_to_compile("tilewright") < 60


def test_the_reference_has_every_name():
    quoted = " ".join(re.findall(r"`([^`\n]+)`", (ROOT / "docs/language.md").read_text()))
    assert {name for name in dir(T) if name[0] != "_"} - set(re.findall(r"\w+", quoted)) == set()
