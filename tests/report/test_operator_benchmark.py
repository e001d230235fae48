"""A result saved by `etreplay ops --json` is shown as an operator benchmark, never as a step replay."""

import csv
import io
import json

import matplotlib.pyplot as plt
import pytest
import torch

import etreplay
from etreplay.cli.main import main
from tests.observe import observe
from tests.ops.benchmarking import ops


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    x, weight = torch.randn(64, 64), torch.randn(64, 64)
    return ops(observe(lambda: (x @ weight @ weight).relu(), folder), folder)


@pytest.fixture(params=["as saved", "without optional keys"])
def path(request, saved, tmp_path):
    if request.param == "without optional keys":
        saved = saved | {"settings": {"benchmark": "ops"}, "environment": {}, "plan": {}}
    (tmp_path / "ops.json").write_text(json.dumps(saved))
    return tmp_path / "ops.json"


def assert_is_benchmark(text):
    assert "2 distinct calls" in text and "Costliest calls (eager)" in text and "aten::relu" in text
    assert "replays in" not in text and "Timelines" not in text and "None" not in text


def test_in_the_terminal(path, capsys):
    capsys.readouterr()
    assert main(["report", str(path)]) == 0
    assert_is_benchmark(capsys.readouterr().out)


def test_the_report_repeats_what_ops_printed_and_wrote(tmp_path, capsys):
    x = torch.randn(64, 64)
    trace = observe(lambda: (x @ x).relu(), tmp_path)
    saved, from_ops, from_report = (tmp_path / name for name in ("ops.json", "ops.csv", "report.csv"))
    capsys.readouterr()
    assert main(["ops", str(trace), "--iters", "2", "--json", str(saved), "--csv", str(from_ops)]) == 0
    printed = capsys.readouterr().out
    assert main(["report", str(saved)]) == 0
    assert capsys.readouterr().out == printed
    assert main(["report", str(saved), "-o", str(from_report)]) == 0
    assert from_report.read_text() == from_ops.read_text()


@pytest.mark.parametrize("suffix", [".html", ".md"])
def test_in_a_file(path, suffix):
    assert main(["report", str(path), "-o", str(path.with_suffix(suffix))]) == 0
    assert_is_benchmark(path.with_suffix(suffix).read_text())


def test_as_csv(path):
    assert main(["report", str(path), "-o", str(path.with_suffix(".csv"))]) == 0
    rows = list(csv.DictReader(io.StringIO(path.with_suffix(".csv").read_text())))
    assert sorted((row["mode"], row["count"]) for row in rows) == [("eager", "1"), ("eager", "2")]


def test_in_a_notebook(path):
    result = etreplay.Result.load(path)
    assert_is_benchmark(result._repr_html_())
    assert len(result.to_pandas()) == 2
    for table in ("differences", "costliest", "throughput", "critical_path", "collectives", "steps"):
        result.to_pandas(table)
    plt.switch_backend("agg")
    for kind in ("timeline", "costliest", "steps"):
        assert result.plot(kind).has_data()
    for kind in ("scatter", "differences", "memory", "collectives"):
        with pytest.raises(etreplay.InputError, match="nothing to plot"):
            result.plot(kind)
    plt.close("all")
