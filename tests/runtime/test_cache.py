"""The disk cache, shared, damaged and unwritable. Compiling needs no GPU."""

import warnings

import pytest
import torch
from programs import python

import tilewright as tw
import tilewright.language as T
from tilewright._runtime import cache, nvrtc
from tilewright._runtime.kernel import compiled, kernel_for

pytestmark = pytest.mark.nvrtc


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    sources, compile_cuda = [], nvrtc.compile_cuda
    monkeypatch.setattr(nvrtc, "compile_cuda", lambda text, *rest: sources.append(text) or compile_cuda(text, *rest))
    return sources


def filling(value):
    @T.prim_func
    def fill(out: T.Tensor(128, "int32")):
        with T.Kernel(1):
            T.fill(out, value)

    return fill


def fresh(value=7):
    """What a new process would get."""
    return compiled(tw.compile(filling(value)))


EIGHT_AT_ONCE = """
import hashlib, multiprocessing
from tilewright._kernels.attention.merge import merge_kernel
from tilewright._runtime.kernel import compiled, kernel_for

def work():
    together.wait()
    digests.put(hashlib.sha256(compiled(kernel_for(merge_kernel, "float16")).cubin).hexdigest())

fork = multiprocessing.get_context("fork")  # so that PyTorch is imported once
together, digests = fork.Barrier(8), fork.SimpleQueue()
processes = [fork.Process(target=work) for _ in range(8)]
for process in processes:
    process.start()
for process in processes:
    process.join()
    assert process.exitcode == 0
    print(digests.get())
"""


def test_eight_processes_start_on_an_empty_cache(folder):
    ended = python("-c", EIGHT_AT_ONCE)
    assert len(ended.stdout.split()) == 8 and len(set(ended.stdout.split())) == 1
    assert "cannot write" not in ended.stderr
    (entry,) = folder.iterdir()
    assert cache.read(entry).cubin.startswith(b"\x7fELF")


def test_a_users_kernel_is_known_by_its_code(compilations):
    first = fresh()
    assert fresh().cubin == first.cubin and len(compilations) == 1
    assert fresh().report.registers == first.report.registers > 0
    assert fresh(8).cubin != first.cubin and len(compilations) == 2


def test_a_library_kernel_is_traced_again_only_when_the_package_changes(monkeypatch):
    traced = []

    def build(value):
        traced.append(value)
        return filling(value)

    for value in 7, 7, 8:
        compiled(kernel_for.__wrapped__(build, value))
    assert traced == [7, 8]
    monkeypatch.setattr(cache, "package_digest", lambda: "another")
    compiled(kernel_for.__wrapped__(build, 7))
    assert traced == [7, 8, 7]


DAMAGES = {
    "empty": lambda data: b"",
    "cut in the checksum": lambda data: data[:10],
    "cut in the header": lambda data: data[:60],
    "last byte lost": lambda data: data[:-1],
    "one bit changed": lambda data: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
    "zeroed": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_rebuilt(damage, compilations):
    right = fresh().cubin
    (entry,) = cache.entries()
    entry.write_bytes(DAMAGES[damage](entry.read_bytes()))
    assert fresh().cubin == right and len(compilations) == 2
    assert cache.read(entry).cubin == right


@pytest.mark.gpu
def test_an_entry_from_disk_runs(compilations):
    for _ in range(2):
        out = torch.zeros(128, dtype=torch.int32, device="cuda")
        tw.compile(filling(7))(out)
        assert out.tolist() == [7] * 128
    assert len(compilations) == 1


def assert_one_warning(words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fresh(1).cubin != fresh(2).cubin
    (warning,) = caught
    assert words in str(warning.message) and cache.CACHE_VARIABLE in str(warning.message)


def test_an_unwritable_cache_costs_one_warning(folder):
    folder.write_text("a file is in the way, which stops even root")
    assert_one_warning(str(folder))
    assert folder.is_file()


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def write_half(path, data):
        with path.open("wb") as file:
            file.write(data[: len(data) // 2])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", write_half)
    assert_one_warning("No space left")
    assert not list(folder.iterdir())


def test_a_user_without_a_home(monkeypatch):
    """As in a container that runs under a number which has no account."""
    for name in cache.CACHE_VARIABLE, "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache.folder().is_absolute()
