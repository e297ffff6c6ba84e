"""The commands `fmha` and `fmhca`."""

import re
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from sampling import slow

import tilewright as tw
from tilewright._tools import testbed
from tilewright._tools.fmha import problem
from tilewright._tools.fmha.check import check
from tilewright._tools.fmha.flags import SECTIONS, parse
from tilewright._tools.fmha.lists import GRIDS, file_rows, grid_rows
from tilewright._tools.fmha.problem import Problem

TYPES = "-fp16", "-bf16", "-e4m3", "-int8"
SMALL = "-b 2 -h 2 -s 150 -min-s 1"
CPU = torch.device("cpu")


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setattr(testbed, "hopper", lambda: None)


@pytest.fixture
def fmha(tilewright, device, monkeypatch):
    """Runs a command line in the simulator, and again on the GPU where there is one."""
    monkeypatch.setattr(testbed, "hopper", lambda: device if device.type == "cuda" else None)
    return lambda flags, program="fmha": tilewright(program, *flags.split())


def case_of(flags, program="fmha"):
    return parse(program, flags.split())


def break_kernels(monkeypatch, change):
    """`change` takes the options of each call to a kernel, and returns those that the kernel gets."""
    for module, name in (tw, "attention"), (problem, "Int8Attention"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *tensors, real=real, **options: real(*tensors, **change(options)))


FLAGS = [
    "-fp16 -causal-mask -mqa -pad-s",
    "-fp16 -h 4 -grouped-query-attention 2.0 -chunked-attention-size 32 -use-attention-sinks",
    "-e4m3 -scale-softmax 2",
    "-int8 -il",
    "-int8 -h 4 -gqa 2 -pad-s -chunked-attention-size 50",
    "-int8 -v1 -alibi -sliding-window-size 40",
]
MORE_FLAGS = [
    "-fp16 -v1 -softcapping-scale-bmm1 3 -save-softmax",
    "-fp16 -h 3 -alibi -sliding-window-size 40",
    "-fp16 -contiguous-q-kv -s-q 70 -causal-mask",
    "-fp16 -separate-q-k-v -custom-mask",
    "-bf16 -paged-kv -d 40 -dv 32",
    "-e4m3 -bf16-output -causal-mask",
]


@pytest.mark.parametrize("flags", MORE_FLAGS)
def test_flags_become_the_right_options(simulated, tilewright, monkeypatch, flags):
    """On the plain form of attention, which needs no kernel traced."""
    monkeypatch.setattr(testbed.Testbed, "kernels", lambda self: nullcontext())
    ended = tilewright("fmha", *SMALL.split(), *flags.split())
    assert ended.status == 0 and "Checks........: SUCCESS" in ended.out, ended


@pytest.mark.parametrize("flags", [*FLAGS, *map(slow, MORE_FLAGS)])
def test_flags_run_on_our_kernels_and_pass(fmha, flags):
    ended = fmha(f"{SMALL} {flags}")
    assert ended.status == 0, ended
    assert "Checks........: SUCCESS" in ended.out


@pytest.mark.parametrize("scale", [0.25, slow(-0.3)])
def test_int8_on_scores_whose_maximum_differs_much_among_blocks(fmha, scale):
    assert fmha(f"-int8 -b 1 -h 1 -s 400 -s-q 128 -pad-s -range-q 40 -range-k 40 -scale-bmm1 {scale}").status == 0


@pytest.mark.parametrize("flags", ["-fp16", "-int8 -pad-s"])
def test_cross_attention(fmha, flags):
    assert fmha(f"-b 2 -h 1 -s-q 100 {flags}", "fmhca").status == 0


def test_the_output_of_verbosity_zero(simulated, tilewright):
    with tw.simulate() as simulation:
        Problem(case_of("-int8 -b 1 -h 1 -s 8"), CPU).launcher()()
    assert simulation.launches == ["int8_attention"]
    note, settings, checks, elapsed = tilewright("fmha", "-int8", "-b", 1, "-h", 1, "-s", 8, "-v", 0).out.splitlines()
    assert "simulator" in note and "s=8" in settings and checks == "Checks........: SUCCESS"
    assert re.fullmatch(r"Elapsed \.{6}: [\d.]+ us \([\d.]+x\), [\d.]+ Tflop/s, [\d.]+ GB/s", elapsed)


@pytest.mark.parametrize("dtype", TYPES)
def test_zeros_are_caught(fmha, monkeypatch, dtype):
    monkeypatch.setattr(Problem, "launcher", lambda self: lambda: self.out.fill_(0))
    ended = fmha(f"{dtype} -b 1 -h 1 -s 512")
    assert ended.status == 1 and "Checks........: FAILED" in ended.out


@pytest.mark.parametrize("dtype", TYPES)
def test_a_dropped_key_block_is_caught(fmha, monkeypatch, dtype):
    assert fmha(flags := f"{dtype} -b 1 -h 1 -s 512 -s-q 128 -pad-s").status == 0
    break_kernels(monkeypatch, lambda options: options | {"k_lengths": options["k_lengths"] - 64})
    assert fmha(flags).status == 1


