"""The manual stays true: its code runs, its links lead somewhere, and the output that it quotes is real."""

import re
import runpy
from urllib.parse import urlsplit

import pytest
from programs import ROOT, python

import tilewright as tw

PAGES = {str(path.relative_to(ROOT)): path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}
FENCE = re.compile(r"(?P<note><!-- [^\n]* -->\s*)?^```(?P<language>\w*)\n(?P<text>.*?)^```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """A page's Python blocks as one program, each on the lines that it has in the page."""
    text, program = page.read_text(), ""
    for block in FENCE.finditer(text):
        if block["language"] == "python" and "not run" not in (block["note"] or ""):
            program += "\n" * (text.count("\n", 0, block.start("text")) - program.count("\n")) + block["text"]
    return program


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if program_of(page)])
def test_code_runs(name, tmp_path, monkeypatch, capsys):
    """A block after `<!-- not run -->` is skipped, and one after `<!-- output -->` must be in what the page prints."""
    script = tmp_path / "example.py"  # a file, since kernels are traced from their source
    script.write_text(program := program_of(PAGES[name]))
    monkeypatch.chdir(tmp_path)
    if re.search(r"compat\.install\(", program):  # which changes a process for good
        printed = python(
            "-c", "import runpy, tilewright as tw\nwith tw.simulate(): runpy.run_path('example.py', None, '__main__')"
        ).stdout
    else:
        with tw.simulate():
            runpy.run_path(str(script), run_name="__main__")
        printed = capsys.readouterr().out
    for block in FENCE.finditer(PAGES[name].read_text()):
        if "output" in (block["note"] or ""):
            assert without_places(block["text"]) in without_places(printed)


def without_places(report):
    return re.sub(r'File ".*", line \d+', "File", report)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)\)", prose)):
        if not link.scheme:
            yield (page.parent / link.path).resolve() if link.path else page, link.fragment


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in links(PAGES[name]):
        assert target.exists(), target
        assert not anchor or anchor in anchors(target), f"{target} has no heading {anchor}"


def test_every_page_is_linked():
    linked = {target for page in PAGES.values() for target, _ in links(page) if target != page}
    assert {name for name, page in PAGES.items() if page not in linked} <= {"README.md"}
