"""Every command takes a profile as its trace."""

import json
import subprocess
import sys
import time

import pytest
import torch
from torch import nn
from torch.profiler import profile, record_function, schedule

import etreplay
from etreplay.cli.main import main
from etreplay.core.options import Options
from etreplay.core.recorded import map_leaves
from etreplay.graph.build import build_graph
from etreplay.trace.job import open_job
from etreplay.transforms.infer.trace import open_trace
from tests.inference.profiling import profiled
from tests.replaying import codes, host_pauses, names


@pytest.fixture(scope="module")
def three_steps(tmp_path_factory):
    path = tmp_path_factory.mktemp("profile") / "worker.pt.trace.json"
    model, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with profile(record_shapes=True, schedule=schedule(wait=0, warmup=1, active=3, repeat=1)) as profiler:
        for _ in range(4):
            with record_function("model"):
                loss = model(x).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return path


def run(*arguments, status=0):
    assert main(list(map(str, arguments))) == status


def test_a_result_says_that_the_dataflow_was_inferred(three_steps, tmp_path, capsys):
    run(three_steps, "--iters", 2, "--strict", "--json", tmp_path / "result.json")
    result, shown = etreplay.Result.load(tmp_path / "result.json"), capsys.readouterr()
    assert result.trace.name == "worker" and result.trace.inferred_dataflow
    assert "dataflow inferred" in shown.out and "lower bound" not in shown.out
    assert "kineto_only" not in codes(result)  # Nothing had to be assumed.
    assert result.whole_step.median_ms > 0 and result.original.step_ms > 0


def test_pt2_plans_regions_on_inferred_dataflow(three_steps):
    result = etreplay.replay(three_steps, mode="pt2", dry_run=True)
    assert result.plan["regions"] == 3


def test_steps_and_labels_select(three_steps):
    one, every = (etreplay.replay(three_steps, dry_run=True, step=step) for step in (2, "all"))
    assert one.trace.step == 2 and names(every) == 3 * names(one)
    model = etreplay.replay(three_steps, dry_run=True, subgraph="model")
    assert {op.phase for op in model.ops} == {"forward"} and names(model)[-1] == "sum"


def test_an_exported_script_runs(three_steps, tmp_path):
    run("export", three_steps, "--to", "python", "-o", tmp_path / "step.py")
    assert "threshold_backward" in (tmp_path / "step.py").read_text()
    subprocess.run([sys.executable, tmp_path / "step.py"], check=True, capture_output=True)


def test_an_export_to_chakra_replays_the_same_ops(three_steps, tmp_path):
    run("export", three_steps, "--to", "chakra", "-o", tmp_path / "step.et")
    exported, direct = (etreplay.replay(path, dry_run=True) for path in (tmp_path / "step.et", three_steps))
    assert names(exported) == names(direct) and not exported.coverage.skipped


def test_inspect_ranks_by_the_originals_time(tmp_path, capsys):
    small, large = torch.randn(4), torch.randn(400, 400)
    path = profiled(lambda: ([small.sin() for _ in range(5)], large.mm(large)), tmp_path)
    run("inspect", path, "--json", tmp_path / "found.json", "--html", tmp_path / "found.html")
    [rank] = json.loads((tmp_path / "found.json").read_text())["ranks"]
    first, activity = rank["op_costs"][0], rank["activity"]
    assert first["name"] == "aten::mm" and first["flops_per_s"] == pytest.approx(
        128e12 / first["original_us"]
    )
    assert activity["compute_ms"] + activity["idle_ms"] == pytest.approx(activity["step_ms"], abs=1e-3)
    assert all("GFLOP/s" in text for text in (capsys.readouterr().out, (tmp_path / "found.html").read_text()))


def test_without_shapes_inspect_answers_and_a_replay_says_what_to_pass(tmp_path, capsys):
    x = torch.randn(4)
    path = profiled(lambda: (x.sin(), time.sleep(0.05), x.cos()), tmp_path, record_shapes=False)
    run("inspect", path)
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("aten::sin", "host-bound", "pass before aten::cos", "record_shapes=True")
    )
    for command in (["run"], ["ops"], ["export", "--to", "python", "-o", tmp_path / "step.py"]):
        run(*command, path, status=2)
        assert "record_shapes=True" in capsys.readouterr().err


@pytest.mark.parametrize("with_stack", [False, True])
def test_the_hosts_time_is_spent_where_it_fell(tmp_path, with_stack):
    x = torch.randn(4)
    path = profiled(lambda: (x.sin(), time.sleep(0.05), x.cos()), tmp_path, with_stack=with_stack)
    [(name, pause_ms)] = host_pauses(path)
    assert name == "aten::cos" and pause_ms > 45
    assert ("python_traced" in codes(etreplay.replay(path, iters=1, warmup=0))) == with_stack


def test_names_from_a_profile_stay_text(tmp_path, capsys):
    path, name = profiled(torch.ones(400).sin, tmp_path), "x::y<script>\x1b[31m"
    path.write_text(path.read_text().replace('"aten::sin"', json.dumps(name)))
    path = path.rename(tmp_path / "<b>.json")
    run("inspect", path, "--html", tmp_path / "found.html")
    page = (tmp_path / "found.html").read_text()
    assert "&lt;b&gt;" in page and "<b>" not in page and "y<script>" not in page
    assert "\x1b" not in capsys.readouterr().out


def test_inspect_never_writes_over_the_profile(three_steps):
    before = three_steps.read_bytes()
    run("inspect", three_steps, "--html", three_steps, status=2)
    assert three_steps.read_bytes() == before


@pytest.mark.parametrize("respell", [float, str])
def test_sizes_that_another_tool_rewrote_give_the_same_graph(three_steps, tmp_path, respell):
    content = json.loads(three_steps.read_text())
    for args in (event.get("args", {}) for event in content["traceEvents"]):
        for key in args.keys() & {"Input Dims", "Input Strides"}:
            args[key] = map_leaves(args[key], int, respell)
    (tmp_path / three_steps.name).write_text(json.dumps(content))
    assert str(etreplay.load(tmp_path / three_steps.name).graph()) == str(etreplay.load(three_steps).graph())


@pytest.mark.parametrize("step", [None, 1, 3])
def test_only_the_chosen_step_is_inferred_and_it_is_as_among_all(three_steps, step):
    job = open_job(three_steps)
    alone, among_all = (
        build_graph(open_trace(job, None, each), Options(step=step)) for each in (step, "all")
    )
    assert [(op.id, op.shapes, len(op.after)) for op in alone.ops] == [
        (op.id, op.shapes, len(op.after)) for op in among_all.ops
    ]
    given = [[bool(node.inputs) for node in open_trace(job, None, each).nodes] for each in (step, "all")]
    assert 3 * sum(given[0]) == sum(given[1])
