import csv
import json
from importlib.resources import files

import jsonschema
import pytest
import torch
import torch.nn.functional as F

from etreplay import rules
from etreplay.cli.main import main
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.measure.ops import calls
from etreplay.measure.ops.distinct import SingleOps
from etreplay.measure.settings import place
from etreplay.trace.job import open_job
from tests.observe import observe
from tests.ops.benchmarking import named, ops
from tests.replaying import edited, recorded, rename


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    layers = torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(3)))
    x = torch.randn(64, 96, requires_grad=True)
    step = lambda: layers(x).tanh().sum().backward()  # noqa: E731
    return observe(step, tmp_path_factory.mktemp("training"), kineto=True)


def cut(trace, name):
    graph = build_graph(open_job(trace).read(0), Options())
    op = next(op for op in graph.ops if op.name == f"aten::{name}")
    with torch.no_grad():
        return SingleOps(graph, place(graph, Options()), Options()).prepare(op)


def test_calls_differ_by_shape_stride_dtype_and_scalar(tmp_path):
    x, wide, double = torch.randn(8, 8), torch.randn(8, 9), torch.randn(8, 8, dtype=torch.float64)
    transposed = x.t()

    def step():
        for tensor, dim in [(x, 0), (x, 0), (x, 0), (x, 1), (wide, 0), (transposed, 0), (double, 0)]:
            tensor.cumsum(dim)

    rows = named(ops(observe(step, tmp_path), tmp_path), "cumsum")
    assert {row["arguments"]: row["count"] for row in rows} == {
        "float32[8, 8], dim=0": 3,
        "float32[8, 8], dim=1": 1,
        "float32[8, 9], dim=0": 1,
        "float32[8, 8] strides [1, 8], dim=0": 1,
        "float64[8, 8], dim=0": 1,
    }


def test_rows_are_ranked_and_add_up(training, tmp_path, capsys):
    result = ops(training, tmp_path, "--csv", tmp_path / "ops.csv")
    jsonschema.validate(result, json.loads((files("etreplay.results") / "result.schema.json").read_text()))
    totals = [row["count"] * row["call_us"] for row in result["ops"]]
    assert totals == pytest.approx(sorted(totals, reverse=True))
    assert totals == pytest.approx([row["replay_us"] for row in result["ops"]])
    assert result["step"]["median_ms"] == pytest.approx(sum(totals) / 1e3)
    assert result["coverage"]["replayed"] == sum(row["count"] for row in result["ops"])

    [row] = named(result, "addmm")
    tensors = 4 * (96 + 64 * 96 + 96 * 96 + 64 * 96)
    assert (row["count"], row["flops"], row["bytes"]) == (3, 2 * 64 * 96 * 96, tensors)
    assert tensors <= row["peak_bytes"] < 2 * tensors
    assert row["flops_per_s"] == pytest.approx(row["flops"] / row["call_us"] * 1e6)
    assert row["bytes_per_s"] == pytest.approx(row["bytes"] / row["call_us"] * 1e6)
    assert row["original_us"] > 0
    table = list(csv.DictReader((tmp_path / "ops.csv").open()))
    assert [(line["name"], int(line["count"])) for line in table] == [
        (row["name"], row["count"]) for row in result["ops"]
    ]
    assert "GFLOP/s" in capsys.readouterr().out


def test_a_calls_memory_is_its_own_and_not_the_recorded_programs(tmp_path):
    x, weights = torch.ones(256), torch.ones(1 << 20)
    [row] = named(ops(recorded(lambda: (x.sin(), weights.sum()), tmp_path / "t"), tmp_path), "sin")
    assert row["peak_bytes"] == 2 * x.nbytes


