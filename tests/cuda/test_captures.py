"""Recording a program that captures CUDA graphs of its own."""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import etreplay
from tests.cuda.steps import replay_in_process
from tests.distributed.launching import Command
from tests.replaying import codes, recorded

pytestmark = pytest.mark.gpu

SCRIPT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.GELU(), torch.nn.Linear(64, 64)).cuda()
ids = torch.randint(64, (32,), device="cuda")
if sys.argv[1] == "callables":
    model = torch.cuda.make_graphed_callables(model, (ids,))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
def step():
    optimizer.zero_grad()
    model(ids).sum().backward()
    optimizer.step()
if sys.argv[1] != "callables":
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(int(sys.argv[1])):
            step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step()
    step = graph.replay
for _ in range(20):
    step()
assert not torch.autograd._profiler_enabled()
torch.cuda.synchronize()
print("unharmed")
"""


@pytest.mark.parametrize("how", ["callables", "3", "11"])
def test_a_script_is_unharmed(tmp_path, how):
    """The numbers are eager steps before a whole one is captured. DDP needs eleven."""
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = Command("-m", "etreplay", "record", "-o", tmp_path / "t", "--", sys.executable, script, how)
    assert (command.finish().status, command.stdout) == (0, "unharmed\n"), command.stderr
    result = etreplay.replay(tmp_path / "t", dry_run=True)
    assert "short_recording" not in codes(result) and result.coverage.skipped == []
    assert result.plan["graphs"] == (2 if how == "callables" else 1)


def traced_ops(folder):
    names = (node["name"] for node in json.loads((folder / "rank0.et.json").read_text())["nodes"])
    return {name for name in names if name in ("aten::sin", "aten::neg")}


@pytest.mark.parametrize("number", range(8))
def test_a_capture_within_any_step_is_unharmed_and_is_not_traced(tmp_path, number):
    values, ids, graph = torch.ones(8, device="cuda"), torch.arange(8, device="cuda"), torch.cuda.CUDAGraph()
    steps = iter(range(100))
    with etreplay.record(tmp_path, warmup=2, iters=2, profiled=2, save_data=True) as recorder:
        while not recorder.done:
            values.sin()
            if next(steps) == number:
                with torch.cuda.graph(graph):
                    values.index_select(0, ids).neg()
                    recorder.step()
            recorder.step()
    graph.replay()
    assert traced_ops(tmp_path) == {"aten::sin"}


@pytest.mark.parametrize("number", range(8))
def test_another_threads_capture_is_unharmed_by_the_steps_that_it_spans(tmp_path, number):
    values, ids, graph = torch.ones(8, device="cuda"), torch.arange(8, device="cuda"), torch.cuda.CUDAGraph()
    begun, may_end, steps = threading.Event(), threading.Event(), iter(range(100))

    def capture():
        with torch.cuda.graph(graph):
            values.neg()
            begun.set()
            may_end.wait()

    with ThreadPoolExecutor(1) as pool, etreplay.record(tmp_path, warmup=2, iters=2, profiled=2) as recorder:
        while not recorder.done:
            if (now := next(steps)) == number:
                capturing = pool.submit(capture)
                begun.wait()
            elif now == number + 3:
                may_end.set()
                capturing.result()
            values.sin(), ids.add_(0)
            recorder.step()
    assert may_end.is_set() and traced_ops(tmp_path) == {"aten::sin"}


@pytest.mark.parametrize("verify", [False, True])
def test_a_step_that_takes_most_of_the_device_fits_in_a_graph(tmp_path, verify):
    torch.cuda.empty_cache()
    elements = torch.cuda.mem_get_info()[0] // 4 // 18

    def step():
        return [each.sum() for each in [torch.ones(elements, device="cuda") for _ in range(10)]]

    trace = recorded(step, tmp_path)
    result = replay_in_process(trace, mode="cuda-graph", iters=2, verify=verify)
    assert result.plan["graphs"] == 1 and result.memory.peak_bytes >= 40 * elements
    assert all(op.replay_us for op in result.ops)
