"""Recordings of steps that launch CUDA graphs."""

import os
import re
import sys
import weakref

import pytest
import torch
from torch import nn

import etreplay
from benchmarks.gpu_check.profiles import last_step
from etreplay.core import trust
from etreplay.core.collector import collector_paused
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.operators.domains import Between
from etreplay.pipeline import host_work_alone
from etreplay.trace.job import open_job
from tests.cuda.steps import launches_of, replay_in_process, replayed
from tests.distributed.launching import Command
from tests.modes.preparing import cuda_program
from tests.replaying import codes

pytestmark = pytest.mark.gpu

GRAPH_BREAK = """
import torch
first, second = torch.nn.Linear(64, 64).cuda(), torch.nn.Linear(64, 64).cuda()
optimizer, x = torch.optim.SGD([*first.parameters(), *second.parameters()]), torch.ones(8, 64).cuda()

@torch.compile(mode="reduce-overhead")
def loss(x):
    x = first(x).relu()
    torch._dynamo.graph_break()
    return second(x).sum()

for _ in range(20):
    optimizer.zero_grad()
    loss(x).backward()
    optimizer.step()
"""


def recorded(prepare, folder):
    """`prepare` captures, long before the traced step, and returns the step."""
    with etreplay.record(folder, warmup=4, iters=1, profiled=2) as recorder:
        step = prepare()
        while not recorder.done:
            step()
            recorder.step()
    return folder


def captured(function):
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    with torch.cuda.graph(graph, stream=side):
        result = function()
    return graph, result


def kernels(events):
    return [(each["name"], each["args"].get("grid")) for each in events]


def training(wrap):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
    x, optimizer = torch.randn(32, 64, device="cuda"), torch.optim.SGD(model.parameters(), lr=0.01)
    wrapped = wrap(model, x)
    return lambda: (optimizer.zero_grad(), wrapped(x).sum().backward(), optimizer.step())


WAYS = {
    "callables": lambda model, x: torch.cuda.make_graphed_callables(model, (x,)),
    "inductor": lambda model, x: torch.compile(model, mode="reduce-overhead"),
}


@pytest.fixture(scope="module", params=WAYS)
def trace(request, tmp_path_factory):
    yield recorded(lambda: training(WAYS[request.param]), tmp_path_factory.mktemp(request.param))
    torch.compiler.reset()


def test_the_same_kernels_are_launched_in_as_many_graphs(trace, tmp_path):
    result = replayed(trace)
    assert (result.settings["mode"], result.plan["graphs"]) == ("cuda-graph", 2)
    assert kernels(launches_of(trace, tmp_path)) == kernels(last_step(trace / "rank0.kineto.json"))
    assert result.memory.peak_bytes == pytest.approx(result.original.peak_bytes, rel=0.03)


def test_eager_mode_runs_the_same_kernels_without_graphs(trace, tmp_path):
    assert "kernels" in replayed(trace, mode="eager").verification.checks
    launches = launches_of(trace, tmp_path, mode="eager")
    assert kernels(launches) == kernels(last_step(trace / "rank0.kineto.json"))
    assert "cudaGraphLaunch" not in (tmp_path / "replayed.json").read_text()


def test_each_op_in_a_graph_has_its_module_its_line_and_its_original_time(trace):
    products = [op for op in replayed(trace).ops if op.name in ("aten::linear", "aten::addmm", "aten::mm")]
    assert [op.module for op in products] == ["0", "2", "2", "2", "0"]
    assert all(op.original_us and re.search(r"test_graphs\.py:\d+$", op.source) for op in products)


def test_a_kernel_that_is_not_trusted_is_held_within_its_graph(trace, tmp_path, monkeypatch):
    compiled = [op.node for op in replayed(trace).ops if op.name.startswith("triton_")]
    monkeypatch.setenv(trust.VARIABLE, str(tmp_path))
    result = replay_in_process(trace, iters=1, warmup=0)
    assert [op.node for op in result.ops if op.held_us] == compiled and result.plan["graphs"] == 2