def test_a_forward_is_shown_with_its_backward(training, tmp_path, capsys):
    result = ops(training, tmp_path, "--name", "addmm", "--name", "tanh", "--with-backward")
    [addmm], [tanh] = named(result, "addmm"), named(result, "tanh")
    assert [(each["name"], each["count"]) for each in tanh["backward"]] == [("aten::tanh_backward", 1)]
    counts = {
        name: sum(b["count"] for b in addmm["backward"] if b["name"] == f"aten::{name}")
        for name in ("mm", "sum")
    }
    assert counts == {"mm": 6, "sum": 3}
    costs = {row["node"]: row["call_us"] for row in result["ops"]}
    assert addmm["backward_us"] == pytest.approx(
        sum(b["count"] * costs[b["node"]] for b in addmm["backward"])
    )
    assert {row["phase"] for row in named(result, "mm")} == {"backward"}
    assert "Forward with its backward" in capsys.readouterr().out


def test_top_and_name_choose_rows(training, tmp_path, capsys):
    top = ops(training, tmp_path, "--top", 2)
    assert len(top["ops"]) == 2 < top["plan"]["distinct_calls"]
    assert {row["name"] for row in ops(training, tmp_path, "--name", "*mm")["ops"]} == {
        "aten::mm",
        "aten::addmm",
    }
    ops(training, tmp_path, "--name", "nothing", status=2)
    assert "no op matches --name nothing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--top", "0"], "--top cannot be 0"),
        (["--cache", "flushed", "--timing", "back-to-back"], "--timing separate"),
        (["--nvtx"], "--device cuda"),
        (["--mode", "cuda-graph", "--device", "cpu"], "runs on a GPU"),
    ],
)
def test_bad_usage(training, tmp_path, capsys, flags, advice):
    assert ops(training, tmp_path, *flags, status=2) is None
    assert advice in capsys.readouterr().err


def test_the_cache_is_flushed_before_each_separate_call(training, tmp_path, monkeypatch):
    events, flusher, time_once = [], calls._flusher, calls.time_once

    def watched_flusher(device):
        flush = flusher(device)
        assert flush.__self__.nbytes > calls.cpu_cache_bytes()
        return lambda: (events.append("flush"), flush())

    monkeypatch.setattr(calls, "_flusher", watched_flusher)
    monkeypatch.setattr(calls, "time_once", lambda *args: (events.append("call"), time_once(*args))[1])
    [row] = ops(training, tmp_path, "--name", "tanh", "--cache", "flushed")["ops"]
    assert events == ["flush", "call"] * 2
    assert row["calls_per_sample"] == 1


@pytest.mark.parametrize("factor", [1e-5, 1e5])
def test_in_place_calls_in_a_row_stay_normal(tmp_path, monkeypatch, factor):
    x = torch.randn(16)
    trace = observe(lambda: (torch.ops.aten.mul_.Scalar(x, factor), x.neg_()), tmp_path)
    monkeypatch.setattr(calls, "_SAMPLE_MS", 1e9)  # So that only the values limit the calls.
    result = ops(trace, tmp_path)
    assert 1 < named(result, "mul_")[0]["calls_per_sample"] <= 7
    assert named(result, "neg_")[0]["calls_per_sample"] == calls._MOST_CALLS


def test_indices_made_by_earlier_ops_are_valid_alone(tmp_path):
    x, image = torch.randn(6, 50, requires_grad=True), torch.randn(2, 3, 8, 8, requires_grad=True)
    bags, ids = torch.nn.EmbeddingBag(9, 4, mode="max"), torch.randint(9, (20,))

    def step():
        picked = x.gather(1, x.topk(3).indices).sum() + x[x > 0].sum() + x[torch.arange(6) % 2].sum()
        pooled = F.max_pool2d(image, 2).sum() + bags(ids, torch.arange(0, 20, 5)).sum()
        (picked + pooled + F.cross_entropy(x, x.argmax(1))).backward()

    result = ops(observe(step, tmp_path), tmp_path, "--strict", "--timing", "separate")
    assert all(row["call_us"] for row in result["ops"])


