"""`tilewright cache`: list and clear the compiled kernels on disk."""

from contextlib import suppress
from pathlib import Path

import typer
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from tilewright._cli.terminal import counted, fail, say
from tilewright._runtime import cache

commands = typer.Typer(help=f"List or clear the cache of compiled kernels. {cache.CACHE_VARIABLE} chooses its folder.")


def _sizes() -> dict[Path, int]:
    sizes = {}
    for path in cache.entries():
        with suppress(FileNotFoundError):  # another process may be clearing it
            sizes[path] = path.stat().st_size
    return sizes


def cannot(verb: str, error: OSError) -> str:
    return f"cannot {verb} {cache.folder()} ({error.strerror}); set {cache.CACHE_VARIABLE} to another folder"


def _entries() -> list[Path]:
    try:
        return list(_sizes())
    except OSError as error:
        fail(cannot("read", error), status=1)


def describe_cache() -> str:
    try:
        sizes = _sizes().values()
    except OSError as error:
        return cannot("read", error)
    return f"{cache.folder()}: {counted(len(sizes), 'kernel')}, {decimal(sum(sizes))}"


@commands.callback(invoke_without_command=True)
def _default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_entries()


@commands.command("list")
def list_entries() -> None:
    """List the kernels, with their registers and shared memory. This is the default."""
    numbers = [Column(name, justify="right") for name in ("registers", "shared", "cubin")]
    table = Table(Column("kernel", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
    binaries = [cache.read(path) for path in _entries()]
    for binary in sorted(filter(None, binaries), key=lambda binary: binary.label):
        shared = f"{binary.interface.shared_bytes / 1024:.0f} KiB"
        table.add_row(binary.label, str(binary.report.registers), shared, decimal(len(binary.cubin)))
    if table.rows:
        say(table)
    say(describe_cache())
    if unreadable := binaries.count(None):
        say(f"Damaged or from another release, and never loaded: {unreadable}")


@commands.command()
def clear() -> None:
    """Delete the cached kernels, and no other file. Each is compiled again when it is next needed."""
    entries = _entries()
    for path in entries:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            fail(f"cannot delete {path}: {error.strerror}", status=1)
    say(f"Deleted {counted(len(entries), 'kernel')} from {cache.folder()}")