@pytest.mark.parametrize("dtype", TYPES)
def test_a_mask_shifted_by_one_key_is_caught(fmha, monkeypatch, dtype):
    assert fmha(flags := f"{dtype} -b 1 -h 1 -s 256 -causal-mask").status == 0
    break_kernels(monkeypatch, lambda options: options | {"causal": False, "window": (256, 1)})
    assert fmha(flags).status == 1


def test_the_norm_catches_what_the_rule_for_elements_lets_pass():
    zeros = Problem(case_of("-b 1 -h 1 -s 32768 -s-q 16 -epsilon 0.02"), CPU)
    zeros.out.zero_()
    verdict = check(zeros)
    assert verdict.statistics.startswith("0 of 1024 beyond")
    assert [fault[:8] for fault in verdict.faults] == ["L2 error"]


@pytest.mark.parametrize(
    ("flags", "spoil", "fault"),
    [
        ("-int8", lambda x: x.out[5, 0, 3].add_(1), "1 of"),
        ("-fp16 -epsilon 1", lambda x: x.out[5, 0, 3].fill_(torch.inf), "not finite"),
        ("-fp16", lambda x: x.out[5, 0, 3].fill_(torch.nan), "not finite"),
        ("-fp16 -pad-s -fix-s -min-s 20", lambda x: x.out[0, 39, 0, 0].fill_(1), "padding"),
        ("-fp16 -save-softmax", lambda x: x.lse[0, 7].add_(0.1), "saved softmax"),
    ],
)
def test_one_wrong_element_is_caught(flags, spoil, fault):
    run = Problem(case_of(f"-b 1 -h 1 -s 40 {flags}"), CPU)
    with tw.simulate():
        run.launcher()()
    assert not check(run).faults
    spoil(run)
    assert fault in " ".join(check(run).faults)


@pytest.mark.parametrize("dtype", TYPES)
def test_a_kernel_that_writes_nothing_fails_unless_checks_are_skipped(simulated, tilewright, monkeypatch, dtype):
    monkeypatch.setattr(Problem, "launcher", lambda self: lambda: None)
    words = "fmha", dtype, "-b", 1, "-h", 1, "-s", 4
    assert tilewright(*words).status == 1
    skipped = tilewright(*words, "-skip-checks")
    assert skipped.status == 0 and "Checks........: DISABLED" in skipped.out


@pytest.mark.parametrize(
    ("flags", "name", "strides", "offset"),
    [
        ("", "k", (3 * 4 * 64, 3 * 64, 1), 64),
        ("-gqa 2", "v", (8 * 64, 64, 1), 6 * 64),
        ("-pad-s", "v", (10 * 768, 768, 192, 1), 128),
        ("-v1", "q", (768, 3 * 768, 192, 1), 0),
        ("-v1", "out", (256, 3 * 256, 64, 1), 0),
        ("-int8 -il", "k", (32, 2 * 30 * 32, 30 * 32, 1), 4 * 2 * 30 * 32),
        ("-contiguous-q-kv", "v", (4 * 2 * 64, 2 * 64, 1), 64),
    ],
)
def test_layouts(flags, name, strides, offset):
    tensor = getattr(Problem(case_of(f"-b 3 -h 4 -s 10 {flags}"), CPU), name)
    assert (tensor.stride(), tensor.storage_offset()) == (strides, offset)


def test_data_is_the_same_on_every_run():
    one, other = (Problem(case_of(SMALL), CPU) for _ in range(2))
    assert one.k_lengths == other.k_lengths and torch.equal(one.v, other.v)
    assert one.k.unique().tolist() == [-1, 0, 1]
    assert one.v.unique().tolist() == [-0.25, -0.125, 0, 0.125, 0.25]


