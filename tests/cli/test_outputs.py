"""The rules for output files, over every command and output flag."""

import argparse
import gzip
import json
import os
import resource
import shutil
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import etreplay
from etreplay.cli import ab
from etreplay.cli.main import _COMMANDS, main
from etreplay.results.file import save_result
from tests.observe import observe
from tests.results.build import repeated

TRACE_FILES = [
    "t/rank0.et.json",
    "t/rank0.kineto.json",
    "t/rank0.recording.json",
    "t/rank0.et_resources/k.py",
]
QUICK = "--iters 1 --warmup 0"
GATE_FLAGS = ("--json", "--markdown", "--junit", "--html")
# Each command up to the output's name, and the files that it reads.
OUTPUTS = {
    **{
        f"run t --import mine {QUICK} {flag}": [*TRACE_FILES, "mine.py"]
        for flag in ("--json", "--html", "--profile")
    },
    **{f"inspect t/rank0.et.json {flag}": TRACE_FILES for flag in ("--json", "--html")},
    **{f"ops t {QUICK} {flag}": TRACE_FILES for flag in ("--json", "--csv", "--html")},
    **{f"export t --to {form} -o": TRACE_FILES for form in ("python", "chakra", "graphml", "dot")},
    **{f"report base/r.json --format {form} -o": ["base/r.json"] for form in ("html", "markdown", "csv")},
    **{f"compare base new {flag}": ["base/r.json", "new/r.json"] for flag in GATE_FLAGS},
    **{f"ab t --import mine.py {flag}": [*TRACE_FILES, "mine.py"] for flag in GATE_FLAGS},
}
every_output = pytest.mark.parametrize("command", OUTPUTS)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("template"), torch.ones(4, 4)
    for name in ("t", "t/rank0.et_resources", "base", "new"):
        (folder / name).mkdir()
    observe(lambda: (x @ x).relu(), folder / "t", "rank0", kineto=True)
    (folder / "t/rank0.recording.json").write_text('{"format": 1, "step_ms": [1.0]}')
    (folder / "t/rank0.et_resources/k.py").write_text("# A kernel.")
    (folder / "mine.py").write_text("# Rules.")
    for side in ("base", "new"):
        save_result(repeated({"aten::mm": 1000}), folder / side / "r.json")
    return folder


@pytest.fixture(autouse=True)
def workplace(template, tmp_path, monkeypatch):
    shutil.copytree(template, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", [*sys.path])
    # Rounds of real workers take many seconds, and tests/ab has them. Here only the files matter.
    monkeypatch.setattr(ab, "run_ab", lambda *_: etreplay.compare("base/r.json", "new/r.json"))


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def run(command, output):
    return main([*command.split(), str(output)])


def test_no_output_flag_is_left_out_here():
    for name in _COMMANDS.keys() - {"record"}:  # Its folder has tests of its own.
        parser = argparse.ArgumentParser()
        import_module(f"etreplay.cli.{name}").add_arguments(parser)
        flags = {each.option_strings[0] for each in parser._actions if each.metavar == "FILE"}
        tested = {command.split()[-1] for command in OUTPUTS if command.split()[0] == name}
        assert tested == flags - {"--kineto", "--network", "--result"}


@every_output
def test_an_input_is_refused_however_it_is_reached(command, capsys):
    for number, name in enumerate(OUTPUTS[command]):
        os.symlink(name, f"soft{number}")
        os.link(name, f"hard{number}")
        before = contents()
        for path in (name, Path("t/..", name).absolute(), f"soft{number}", f"hard{number}"):
            assert run(command, path) == 2
            assert "would overwrite" in capsys.readouterr().err
        assert contents() == before


@every_output
def test_a_failed_write_keeps_the_old_file_and_names_the_cause(command, capsys):
    Path("out.gz").write_text("old")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        status = run(command, "out.gz")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2
    assert "cannot write out.gz: File too large" in capsys.readouterr().err
    assert contents() == before


@every_output
def test_a_pipe_is_written_through(command):
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_bytes()), daemon=True)
    reader.start()
    assert run(command, "pipe") == 0
    reader.join(10)
    assert Path("pipe").is_fifo() and len(received[0]) > 50


@every_output
def test_a_replaced_file_keeps_its_permissions_and_its_links(command):
    Path("out").touch()
    os.chmod("out", 0o640)
    os.symlink("out", "link")
    assert run(command, "link") == 0
    assert Path("link").is_symlink() and os.stat("out").st_mode & 0o777 == 0o640
    assert os.path.getsize("out") > 50


@every_output
def test_a_path_that_cannot_be_written_is_refused_before_the_run(command, capsys, monkeypatch):
    for runs in (
        "etreplay.graph.build.Selector",
        "etreplay.cli.ab.run_ab",
        "etreplay.results.file.from_dict",
    ):
        monkeypatch.setattr(runs, None)
    os.symlink("loop", "loop")
    causes = {"no/out": "there is no folder no", "x" * 300: "File name too long", "loop": "symbolic links"}
    for path, cause in causes.items():
        assert run(command, path) == 2
        assert cause in capsys.readouterr().err


