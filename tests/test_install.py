"""The package as a user gets it: installed in a new environment, and run outside the checkout."""

import os
import re
import subprocess
import sys
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from programs import ROOT


def run(*words, folder=None):
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ended = subprocess.run(words, cwd=folder, env=settings, capture_output=True, text=True, timeout=1800)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def pip(*words):
    return run(sys.executable, "-m", "pip", *words)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    (built,) = folder.iterdir()
    return built


@pytest.fixture
def home(tmp_path):
    """A folder with an empty environment."""
    venv.create(tmp_path, symlinks=True)
    return tmp_path


def needed_by(distribution, extras=()):
    """All the installed distributions that one requires."""
    for wanted in map(Requirement, distribution.requires or ()):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield (found := metadata.distribution(wanted.name))
            yield from needed_by(found, wanted.extras)


def link_requirements(wheel, home):
    """Saves fetching PyTorch again. Nothing else is linked, so an import that is not declared fails."""
    (site,) = home.glob("lib/*/site-packages")
    (ours,) = metadata.distributions(path=[str(wheel)])
    for distribution in {found.name: found for found in needed_by(ours)}.values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__", *os.listdir(site)}:
            (site / name).symlink_to(Path(distribution.locate_file(name)))


def assert_commands_work(home):
    def command(name, *words):
        return run(home / "bin" / name, *words, folder=home)

    assert command("python", "-c", "import tilewright; print(tilewright.__file__)").startswith(str(home))
    assert command("tilewright", "demo").count(" ok") == 9
    assert "SUCCESS" in command("fmha", "-b", "1", "-h", "1", "-s", "64", "-d", "64", "-runs", "1")
    (home / "cases.csv").write_text("batch_size,head_num,q_seqlen,kv_seqlen,head_dim,dtype\n1,1,64,64,64,bfloat16\n")
    command("tilewright", "sweep", "cases.csv", "--output", "results.csv")
    assert len((home / "results.csv").read_text().splitlines()) == 2


def test_the_wheel_is_small_pure_and_typed(wheel):
    assert wheel.name.endswith("-py3-none-any.whl") and wheel.stat().st_size < 1_000_000
    texts = {str(path.relative_to(ROOT / "src")): path.read_text() for path in (ROOT / "src").rglob("*.py")}
    used_examples = re.findall(r'\bexample\("(\w+)"\)', "".join(texts.values()))
    sources = {*texts, *(f"tilewright/_examples/{stem}.py" for stem in used_examples)}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == {*sources, "tilewright/py.typed"}


def test_installed_from_the_wheel(wheel, home):
    link_requirements(wheel, home)
    # Were pip to resolve the requirements, it could write another PyTorch through the links, into our own environment.
    pip("--python", home / "bin" / "python", "install", "--no-index", "--no-deps", wheel)
    assert_commands_work(home)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_installed_from_a_git_url_with_all_its_requirements(home):
    torch = f"torch=={Version(metadata.version('torch')).public}"
    pip("--python", home / "bin" / "python", "install", torch, f"git+{ROOT.as_uri()}")
    assert_commands_work(home)
