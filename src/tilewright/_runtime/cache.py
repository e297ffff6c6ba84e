"""The disk cache of compiled kernels. An entry appears by atomic rename, and a damaged one counts as absent."""

import hashlib
import json
import os
import tempfile
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright._runtime.interface import Interface
from tilewright._runtime.nvrtc import Report

CACHE_VARIABLE = "TILEWRIGHT_CACHE"
SUFFIX = ".kernel"
_CHECKSUM_BYTES = 32


class Binary(NamedTuple):
    """A compiled kernel. `label` says what it was built from."""

    label: str
    interface: Interface
    report: Report
    cubin: bytes


def folder() -> Path:
    # Under the root, so that a user without a home gets no folder named "~" in the working directory.
    default = Path("/", os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright")
    return Path(os.path.expanduser(os.environ.get(CACHE_VARIABLE) or default))


def entries() -> list[Path]:
    return sorted(folder().glob(f"*{SUFFIX}"))


def path_for(*parts: object) -> Path:
    return folder() / (hashlib.sha256(repr(parts).encode()).hexdigest()[:32] + SUFFIX)


def read(path: Path) -> Binary | None:
    try:
        data = path.read_bytes()
        if hashlib.sha256(data[_CHECKSUM_BYTES:]).digest() != data[:_CHECKSUM_BYTES]:
            return None
        header, cubin = data[_CHECKSUM_BYTES:].split(b"\n", 1)
        label, interface, log = json.loads(header)
        return Binary(label, Interface.from_json(interface), Report(log), cubin)
    except (OSError, ValueError, TypeError):  # the last two: an entry of another release
        return None


def write(path: Path, binary: Binary) -> None:
    content = json.dumps([binary.label, binary.interface, binary.report.log]).encode() + b"\n" + binary.cubin
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as private:
            draft = Path(private) / "draft"
            draft.write_bytes(hashlib.sha256(content).digest() + content)
            draft.replace(path)
    except OSError as error:
        _warn_unwritable(path.parent, error.strerror)


@cache
def _warn_unwritable(where: Path, reason: str | None) -> None:
    advice = f"so each process compiles its kernels anew; set {CACHE_VARIABLE} to a folder that it can write"
    warnings.warn(f"Tilewright cannot write to its cache in {where} ({reason}), {advice}", stacklevel=2)


@cache
def package_digest() -> str:
    """Covers every file that can change what a library kernel compiles to."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in "_ir", "_compiler", "_runtime", "language", "_kernels":
        for path in sorted((root / part).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