def test_each_launch_counts_and_data_flows_through_it(tmp_path):
    def prepare():
        given, weight = torch.randn(2, 64, 64, device="cuda").unbind()
        (first, middle), (second, last) = captured(lambda: given @ weight), captured(given.cos)

        def step():
            for _ in range(2):
                first.replay()
                given.copy_(middle.sin())
            second.replay()
            return last.sum()

        return step

    trace = recorded(prepare, tmp_path / "trace")
    graph = build_graph(open_job(trace).read(), Options())
    names = [op.name.removeprefix("aten::") for op in graph.ops]
    assert names == ["mm", "sin", "copy_"] * 2 + ["cos", "sum"]
    for earlier, later in zip(graph.ops, graph.ops[1:], strict=False):
        written = {value.buffer for value in (*earlier.writes, *earlier.results)}
        assert written & {value.buffer for value in later.reads}
    assert replayed(trace).plan["graphs"] == 3


@pytest.mark.parametrize(
    "start, other", [(torch.sin, torch.sin), (torch.sin, torch.exp), (torch.exp, torch.exp)]
)
def test_branches_keep_their_kernels_and_their_overlap(tmp_path, kernel_us, start, other):
    kernel_us(2000)
    values, side = torch.ones(8, device="cuda"), torch.cuda.Stream()

    def branches():
        given = values.neg()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            first = given.sin().sin().sin().sin()
        second = other(other(other(start(given))))
        torch.cuda.current_stream().wait_stream(side)
        return first + second

    trace = recorded(lambda: captured(branches)[0].replay, tmp_path)
    assert "kernels" in replayed(trace, mode="eager").verification.checks
    if "NULL_GPU" in os.environ:
        assert replayed(trace).whole_step.median_ms == pytest.approx(12, abs=1)


def test_tensors_die_when_they_would_without_the_recorder(tmp_path):
    """Inductor's graphs fail if one dies at another point than it did in their capture."""
    lived_on = []

    class Model(nn.Module):
        def forward(self, x):
            reference = weakref.ref(x)
            del x
            lived_on.append(reference() is not None)

    def prepare():
        reference = weakref.ref(captured(torch.ones(8, device="cuda").sin)[1])
        lived_on.append(reference() is not None)
        return lambda: Model().forward(torch.ones(8, device="cuda"))

    with collector_paused():
        recorded(prepare, tmp_path)
    assert len(lived_on) > 5 and not any(lived_on[: None if sys.version_info >= (3, 11) else 1])


def test_a_graph_break_between_inductors_graphs_is_unharmed(tmp_path):
    (script := tmp_path / "train.py").write_text(GRAPH_BREAK)
    command = Command("-m", "etreplay", "record", "-o", tmp_path / "t", "--", sys.executable, script).finish()
    assert command.status == 0, command.stderr
    assert replayed(tmp_path / "t").plan["graphs"] == 4


def test_indices_that_a_graph_reads_keep_to_their_table_at_no_cost(tmp_path):
    def prepare():
        table, ids = nn.Embedding(10, 8).cuda().requires_grad_(False), torch.arange(10, device="cuda")
        batch, (graph, _) = ids.clone(), captured(lambda: table(ids).sum())
        return lambda: (ids.copy_(batch), graph.replay())

    trace = recorded(prepare, tmp_path)
    assert all(
        var.storage.need == Between(0, 9) for var in cuda_program(trace).inputs if var.ref.shape == (10,)
    )
    result = replayed(trace)
    assert result.plan["graphs"] == 1 and result.step.restore_ms is None


def test_a_graph_from_before_the_recorder_is_held_and_that_is_said(tmp_path):
    values = torch.ones(8, device="cuda")
    graph, result = captured(values.sin)
    trace = recorded(lambda: lambda: (graph.replay(), result.cos()), tmp_path)
    found = replay_in_process(trace, iters=1, warmup=0)
    assert "hidden_work" in codes(found) and found.whole_step.held_ms > 0


def test_the_cost_of_calling_a_graphs_ops_is_not_taken_off_the_hosts_work(trace):
    job = open_job(trace)
    in_graphs = {op.id for op in build_graph(job.read(), Options()).ops if op.node.attr("graph")}
    [work] = host_work_alone(job, None, Options(), None).kinds
    assert {each.us for each in work if each.node in in_graphs} == {0}
