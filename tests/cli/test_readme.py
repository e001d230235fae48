"""The commands and code that a newcomer copies first."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from docs import generate
from etreplay.cli.main import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    for folder in ("traces", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_readmes_commands(clone, capfd):
    lines = [line for block in blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("etreplay ")]
    assert len(commands) >= 5
    for command in commands:
        command += ["--budget", "0.1"] * Path(command[0]).exists()  # A replay.
        assert main([sys.executable if word == "python" else word for word in command]) == 0, command
        assert capfd.readouterr().out, command
    assert (clone / "report.html").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_python_examples(clone, page):
    [code] = blocks(page, "python")
    names = {}
    exec(code, names)
    assert names["result"].original.source == "unprofiled"


def test_the_reference_is_up_to_date():
    assert generate.PAGE.read_text() == generate.page(), "Run `make docs`."


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
