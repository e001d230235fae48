"""The commands that turn saved results into files."""

import argparse
import csv
import io
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from etreplay import compare
from etreplay.cli import compare as compare_command
from etreplay.cli import report as report_command
from etreplay.core.errors import InputError
from etreplay.core.text import printable
from etreplay.report.gate.junit import outcome_junit
from etreplay.report.gate.outputs import outcome_markdown
from etreplay.report.markdown import markdown_text, result_markdown
from etreplay.report.spreadsheet import result_csv
from etreplay.results.file import save_result
from tests.results.build import HOSTILE, op, repeated, result_of, training_result

STEP = {"aten::mm": 30_000, "aten::gelu": 2_000}
SLOWER = STEP | {"aten::gelu": 8_000}
OUTPUTS = ["--json", "g.json", "--markdown", "g.md", "--junit", "g.xml", "--html", "g.html"]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(arguments))


def save_folder(folder, **results):
    folder.mkdir()
    for name, result in results.items():
        save_result(result, folder / f"{name}.json")


@pytest.mark.parametrize(
    ("name", "start"), [("r.html", "<!doctype"), ("r.md", "## toy"), ("r.csv", '"rank"')]
)
def test_report_takes_the_format_from_the_name(tmp_path, name, start):
    save_result(training_result(), "r.json")
    assert run(report_command, "r.json", "-o", name) == 0
    assert (tmp_path / name).read_text().startswith(start)


@pytest.mark.parametrize(
    "options", [["-o", "r.pdf"], ["-o", "r.json", "--format", "csv"], ["--format", "csv"]]
)
def test_report_refuses_bad_outputs(options):
    save_result(training_result(), "r.json")
    with pytest.raises(InputError):
        run(report_command, "r.json", *options)


def test_trace_text_stays_text_in_markdown(hostile):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for markdown in (result_markdown(hostile), outcome_markdown(compare(training_result_x3(), hostile))):
        tokens = parser.parse(markdown)
        inline = [child for token in tokens for child in token.children or ()]
        assert {token.type for token in inline} == {"text", "strong_open", "strong_close"}
        assert not {token.tag for token in tokens} & {"h1", "ol", "code", "blockquote"}
        assert printable(HOSTILE) in [token.content.replace("\u2060", "") for token in inline]
    assert markdown_text("aten::mm") == "aten::mm"
    assert "@user" not in markdown_text(HOSTILE) and "://" not in markdown_text("http://a.example")


def training_result_x3():
    result = training_result()
    result.step.samples_ms *= 3
    return result


def test_trace_text_stays_text_in_csv():
    names = ["=1+1", "+a", "-a", "@a", " =a", '\t=a,"b"\n', "aten::mm"]
    rows = list(csv.DictReader(io.StringIO(result_csv(result_of([op(1, name, 2.5) for name in names])))))
    assert [row["name"] for row in rows] == [*(f"'{name}" for name in names[:5]), '\\t=a,"b"\\n', "aten::mm"]
    assert rows[0]["replay_us"] == "2.5"


def test_trace_text_stays_text_in_junit(hostile):
    root = ElementTree.fromstring(outcome_junit(compare(training_result_x3(), hostile)))
    assert root.find(".//testcase").get("classname") == f"etreplay.{printable(HOSTILE)}"


