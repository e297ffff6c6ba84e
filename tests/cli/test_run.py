"""`tilewright run`, as real processes."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from sampling import slow

import tilewright

RUN = [sys.executable, "-m", "tilewright", "run"]


def environment(*folders):
    paths = [*map(str, folders), str(Path(tilewright.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "COLUMNS": "200"}


def run(*words, folders=()):
    return subprocess.run([*RUN, *words], env=environment(*folders), capture_output=True, text=True, timeout=120)


def python(source, *options, folders=()):
    """Run a program that must succeed."""
    ended = run(*options, sys.executable, "-c", textwrap.dedent(source), folders=folders)
    assert ended.returncode == 0, ended.stderr
    return ended


def test_the_program_gets_its_own_options_and_gives_the_exit_status():
    ended = run("sh", "-c", 'echo "$@"; exit 7', "sh", "--report", "--help", "-x")
    assert (ended.returncode, ended.stdout) == (7, "--report --help -x\n")


def test_signals_reach_the_program():
    script = 'trap "exit 9" TERM; echo ready; while :; do sleep 0.05; done'
    with subprocess.Popen([*RUN, "sh", "-c", script], env=environment(), stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    assert process.returncode == 9
    assert run("sh", "-c", "kill -PIPE $$").returncode == -signal.SIGPIPE


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["no-such-program"], 127, "cannot run 'no-such-program'"),
        ([__file__], 126, "put `python` before it"),
        (["--only", "flash_mla,flash", "true"], 2, "no drop-in named 'flash'"),
    ],
)
def test_a_bad_command_is_explained(words, status, message):
    ended = run(*words)
    assert ended.returncode == status
    assert message in ended.stderr


def test_nothing_heavy_is_imported_until_asked():
    source = """
        import importlib.metadata, importlib.util, sys
        from tilewright._cli.app import build_app
        build_app("run")
        assert importlib.util.find_spec("flash_attn_3") and importlib.util.find_spec("torch_npu")
        assert importlib.metadata.version("flash-attn") == "2.8.3+tilewright"
        assert not {"torch", "numpy"} & sys.modules.keys()
    """
    assert python(source, "--report", "--simulate", "--npu").stderr.endswith("no call reached us\n")


def test_only_holds_for_children_too():
    source = "import importlib.util as u, sys; print(*(bool(u.find_spec(name)) for name in sys.argv[1:]))"
    ended = run(
        "--only", "flash_mla, mindiesd", "sh", "-c", '"$0" -c "$1" mindiesd deep_gemm torch_npu', sys.executable, source
    )
    assert (ended.stdout, ended.stderr) == ("True False False\n", "")


def test_the_environment_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("NAME = 'theirs'")
    source = (
        "import importlib.util, sitecustomize; print(sitecustomize.NAME, bool(importlib.util.find_spec('mindiesd')))"
    )
    assert python(source, folders=[tmp_path]).stdout == "theirs True\n"


def test_report_counts_each_process_apart(tmp_path):
    (tmp_path / "flash_attn.py").write_text("def flash_attn_func(*args, **kwargs): pass")
    source = """
        import multiprocessing, torch, tilewright as tw
        from flash_attn import flash_attn_func
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and the child would wait for them
        q = torch.randn(1, 4, 1, 64).half()
        flash_attn_func(q, q, q), flash_attn_func(q, q, q), flash_attn_func(q, q, q, newer_option=1)
        with tw.simulate():
            tw.matmul(q[0, :, 0], q[0, :, 0].T)
        worker = multiprocessing.get_context("fork").Process(target=flash_attn_func, args=(q, q, q))
        worker.start(), worker.join()
    """
    reports = re.findall(r"tilewright: process \d+: (.*)", python(source, "--report", folders=[tmp_path]).stderr)
    assert reports == [
        "calls on our kernels: 0, on PyTorch: 1, on the real library: 0",
        "calls on our kernels: 1, on PyTorch: 2, on the real library: 1",
    ]


def test_simulate_makes_cuda_mean_the_cpu():
    source = """
        from concurrent.futures import ThreadPoolExecutor
        import torch, tilewright as tw
        x = torch.ones(8, 64, dtype=torch.bfloat16, device="cuda")
        tensors = [
            x.cuda(), x.to("cuda:0", torch.float32), x.to(device=torch.device("cuda", 0)), x.to(0), x.pin_memory(),
            torch.zeros(1, device=torch.cuda.current_device()), torch.zeros_like(x, device=torch.device(type="cuda")),
            torch.nn.Linear(1, 1).cuda().weight, torch.nn.Linear(1, 1).to("cuda").weight,
            torch.randn(1, device="cuda", generator=torch.Generator(device="cuda").manual_seed(1)),
        ]
        assert all(tensor.device == torch.device("cuda") == torch.device("cpu") for tensor in tensors)
        assert torch.empty(1, device=torch.device("meta")).is_meta and torch.cuda.get_device_capability() == (9, 0)
        torch.set_default_device("cuda")
        product = ThreadPoolExecutor().submit(lambda: tw.matmul(x.cuda(), x.T)).result()
        torch.cuda.synchronize()
        assert torch.equal(product, torch.full((8, 8), 64.0))
    """
    assert "our kernels: 1, on PyTorch: 0" in python(source, "--simulate", "--report").stderr


def test_npu_runs_a_program_written_for_ascend():
    source = """
        import multiprocessing, sys, torch_npu, torch, pytest
        from mindiesd import attention_forward
        torch.npu.set_device("npu:0"), torch.npu.synchronize()

        def compare():
            q = torch.randn(2, 9, 4, 16, device="npu", dtype=torch.float16)
            k = torch.randn(2, 5, 4, 16).half().npu()
            keep = torch.ones(9, 5, dtype=torch.bool).tril().to(torch.device("npu:0"))
            ours = attention_forward(q, k, k, attn_mask=keep)
            torch.npu.synchronize()
            layouts = {
                "BSND": lambda x: x, "BNSD": lambda x: x.transpose(1, 2),
                "BSH": lambda x: x.flatten(2), "SBH": lambda x: x.flatten(2).transpose(0, 1),
            }
            for layout, arrange in layouts.items():
                theirs = torch_npu.npu_fusion_attention(
                    *map(arrange, (q, k, k)), head_num=4, input_layout=layout, atten_mask=~keep, scale=0.25,
                    pre_tockens=2147483647, next_tockens=2147483647,
                )
                torch.testing.assert_close(theirs[0], arrange(ours), atol=4e-3, rtol=4e-3)
            with pytest.raises(NotImplementedError, match="keep_prob"):
                torch_npu.npu_fusion_attention(q, k, k, 4, "BSND", keep_prob=0.9)
            assert q.is_cuda == torch.cuda.is_available()

        worker = multiprocessing.get_context("fork").Process(target=compare)
        worker.start(), worker.join()
        sys.exit(worker.exitcode)
    """
    assert python(source, "--npu").stderr.count("Traceback") == 0


@pytest.mark.slow
def test_the_rest_of_pytorch_works_with_mapped_devices():
    source = """
        import copy, torch
        x = torch.ones(3, device="cuda")
        model = torch.nn.Linear(3, 3).npu()
        with torch.device("cuda"), torch.cuda.device(x.device):
            torch.compile(model, backend="eager", fullgraph=True)(x).sum().backward()
        torch.optim.Adam(model.parameters()).step()
        assert isinstance(copy.deepcopy(torch.Generator("cuda")), torch.Generator)
        print(sorted(int(item) for item in torch.utils.data.DataLoader(range(3), shuffle=True)))
    """
    assert python(source, "--simulate", "--npu").stdout == "[0, 1, 2]\n"


@pytest.mark.slow
def test_a_whole_graph_compiles_with_mapped_devices():
    source = """
        import torch
        def split_heads(x):
            first, second = x.to("cuda").unflatten(-1, (2, -1)).split(1, dim=1)
            return (1 - first) * second.norm()
        x = torch.tensor([[1.0, 2.0, 3.0, 4.0]])
        print(torch.compile(split_heads, backend="eager", fullgraph=True)(x).tolist())
    """
    assert python(source, "--simulate").stdout == "[[[0.0, -5.0]]]\n"


def test_report_counts_the_kernels_of_a_tilelang_program(tmp_path):
    source = """
        import torch, tilelang, tilelang.language as T

        @T.prim_func
        def clear(x: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                T.clear(x)

        kernel = tilelang.compile(clear)
        kernel(torch.ones(8)), kernel(torch.ones(8))
    """
    (program := tmp_path / "program.py").write_text(textwrap.dedent(source))
    assert "calls on our kernels: 2, on PyTorch: 0" in run("--report", sys.executable, program).stderr


@pytest.mark.parametrize("first", [slow("torch"), slow("flash_attn"), "tilewright._api"])
def test_pytorchs_attention_becomes_ours_whoever_imports_pytorch(first):
    source = f"""
        import sys
        assert "torch" not in sys.modules
        import {first}, torch
        assert torch.nn.attention.current_flash_attention_impl() == "tilewright"
    """
    python(source)
