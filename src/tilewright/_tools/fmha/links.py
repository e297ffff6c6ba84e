"""`--link`: the files `fmha.exe` and `fmhca.exe`, which TensorRT-LLM's harness runs."""

import shlex
import sys
import sysconfig
from pathlib import Path

from tilewright._tools.fmha.flags import PROGRAMS
from tilewright._tools.refusal import Refusal

_HEAD = "#!/bin/sh\n# Written by `tilewright fmha --link`.\n"


def make_links(folder: Path) -> list[Path]:
    """Links to the installed commands. In a checkout that is not installed, short scripts stand in for links."""
    links = [folder / f"{program}.exe" for program in PROGRAMS]
    try:
        for link in links:
            if (link.exists() or link.is_symlink()) and not _is_ours(link):
                raise Refusal(f"{link} exists and is not ours; move it away first")
        folder.mkdir(parents=True, exist_ok=True)
        for link in links:
            link.unlink(missing_ok=True)
            if (command := Path(sysconfig.get_path("scripts"), link.stem)).exists():
                link.symlink_to(command)
            else:
                link.write_text(f'{_HEAD}exec {shlex.quote(sys.executable)} -m tilewright {link.stem} "$@"\n')
                link.chmod(0o755)
    except OSError as error:
        raise Refusal(f"cannot write to {folder}: {error.strerror}") from None
    return links


def _is_ours(link: Path) -> bool:
    if link.is_symlink():
        return link.readlink().name == link.stem
    with link.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()
