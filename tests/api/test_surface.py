"""What a release offers can never be taken back, so every addition must be made here too."""

import argparse
import ast
import inspect
import re
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pytest

import etreplay
from etreplay.cli import main
from etreplay.core.options import Options
from etreplay.results.file import save_result
from etreplay.results.transformed import Resized
from tests.results.build import repeated

ROOT = Path(__file__).parents[2]
MANUAL = "".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))

CHOICE = "--step --subgraph --ops --skip --rank --import --device"
SELECTION = f"{CHOICE} --trust-kernels"
TORCH = "--iters --warmup --threads --seed --tf32 --no-tf32 --cudnn-benchmark --no-cudnn-benchmark"
TIMING = f"{TORCH} --mode --repeats --timeout"
GATE = "--threshold --memory-threshold --fail-inconclusive --json --markdown --junit --html"
SIDES = " ".join(f"--base-{name} --new-{name}" for name in ("python", "env", "mode", "device"))
FLAGS = {
    "run": f"--kineto {SELECTION} {TIMING} --budget --hold --network --verify --dry-run --strict --json "
    "--html --profile -v --verbose",
    "inspect": f"--kineto {SELECTION} --what-if --network -v --verbose --json --html",
    "record": "-o --output --warmup --iters --profiled --calls-per-step --save-data --step-on "
    "--stop --uncompiled --steps --max-gb",
    "share": "--kineto -o --output --import",
    "resize": "--sizes --to --fit -o --output --import",
    "compare": f"--by {GATE}",
    "ab": f"{SIDES} {SELECTION} {TIMING} --budget --one-at-a-time {GATE}",
    "ops": f"--kineto {SELECTION} {TORCH} --mode --repeats --top --name --with-backward --timing --cache "
    "--nvtx --strict --json --csv --html --rank-by",
    "export": f"--kineto {CHOICE} {TORCH} --to -o --output --result --dry-run",
    "report": "-o --output --format -v --verbose",
}


def assert_offers(names, expected):
    public = {name for name in names if not name.startswith("_")}
    assert public == set(expected.split())
    assert [name for name in public if not re.search(rf"[`.]{name}\b", MANUAL)] == []


def keywords(function):
    return inspect.signature(function).parameters


def test_the_package():
    assert_offers(
        dir(etreplay),
        "load replay compare record resize rules Trace Graph Result EtreplayError InputError ReplayError",
    )
    assert all(getattr(etreplay, name) for name in etreplay.__all__)


def test_rules():
    domains = "Between Lengths Made Mask Offsets PositiveDefinite"
    for names in (dir(etreplay.rules), etreplay.rules.__all__):
        assert_offers(names, f"inputs substitute collective implementation Call {domains}")
    assert_offers(set(dir(etreplay.rules.Call("lib::op", {}, []))) - set(dir({})), "name outputs")


def test_keywords():
    selection = "rank step subgraph ops skip"
    assert set(keywords(etreplay.load)) == {"path", "kineto"}
    assert set(keywords(etreplay.Trace.graph)) == {"self", *selection.split()}
    assert set(keywords(etreplay.record)) == {
        "folder",
        "warmup",
        "iters",
        "profiled",
        "save_data",
        "uncompiled",
        "max_gb",
        "steps",
    }
    assert set(keywords(etreplay.resize)) == {"recordings", "sizes", "to", "fit", "output", "imports"}
    gate = {"by", "threshold", "memory_threshold", "fail_inconclusive"}
    assert set(keywords(etreplay.compare)) == {"base", "new", *gate}
    # Each field of Options is a keyword of `replay`, and most become keys of a result's settings.
    options = [field.name for field in fields(Options) if field.name != "callers_switches"]
    running = "mode device iters budget warmup repeats threads seed tf32 cudnn_benchmark timeout"
    checks = "verify dry_run strict profile"
    assert set(options) == set(f"{selection} hold network imports trust_kernels {running} {checks}".split())
    assert [name for name in options if f"`{name}`" not in etreplay.replay.__doc__] == []


def test_traces_graphs_results_and_recorders(tmp_path):
    trace = etreplay.load(ROOT / "traces/resnet")
    assert_offers(dir(trace), "name ranks graph explain what_if to_pandas")
    assert_offers(dir(trace.graph()), "to_networkx to_pandas draw")
    assert_offers(dir(etreplay.record(tmp_path)), "step done")
    assert_offers(dir(Resized(2, 0, [])), "size estimated_peak_bytes left_out path limit warnings")
    result = etreplay.Result.load(ROOT / "tests/results/format1/mlp.json")
    keys = "trace environment settings coverage step memory original inputs ops collectives verification plan"
    keys += " modules gpu_state kinds generation kernels"
    assert_offers(dir(result), f"{keys} warnings whole_step timeline load save to_dict to_pandas plot")
    assert set(result.to_dict()) == {"format", "warnings", "whole_step", "timeline", *keys.split()}


def test_a_gate_has_the_keys_of_its_json_as_attributes(tmp_path):
    for side, time_us in (("base", 1000), ("new", 2000)):
        (tmp_path / side).mkdir()
        save_result(repeated({"aten::mm": 1000}), tmp_path / side / "same.json")
        save_result(repeated({"aten::mm": time_us}), tmp_path / side / "slower.json")
    pair = etreplay.compare(tmp_path / "base/slower.json", tmp_path / "new/slower.json")
    suite = etreplay.compare(tmp_path / "base", tmp_path / "new")
    shared = "name verdict passed change interval ops failures warnings"
    own = "confidence time_verdict memory_change gate method base new operators modules differences"
    own += " by machine adjusted unexplained work same_work host parts causes lines batches times"
    work = etreplay.compare(tmp_path / "base/slower.json", tmp_path / "new/slower.json", by="work")
    by_work = "by leading modules work same_work risen unseen gate differences batches"
    for outcome, keys in (
        (pair, f"{shared} {own}"),
        (suite, f"{shared} results"),
        (work, f"{shared} {by_work}"),
    ):
        assert set(outcome.to_dict()) == set(keys.split())
        assert_offers(dir(outcome), f"{keys} save to_dict")
    assert (suite.name, suite.change, suite.ops[0].name) == ("slower", pytest.approx(1), "aten::mm")


def test_commands_and_their_flags():
    assert list(main._COMMANDS) == list(FLAGS)
    for command, expected in FLAGS.items():
        parser = argparse.ArgumentParser(add_help=False)
        import_module(f"etreplay.cli.{command}").add_arguments(parser)
        flags = {flag for action in parser._actions for flag in action.option_strings}
        assert flags == set(expected.split()), command


def test_every_warning_code_is_in_the_manual():
    codes = {
        node.args[0].value
        for path in ROOT.glob("etreplay/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Notice"
        if isinstance(node.args[0], ast.Constant)
    }
    assert len(codes) > 30
    assert sorted(code for code in codes if f"`{code}`" not in MANUAL) == []


def test_an_unwritable_profile_is_refused_before_the_trace_is_read(tmp_path):
    with pytest.raises(etreplay.InputError, match="cannot write"):
        etreplay.replay(tmp_path / "no trace", profile=tmp_path / "no folder/profile.json")