def test_defaults_and_lengths():
    case = case_of("")
    assert (case.b, case.h, case.d, case.dv, case.s, case.dtype, case.epsilon) == (128, 16, 64, 64, 384, "fp16", 0.015)
    assert [case_of(f"-int8 -s {s}").scale_softmax for s in (128, 1024)] == [512, 1024]
    assert case_of("-scale-bmm2 3 -scale-softmax 2").out_scale == 1
    assert set(case_of("-s 5 -min-s 2").lengths()[1]) == {2, 3, 4, 5}
    assert set(case_of("-s 5 -min-s 2 -fix-s").lengths()[1]) == {2}
    assert case_of("-b 1", "fmhca").lengths() == ([4096], [77])
    assert case_of("-b 1 -min-s 50", "fmhca").lengths() == ([50], [50])
    assert not case_of("-s 64 -sliding-window-size 64").causal
    assert case_of("-h 3").slopes() == [2**-4, 2**-8, 2**-2]
    assert case_of("-use-tma -force-non-tiled -ignore-b1opt -fp16-fp32") == case


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fmha -bogus", "unknown flag '-bogus'"),
        ("fmha -b 1 -s", "-s needs a value"),
        ("fmha -s many", "-s takes an integer from 1 to 16,777,216, not 'many'"),
        *((f"fmha -s {size}", f"16,777,216, not '{size}'") for size in ("1,024", "1e3", "4k", "2.5", "4.000", "0x10")),
        ("fmha -d 513", "from 1 to 512"),
        ("fmha -epsilon nan", "-epsilon takes a number"),
        ("fmha -gqa 3", "-gqa 3 must divide -h 16"),
        ("fmha -sage-block-q 64", "-sage-block-q is not offered"),
        ("fmha -il", "-il needs -int8"),
        ("fmha -int8 -paged-kv", "-paged-kv is not offered with -int8"),
        ("fmha -b 1000000 -s 1000000", "the limit is"),
        ("fmha", "the limit is 2,147,483,648"),
        ("fmha --grid every", "choose from base"),
        ("fmha --cases", "--cases needs a value"),
        ("fmha --cases no/such.txt", "cannot read no/such.txt"),
        ("fmhca -causal-mask", "-causal-mask is a flag of fmha, not of fmhca"),
    ],
)
def test_refusals(simulated, tilewright, line, message):
    ended = tilewright(*line.split())
    assert (ended.status, ended.out) == (255, "")
    assert message in ended.err


def test_the_help_and_the_manual_name_every_flag(tilewright):
    helps = tilewright("fmha", "--help").out + tilewright("fmhca", "--help").out
    manual = (Path(__file__).parents[2] / "docs/tools.md").read_text()
    names = {name for flags in SECTIONS.values() for flag in flags for name in flag.names.split()}
    for text in helps, manual:
        assert names <= set(re.findall(r"-[\w-]+", text))


def test_the_grids():
    sizes = {name: len({case_of(row.flags, row.program) for row in grid_rows(name)}) for name in GRIDS}
    assert sizes == {
        "base": 2 * 2 * 14 * 9, "variants": 2 * 3 * 2 * 3 * 2, "int8": 2 * 8 * 3, "interleaved": 2 * 4 * 2 * 2,
        "e4m3": 2 * 4, "ragged": 2, "bench": 5 * 4, "diffusion": 4 * 5, "cross": 3 * 3 * 2,
    }  # fmt: skip
    assert len(grid_rows("base")) == 8 * sizes["base"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in ("base", "bench"))) for x in GRIDS])
def test_each_grid_passes(tilewright, name):
    ended = tilewright("fmha", "--grid", name)
    assert ended.status == 0, ended.out


def test_a_list_reports_each_failure_and_goes_on(fmha, monkeypatch, tmp_path):
    def fail_on_causal(options):
        if options["causal"]:
            raise RuntimeError("no such kernel\nwith details")
        return options

    break_kernels(monkeypatch, fail_on_causal)
    lines = "# a note", "-s 8", "bin/fmha.exe -s 8 -use-tma", "-s 8 -causal-mask", "", "-bogus", "fmhca -s-q 9 # cross"
    (tmp_path / "list.txt").write_text("\r\n".join(lines), encoding="utf-16")
    ended = fmha(f"--cases {tmp_path / 'list.txt'} -b 1 -h 1")
    assert ended.status == 1
    *_, refused, failed, summary = ended.out.splitlines()
    assert refused.startswith("REFUSED line 6: fmha -bogus: unknown flag")
    assert failed == "FAILED line 4: fmha -s 8 -causal-mask: RuntimeError: no such kernel"
    assert re.fullmatch(r"5 cases \(3 distinct\) on .*: 3 passed, 1 failed, 1 refused", summary)


def test_the_dry_run_of_the_harness_is_a_list(tmp_path):
    (path := tmp_path / "dry.txt").write_text(
        "==== test session starts ====\n"
        'test_fmha.py::test_a[fp16] Full prompt: "bin/fmha.exe -v 0 -s 32 -gqa 2.0 "\n'
        '\x1b[32m.\x1b[0mFull prompt: "bin/fmhca.exe -v 0"\n'
        "==== 2 passed ====\n"
    )
    assert file_rows(path, "fmha") == [("line 2", "fmha", "-v 0 -s 32 -gqa 2.0"), ("line 3", "fmhca", "-v 0")]


def test_links_are_programs(tilewright, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tw.__file__).parents[1]))
    for _ in range(2):
        assert tilewright("fmha", "--link", tmp_path / "bin").status == 0
    for program in "fmha", "fmhca":
        ended = subprocess.run([tmp_path / f"bin/{program}.exe", "-bogus"], capture_output=True, text=True)
        assert ended.returncode == 255 and ended.stderr.startswith(f"{program}: unknown flag")


def test_links_do_not_replace_the_real_programs(tilewright, tmp_path):
    (real := tmp_path / "fmhca.exe").write_bytes(b"\x7fELF")
    ended = tilewright("fmha", "--link", tmp_path)
    assert ended.status == 255 and "is not ours" in ended.err
    assert list(tmp_path.iterdir()) == [real] and real.read_bytes() == b"\x7fELF"