def test_what_a_forward_saved_is_made_by_that_forward(tmp_path):
    image = torch.randn(2, 3, 8, 8, requires_grad=True)
    single = cut(
        observe(lambda: F.max_pool2d(image, 2).sum().backward(), tmp_path), "max_pool2d_with_indices_backward"
    )
    [indices] = [tensor for tensor in single.inputs.tensors if tensor.dtype == torch.int64]
    windows = torch.arange(16).view(4, 4).expand_as(indices)
    assert torch.equal(indices // 16 * 4 + indices % 8 // 2, windows)


def test_a_call_allocates_only_its_part_of_a_storage(tmp_path):
    flat = torch.zeros(1 << 22)
    part = flat[-1001:-1]
    [tensor] = cut(observe(part.sin, tmp_path), "sin").inputs.tensors
    assert tensor.untyped_storage().nbytes() < 4 * 1000 + 256
    assert tensor.storage_offset() % 64 == part.storage_offset() % 64


def test_skipped_and_substituted_calls_are_reported(tmp_path, capsys):
    x = torch.randn(8)
    trace = observe(lambda: (x.sin(), x.sin(), x.cos(), x.tan()), tmp_path)
    trace = edited(edited(trace, rename("aten::sin", "lib::gone")), rename("aten::cos", "lib::ops_stand_in"))
    rules.substitute("lib::ops_stand_in", by="a cosine")(torch.cos)
    result = ops(trace, tmp_path)
    last = result["ops"][-1]
    assert (last["name"], last["status"], last["count"], last["call_us"]) == ("lib::gone", "skipped", 2, None)
    assert [skip["name"] for skip in result["coverage"]["skipped"]] == ["lib::gone"] * 2
    assert [row["reason"] for row in result["ops"] if row["status"] == "substituted"] == ["a cosine"]
    assert "lib::gone (2x): no such operator" in capsys.readouterr().out
    ops(trace, tmp_path, "--strict", status=3)


def test_collectives_are_listed_but_not_timed(tmp_path, request):
    result = ops(request.config.rootpath / "traces/ddp", tmp_path, "--name", "c10d::*", "--name", "t")
    reasons = {skip["reason"] for skip in result["coverage"]["skipped"]}
    assert len(reasons) == 1 and "--ops comms" in reasons.pop()


def test_repeats_run_apart_and_can_be_compared(training, tmp_path, capsys):
    result = ops(training, tmp_path, "--name", "addmm", "--repeats", 3)
    assert len(result["step"]["samples_ms"]) == len(result["ops"][0]["repeats_us"]) == 3
    # The gate is given steady times, so that its verdict does not depend on this machine's.
    for name, factor in (("base", 1), ("new", 2)):
        times_us = [factor * us for us in (100.0, 101.0, 102.0)]
        result["step"]["samples_ms"] = [[us / 1e3] for us in times_us]
        result["ops"][0] |= {"replay_us": times_us[1], "repeats_us": times_us}
        (tmp_path / f"{name}.json").write_text(json.dumps(result))
    paths = [str(tmp_path / f"{name}.json") for name in ("base", "new", "gate")]
    assert main(["compare", *paths[:2], "--json", paths[2]]) == 1
    [blamed] = json.loads((tmp_path / "gate.json").read_text())["ops"]
    assert (blamed["name"], blamed["delta_us"]) == ("aten::addmm", 101.0)


def test_modes_side_by_side(training, tmp_path, capsys, monkeypatch):
    runners, make_runner = [], calls.make_runner
    monkeypatch.setattr(calls, "make_runner", lambda *args: runners.append(make_runner(*args)) or runners[-1])
    ops(training, tmp_path, "--name", "addmm", "--name", "t", "--top", 1, "--mode", "eager,pt2")
    eager, compiled = (json.loads((tmp_path / f"ops.{mode}.json").read_text()) for mode in ("eager", "pt2"))
    assert eager["ops"][0]["node"] == compiled["ops"][0]["node"]
    assert compiled["settings"]["mode"] == "pt2" and compiled["ops"][0]["call_us"] > 0
    assert sum("regions" in runner.plan for runner in runners) == 1
    assert "speed-up" in capsys.readouterr().out