def test_a_read_only_file_is_refused(monkeypatch, capsys):
    Path("out").write_text("old")
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # Root may write anything.
    assert run("inspect t --json", "out") == 2
    assert "read-only" in capsys.readouterr().err and Path("out").read_text() == "old"


def test_the_longest_name_can_be_written_and_gz_means_gzip():
    name = "x" * 247 + ".json.gz"
    assert run(f"t {QUICK} --profile", name) == 0
    assert json.loads(gzip.decompress(Path(name).read_bytes()))["traceEvents"]


def test_names_that_get_a_mode_or_a_rank_are_checked_too(capsys):
    for rank in (0, 1):
        shutil.copy("t/rank0.et.json", f"new/p.rank{rank}.json")
    shutil.copy("t/rank0.et.json", "r.pt2.json")
    assert run("new --profile", "new/p.json") == run("r.pt2.json --mode eager,pt2 --json", "r.json") == 2
    assert capsys.readouterr().err.count("would overwrite") == 2


@pytest.mark.parametrize("flag, name", [("--json", "r.json"), ("--html", "r.html"), ("--profile", "r.json")])
def test_under_a_name_that_gets_a_mode_only_an_earlier_output_is_replaced(flag, name, capsys):
    tagged = Path(name.replace(".", ".eager."))
    assert run(f"t {QUICK} {flag}", str(tagged)) == 0
    assert run("t --dry-run --mode eager,pt2 --html", name) == 0
    tagged.write_text('{"traceEvents": [], "mine": true}')
    before = contents()
    assert run(f"t {QUICK} --mode eager,pt2 {flag}", name) == 2
    assert "etreplay did not write" in capsys.readouterr().err and contents() == before


def test_an_earlier_output_among_the_inputs_is_replaced():
    os.remove("t/rank0.et.json")
    assert [run(f"ops t {QUICK} --json", "t/ops.json") for _ in range(2)] == [0, 0]


def test_the_file_behind_standard_output_is_added_to():
    Path("log").write_text("earlier\n")
    command = [sys.executable, "-m", "etreplay", "compare", "base", "new", "--markdown", "log"]
    with open("log", "a") as log:
        subprocess.run(command, stdout=log, check=True)
    assert Path("log").read_text().startswith("earlier\n## ")


def test_python_callers_cannot_overwrite_their_inputs_either():
    before, result = contents(), etreplay.replay("t", iters=1, warmup=0)
    for overwrite in (
        lambda: result.save("t/rank0.et.json"),
        lambda: etreplay.replay(etreplay.load("t"), profile="t/rank0.kineto.json"),
        lambda: etreplay.compare("base", "new").save("new/r.json"),
    ):
        with pytest.raises(etreplay.InputError, match="would overwrite"):
            overwrite()
    assert contents() == before


@pytest.mark.parametrize(
    "gate", ["compare base/r.json <gone>", "ab t <gone>", "compare base new --threshold <gone>"]
)
def test_a_gate_that_cannot_run_says_so_in_every_output(gate):
    Path("gate.md").write_text("## Unchanged")
    run("compare base new --json gate.json --html", "gate.html")
    assert json.loads(Path("gate.json").read_text())["passed"] is True
    assert run(f"{gate} --json gate.json --html gate.html --markdown gate.md --junit", "gate.xml") == 2
    verdict = json.loads(Path("gate.json").read_text())
    assert verdict["passed"] is False and "<gone>" in verdict["error"]
    assert "could not run" in Path("gate.html").read_text() and "<gone>" not in Path("gate.html").read_text()
    assert Path("gate.md").read_text().startswith("## The gate could not run")
    assert "gone" in Path("gate.md").read_text() and "<gone>" not in Path("gate.md").read_text()
    report = ElementTree.parse("gate.xml").getroot()
    assert report.get("errors") == "1" and "<gone>" in report.find("*/*/error").text


@pytest.mark.parametrize(
    "gate", ["compare base", "compare base new --by luck", "ab t --budget soon", "ab t --no"]
)
def test_a_mistyped_gate_withdraws_the_earlier_verdict_and_touches_nothing_else(gate):
    outputs, names = (
        "--json g.json --html g.html --markdown g.md --junit",
        ["g.json", "g.html", "g.md", "g.xml"],
    )
    assert run(f"compare base new {outputs}", "g.xml") == 0
    with pytest.raises(SystemExit):
        run(f"{gate} {outputs}", "g.xml")
    assert all("options was wrong" in Path(name).read_text() for name in names)
    before = contents()
    with pytest.raises(SystemExit):
        run(f"{gate} --json base/r.json --html", "mine.py")
    assert contents() == before


def test_a_gate_that_is_killed_leaves_no_earlier_verdict(monkeypatch):
    assert run("compare base new --json", "gate.json") == 0
    monkeypatch.setattr("etreplay.api.compare.compare", lambda *_, **__: sys.exit(137))
    with pytest.raises(SystemExit):
        run("compare base new --json", "gate.json")
    assert json.loads(Path("gate.json").read_text())["passed"] is False


def test_a_gate_that_cannot_run_spares_a_result_that_was_named_as_its_output():
    shutil.copy("base/r.json", "saved.json")
    before = contents()
    assert run("compare base/r.json gone.json --json", "saved.json") == 2
    assert contents() == before
