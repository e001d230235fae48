import json
import statistics
from pathlib import Path

import pytest
import torch
from torch.profiler import profile, record_function

from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.core.recorded import Exact
from etreplay.graph.build import build_graph
from etreplay.trace.job import open_job
from tests.observe import observe
from tests.trace.reading import codes, named, read, read_bytes

X = torch.ones(8, 8)


def step():
    with record_function("layer"):
        torch.mm(X, X).clamp(min=1e-9).softmax(0)
    (X + X).t().contiguous().sum(0).relu()


def ops(trace):
    return [node for node in trace.nodes if node.schema]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return observe(step, folder, kineto=True).read_bytes(), (folder / "trace.kineto.json").read_text()


class Pair:
    def __init__(self, folder, trace, profile):
        self.path, self.kineto = folder / "et.json", folder / "profile.json"
        self.path.write_bytes(trace)
        self.profile = json.loads(profile)
        self.events = self.profile["traceEvents"]
        self.calls = [event for event in self.events if event.get("cat") in ("cpu_op", "user_annotation")]

    def call(self, name):
        return next(event for event in self.calls if event["name"] == name)

    def read(self, **options):
        self.kineto.write_text(json.dumps(self.profile))
        return read(self.path, **options)

    def launch(self, inside, correlation, durations, name="cudaLaunchKernel"):
        call = self.call(inside)
        args = {"correlation": correlation, "External id": correlation}
        self.events.append(call | {"cat": "cuda_runtime", "name": name, "dur": 0.001, "args": args})
        for duration in durations:
            kernel = {"cat": "kernel", "name": "k", "pid": 0, "tid": 7, "dur": duration, "args": args}
            self.events.append(call | kernel)


@pytest.fixture
def pair(recorded, tmp_path):
    return Pair(tmp_path, *recorded)


def test_a_profile_of_the_same_step_links_by_id_and_restores_floats(pair):
    for call in pair.calls:
        call["args"]["External id"] += 3
    trace = pair.read()
    assert all(node.timing for node in ops(trace))
    mm = named(trace, "aten::mm").timing
    assert (mm.host_us, mm.device_us) == (pair.call("aten::mm")["dur"], None)
    low = named(trace, "aten::clamp").inputs[1]
    assert (low, type(low), trace.baseline.source, trace.warnings) == (1e-9, Exact, "kineto+observer", [])


def test_without_ids_names_link_past_ops_that_only_one_side_has(pair):
    for call in pair.calls:
        del call["args"]["Record function id"]
    pair.call("aten::softmax")["name"] = "aten::other"
    trace = pair.read()
    assert [node.name for node in ops(trace) if not node.timing] == ["aten::softmax"]
    assert named(trace, "aten::relu").timing.host_us == pair.call("aten::relu")["dur"]


def test_steps_without_the_observer_are_preferred_and_give_medians(pair, tmp_path):
    with profile() as profiler:
        for _ in range(5):
            step()
    profiler.export_chrome_trace(str(tmp_path / "alone.json"))
    events = json.loads((tmp_path / "alone.json").read_text())["traceEvents"]
    trace = pair.read()
    assert (trace.baseline.source, trace.baseline.steps) == ("kineto", 5)
    median = statistics.median(event["dur"] for event in events if event["name"] == "aten::mm")
    assert named(trace, "aten::mm").timing.host_us == median
    starts = [node.timing.start_us for node in ops(trace)]
    assert starts == sorted(starts)
    assert named(trace, "aten::clamp").inputs[1] == 1e-9


def test_kernels_follow_their_launch_and_sum_over_the_subtree(pair):
    pair.launch("aten::_softmax", correlation=1, durations=[5, 6])
    pair.launch("aten::mm", correlation=2, durations=[100])
    pair.launch("aten::relu", correlation=3, durations=[1, 2, 4], name="cudaGraphLaunch")
    trace = pair.read()
    device_us = [named(trace, name).timing.device_us for name in ("aten::softmax", "layer", "aten::add")]
    assert device_us == [11, 111, 0]
    assert [kernel.stream for kernel in named(trace, "aten::softmax").timing.kernels] == [7, 7]
    assert [
        sum(k.duration_us for k in each.kernels) for each in trace.baseline.launches if each.is_graph
    ] == [7]


