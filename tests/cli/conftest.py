from typing import NamedTuple

import pytest

from tilewright._cli.app import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def tilewright(capsys):
    """Runs the command in this process."""

    def call(*words):
        with pytest.raises(SystemExit) as ended:
            main([str(word) for word in words])
        return Ended(ended.value.code, *capsys.readouterr())

    return call
