"""The command itself, and `demo`, `info`, `warm` and `cache`."""

import re

import pytest
import torch
from programs import python, start

import tilewright as tw
from tilewright._cli import demo, warm
from tilewright._cli.app import COMMANDS
from tilewright._ops import warmup
from tilewright._runtime import cache, nvrtc


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_a_new_process(*words):
    """This process may hold a kernel in memory already, and would then not write it to the cache."""
    return python("-m", "tilewright", *words).stdout


def test_help_lists_every_command(tilewright):
    listed = tilewright("--help").out
    assert all(re.search(rf"\b{name}\b", listed) for name in COMMANDS)
    assert tilewright("--version") == (0, f"tilewright {tw.__version__}\n", "")
    assert tilewright("wram").status == 2


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_loads_and_has_help(tilewright, name):
    ended = tilewright(name, "--help")
    assert ended.status == 0 and name in ended.out


def test_demo_simulates_and_shows_a_race(tilewright, monkeypatch):
    monkeypatch.setattr(demo, "hopper", lambda: None)
    monkeypatch.setattr(
        demo, "EXAMPLES", {"tw.matmul": demo.EXAMPLES["tw.matmul"]}
    )  # the installed wheel runs them all
    ended = tilewright("demo")
    assert ended.status == 0 and "run in the simulator" in ended.out
    assert len(re.findall(r"e-0\d ok", ended.out)) == 1 and "bf16_gemm" in ended.out
    assert re.search(r"race: .*`rows`.*\n.*racy_kernel.py\", line \d+\n +T\.copy", ended.out)


@pytest.mark.parametrize("name", [name for name, recipe in demo.EXAMPLES.items() if recipe.is_library])
def test_the_demos_kernels_can_be_compiled_ahead(name):
    assert warmup.kernels_for([lambda: demo.EXAMPLES[name].rehearse(torch.device("meta"))])


def test_demo_fails_on_a_wrong_result(tilewright, monkeypatch):
    monkeypatch.setattr(demo, "hopper", lambda: None)
    monkeypatch.setattr(demo, "EXAMPLES", {"tw.matmul": demo.EXAMPLES["tw.matmul"]})
    monkeypatch.setattr(tw, "matmul", lambda a, b: a[:, 1:] @ b[1:])
    ended = tilewright("demo")
    assert ended.status == 1 and "WRONG" in ended.out


@pytest.mark.gpu
def test_demo_on_the_gpu(tilewright):
    ended = tilewright("demo")
    assert ended.status == 0 and len(re.findall(r"\dx +\S+ ok", ended.out)) == 9


def test_info_says_what_is_missing(tilewright, folder, monkeypatch):
    def absent():
        raise RuntimeError("pip install it")

    monkeypatch.setattr(nvrtc, "version", absent)
    ended = tilewright("info")
    assert ended.status == 0 and torch.__version__ in ended.out and "unavailable: pip install it" in ended.out
    assert f"{folder}: 0 kernels" in ended.out and not folder.exists()


def test_warm_takes_lists_and_ranges():
    assert warm.parse(["matmul", "m=1:7:3,64", "m=5", "dtype=FP16", "attention", "causal=true,false"]) == [
        ("matmul", {"m": [1, 4, 7, 64, 5], "dtype": [torch.float16]}),
        ("attention", {"causal": [True, False]}),
    ]


def test_warm_takes_the_defaults_that_its_help_shows(tilewright):
    usages = re.findall(
        r"^ (\w+(?: \w+=\w+)+) *$", re.sub(r" *\n (?=\w+=)", " ", tilewright("warm", "--help").out), re.M
    )
    assert [warm.parse(usage.split())[0][0] for usage in usages] == list(warmup.OPERATORS)


def test_every_operator_of_warm_has_kernels():
    assert [operator for operator, _ in warm.parse([])] == list(warmup.OPERATORS)
    assert all(warmup.kernels_for([operator]) for operator in warmup.OPERATORS.values())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m=5"], "expected an operator"),
        (["matmul", "q=5"], "no parameter 'q'; it takes m, n, k"),
        (["matmul", "m=9:1"], "rising ranges"),
        (["matmul", "m=-1"], "positive sizes"),
        (["matmul", "m=1:2000000000"], "up to a million"),
        (["matmul", "m=1:2000", "n=1:2000"], "over 1,000,000 combinations"),
        (["matmul", "dtype=int4"], "dtype takes bf16"),
        (["sparse_attention", "d=100"], "sparse_attention d=100: q "),
    ],
)
def test_warm_explains_a_bad_request(tilewright, folder, words, message):
    ended = tilewright("warm", *words)
    assert ended.status == 2 and message in ended.err


def test_warm_needs_a_cache_that_it_can_write(tilewright, folder):
    folder.write_text("a file in the folder's place")
    ended = tilewright("warm", "matmul")
    assert ended.status == 1 and cache.CACHE_VARIABLE in ended.err


@pytest.mark.nvrtc
def test_warm_fails_if_it_cannot_store_its_kernels(tilewright, folder, monkeypatch):
    monkeypatch.setattr(cache, "write", lambda path, binary: None)
    ended = tilewright("warm", "matmul")
    assert ended.status == 1 and f"1 of 1 kernels could not be stored in {folder}" in ended.err


@pytest.mark.parametrize(("words", "status"), [(["info"], 0), (["cache"], 1), (["cache", "clear"], 1)])
def test_a_cache_that_cannot_be_read_is_explained(tilewright, monkeypatch, words, status):
    def closed():
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(cache, "entries", closed)
    ended = tilewright(*words)
    assert ended.status == status and "(Permission denied)" in " ".join((ended.out + ended.err).split())


def test_a_killed_process_leaves_no_worker():
    source = (
        "import time\n"
        "from tilewright._runtime.processes import process_pool\n"
        "with process_pool(2) as pool:\n"
        "    naps = [pool.submit(time.sleep, seconds) for seconds in (0, 600, 600)]\n"
        "    print(naps[0].result(), flush=True)\n"
        "    naps[1].result()"
    )
    with start("-c", source) as process:
        assert process.stdout.readline() == "None\n"
        process.kill()
        process.communicate(timeout=60)  # the workers hold the pipes open for as long as they live


@pytest.mark.nvrtc
def test_warm_fills_the_cache_and_clear_empties_it(tilewright, folder):
    assert "2 kernels, 2 new" in in_a_new_process("warm", "quantize", "dtype=bf16,fp16", "--jobs", "2")
    (folder / "notes.txt").write_text("not ours")
    whole, damaged = cache.entries()
    damaged.write_bytes(damaged.read_bytes()[:100])
    listed = tilewright("cache").out
    assert cache.read(whole).label[:20] in listed and "never loaded: 1" in listed
    assert tilewright("cache", "list").out == listed
    assert "Deleted 2 kernels" in tilewright("cache", "clear").out
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@pytest.mark.gpu
@pytest.mark.slow
def test_real_calls_compile_nothing_after_warm(folder):
    in_a_new_process(
        "warm", "matmul", "m=4096", "n=7168", "attention", "b=1", "s_q=8192", "sparse_attention", "s_q=1056"
    )
    warmed = cache.entries()
    calls = """
import torch
from tilewright._tools.demo import EXAMPLES
for name in "tw.matmul", "tw.attention", "tw.sparse_attention":
    EXAMPLES[name].rehearse(torch.device("cuda"))
"""
    python("-c", calls)
    assert cache.entries() == warmed