@pytest.mark.parametrize(("own_us", "expected"), [(1, []), (300, ["75% of the original's GPU time"])])
def test_kernels_that_no_operator_launched_are_a_warning(pair, own_us, expected):
    pair.launch("aten::mm", correlation=1, durations=[100])
    pair.launch("layer", correlation=2, durations=[own_us])
    warnings = build_graph(pair.read(), Options()).warnings
    assert [warning.message.partition(" was")[0] for warning in warnings] == expected
    assert all(warning.code == "hidden_work" and "under layer" in warning.message for warning in warnings)


def another_pid(pair):
    for event in pair.events:
        event["pid"] = 999_999_999


def same_pid_minutes_later(pair):
    pair.profile["baseTimeNanoseconds"] += 400 * 10**9


@pytest.mark.parametrize("change", [another_pid, same_pid_minutes_later])
def test_a_profile_of_another_run_is_used_only_when_named(change, pair):
    change(pair)
    unasked, asked = pair.read(), pair.read(kineto=pair.kineto)
    assert unasked.baseline is None
    assert not any(node.timing for node in unasked.nodes)
    assert all(node.timing for node in ops(asked))
    assert codes(unasked) == codes(asked) == {"kineto_other_run"}
    assert named(asked, "aten::clamp").inputs[1] == 0


def test_a_named_profile_of_other_work_is_refused(pair):
    for call in pair.calls:
        call["name"] = "aten::other"
    assert codes(pair.read()) == {"kineto_unmatched"}
    with pytest.raises(InputError, match=r"profile\.json.*other work"):
        pair.read(kineto=pair.kineto)


def test_a_profile_given_as_the_trace_leads_to_the_trace_beside_it(pair):
    pair.read()
    job = open_job(pair.kineto)
    assert (job.read(0).path, [notice.code for notice in job.warnings]) == (pair.path, ["kineto_given"])


def test_a_quote_in_a_label_breaks_neither_file(tmp_path):
    def labelled():
        with record_function('a "quote", a \\ and a\nnewline'):
            step()

    trace = read(observe(labelled, tmp_path, kineto=True))
    assert all(node.timing for node in ops(trace))
    assert named(trace, "layer").parent.timing


def test_each_gloo_collective_gets_its_workers_span():
    job = open_job(Path(__file__).parents[2] / "traces/ddp")
    for trace in map(job.read, job.ranks):
        calls = [node.timing for node in trace.nodes if node.name == "c10d::allreduce_"]
        assert calls
        for timing in calls:
            (span,) = timing.kernels
            assert (span.name, span.stream, timing.device_us) == ("gloo:all_reduce", None, None)
            assert span.start_us >= timing.start_us
        assert all(node.timing for node in trace.nodes if node.name.startswith("ProfilerStep#"))


@pytest.mark.parametrize("key", ["dur", "inclusive_dur"])
def test_a_linked_trace_brings_its_times_and_its_gpu_nodes_become_kernels(key, clean, tmp_path):
    content = json.loads(clean)
    for node in content["nodes"]:
        node |= {"ts": 100 * node["id"], key: 40}
    launcher = next(node for node in content["nodes"] if node["name"].startswith("aten::"))
    on_gpu = {"id": 10**6, "ctrl_deps": launcher["id"], "name": "gemm", "cat": "kernel", "stream": 7, key: 25}
    content["nodes"].append(launcher | on_gpu)
    trace = read_bytes(json.dumps(content).encode(), tmp_path)
    [timing] = [node.timing for node in trace.nodes if node.id == launcher["id"]]
    assert (timing.host_us, timing.device_us) == (40, 25)
    assert [(kernel.name, kernel.stream) for kernel in timing.kernels] == [("gemm", 7)]
    assert len(trace.nodes) == len(content["nodes"]) - 1
