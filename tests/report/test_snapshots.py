"""The terminal's text for saved results of real replays. That of the CUDA step is from the null GPU.

After a change that is meant, `ETREPLAY_UPDATE_GOLDEN=1 make test` writes the text files again.
"""

import io
import os
import re
import shlex
from pathlib import Path

import pytest
from rich.console import Console

from etreplay.cli.main import main
from etreplay.report.document import Table
from etreplay.report.replay.summary import brief_document, full_document
from etreplay.report.terminal import print_document
from etreplay.results.file import load_result

HERE = Path(__file__).parent / "snapshots"
STEPS = ("cpu", "cuda", "distributed")


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("flags", [[], ["--verbose"]], ids=["brief", "verbose"])
def test_the_text_is_as_saved(step, flags, capsys, monkeypatch):
    monkeypatch.chdir(HERE)
    assert main(["report", f"{step}.json.gz", *flags]) == 0
    text = "".join(f"{line.rstrip()}\n" for line in capsys.readouterr().out.splitlines())
    saved = HERE / f"{step}{'.verbose' if flags else ''}.txt"
    if os.environ.get("ETREPLAY_UPDATE_GOLDEN"):
        saved.write_text(text, encoding="utf-8")
    assert text == saved.read_text(encoding="utf-8")


@pytest.mark.parametrize("step", STEPS)
def test_it_fits_a_screen_of_80_by_24(step):
    console = Console(file=io.StringIO(), width=80, force_terminal=True, color_system=None)
    print_document(brief_document(load_result(HERE / f"{step}.json.gz")), console)
    assert sum(max(len(line) + 79, 80) // 80 for line in console.file.getvalue().splitlines()) <= 24


@pytest.mark.parametrize("step", STEPS)
def test_the_parts_add_up_to_the_headline_and_no_two_columns_share_a_name(step):
    document = full_document(load_result(HERE / f"{step}.json.gz"))
    *parts, total = (float(row[-2].split()[0]) for row in document.sections[0].rows)
    assert sum(parts) == pytest.approx(total, rel=0.005)
    assert float(re.search(r"replays in ([\d.]+)", document.headline)[1]) == pytest.approx(total, rel=0.001)
    tables = [section for section in document.sections if isinstance(section, Table)]
    assert [table.title for table in tables if len(set(table.headers)) < len(table.headers)] == []


def test_the_next_command_runs_as_printed(tmp_path, capsys):
    trace = tmp_path / "my trace"
    trace.symlink_to(HERE.parents[2] / "traces/ddp")
    assert main([str(trace), "--rank", "1", "--skip", "aten::*_", "--dry-run"]) == 0
    command = shlex.split(capsys.readouterr().out.splitlines()[-1], comments=True)
    assert command == ["etreplay", str(trace), "--skip", "aten::*_", "--rank", "1"]
    assert main([*command[1:], "--iters", "1", "--warmup", "0"]) == 0


def test_the_next_command_for_a_saved_result_runs_as_printed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("my result.json.gz").write_bytes((HERE / "cpu.json.gz").read_bytes())
    assert main(["report", "my result.json.gz"]) == 0
    assert main(shlex.split(capsys.readouterr().out.splitlines()[-1], comments=True)[1:]) == 0
    assert Path("my result.html").exists()