@pytest.mark.parametrize(
    ("new", "options", "verdict", "status"),
    [
        (repeated(STEP, seed=1), [], "unchanged", 0),
        (repeated(SLOWER, seed=1), [], "regression", 1),
        (repeated(SLOWER, seed=1), ["--threshold", "30%"], "unchanged", 0),
        (repeated({"aten::mm": 9000, "aten::gelu": 2000}), [], "improvement", 0),
        (repeated({"aten::mm": 30_000}), [], "regression", 1),
        (repeated(STEP, noise=0.2), [], "inconclusive", 0),
        (repeated(STEP, noise=0.2), ["--fail-inconclusive"], "inconclusive", 1),
    ],
)
def test_every_output_agrees_with_the_exit_status(tmp_path, capsys, new, options, verdict, status):
    save_result(repeated(STEP), "base.json")
    save_result(new, "new.json")
    assert run(compare_command, "base.json", "new.json", *options, *OUTPUTS) == status
    data = json.loads((tmp_path / "g.json").read_text())
    assert (data["verdict"], data["passed"]) == (verdict, not status)
    assert data["interval"][0] <= data["change"] <= data["interval"][1]
    assert [row["delta_us"] for row in data["ops"]] == sorted(
        (row["delta_us"] for row in data["ops"]), reverse=True
    )
    assert int(ElementTree.parse("g.xml").getroot().get("failures")) == status
    assert (tmp_path / "g.md").read_text().lower().startswith(f"## {verdict}")
    assert f"<h1>{verdict}" in (tmp_path / "g.html").read_text().lower()
    printed = capsys.readouterr()
    assert printed.out.lower().startswith(verdict)
    assert ("too noisy" in printed.err) == (verdict == "inconclusive")


def test_the_python_answer_is_false_on_failure_and_explains_itself():
    found = compare(repeated(STEP), repeated(SLOWER))
    assert not found and repr(found).startswith("REGRESSION") and "aten::gelu" in str(found)
    assert compare(repeated(STEP), repeated(SLOWER), threshold=0.5)


def test_a_suite_has_the_verdict_of_its_worst_result(tmp_path, capsys):
    save_folder(tmp_path / "base", a=repeated(STEP), b=repeated(STEP))
    save_folder(tmp_path / "new", a=repeated(STEP, seed=1), b=repeated(SLOWER), c=repeated(STEP))
    assert run(compare_command, "base", "new", *OUTPUTS) == 1
    data = json.loads((tmp_path / "g.json").read_text())
    assert [(row["name"], row["verdict"]) for row in data["results"]] == [
        ("b", "regression"),
        ("a", "unchanged"),
    ]
    assert (data["verdict"], data["ops"][0]["name"]) == ("regression", "aten::gelu")
    assert data["results"][0]["confidence"] == 0.975
    assert "c.json is not in base" in capsys.readouterr().err


def test_a_result_missing_from_a_suite_fails_it(tmp_path):
    save_folder(tmp_path / "base", a=repeated(STEP), b=repeated(STEP))
    save_folder(tmp_path / "new", a=repeated(STEP))
    assert run(compare_command, "base", "new", "--junit", "g.xml") == 1
    assert "b.json" in ElementTree.parse("g.xml").find(".//failure").text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["base", "base/a.json"], "two files or two folders"),
        (["base", "absent"], "absent does not exist"),
        (["base", "empty"], "holds no .json result"),
        (["base", "other"], "no result of the same name"),
        (["base", "dry"], "a.json is a dry run"),
        (["base/a.json", "other/b.json", "--json", "other/b.json"], "would overwrite"),
        (["base", "base", "--json", "base/gate.json"], "among the inputs"),
    ],
)
def test_compare_refuses(tmp_path, arguments, message):
    save_folder(tmp_path / "base", a=repeated(STEP))
    save_folder(tmp_path / "other", b=repeated(STEP))
    save_folder(tmp_path / "dry", a=result_of(samples=[], settings={"dry_run": True}))
    save_folder(tmp_path / "empty")
    with pytest.raises(InputError, match=message):
        run(compare_command, *arguments)


def test_compare_imports_nothing_heavy():
    save_result(repeated(STEP), "r.json")
    script = (
        "import sys; from etreplay.cli.main import main\n"
        "try: main()\n"
        "finally: print(sorted({'torch', 'scipy', 'numpy', 'networkx', 'pandas'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "compare", "r.json", "r.json", *OUTPUTS]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.startswith("Unchanged") and printed.endswith("[]\n")
