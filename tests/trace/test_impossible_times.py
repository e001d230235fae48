"""Profiles that cannot be true, and those that are only spelt differently."""

import json

import pytest
import torch
from torch.profiler import record_function

import etreplay
from etreplay.cli.main import main
from etreplay.trace.find.listing import Kind, list_path
from etreplay.trace.kineto.read import KinetoFile
from etreplay.trace.kineto.threads import read_threads
from tests.observe import observe
from tests.replaying import codes

START = 7e12 + 0.5
NAMES = ["aten::neg", "aten::sin", "aten::cos", "aten::exp"]


class Profiled:
    """A real trace, moved to a GPU, with a profile in which each op launches one kernel of 100 µs."""

    def __init__(self, folder):
        def step():
            with record_function("ProfilerStep#1"):
                x.neg().sin().cos().exp()

        x, self.folder = torch.ones(8), folder
        path = observe(step, folder)
        path.write_text(path.read_text().replace('"cpu"', '"cuda:0"'))
        trace = json.loads(path.read_text())
        ids = {node["name"]: node["attrs"][0]["value"] for node in trace["nodes"]}
        self.pid, self.events = trace["pid"], []
        self.step = self.add("user_annotation", "ProfilerStep#1", 0, 5000, ids["ProfilerStep#1"])
        self.ops, self.launches, self.kernels = [], [], []
        for at, name in enumerate(NAMES, start=1):
            shapes = {"External id": at, "Input Dims": [[8]], "Input type": ["float"]}
            self.ops.append(self.add("cpu_op", name, 1000 * at, 50, ids[name], **shapes))
            self.launches.append(
                self.add("cuda_runtime", "cudaLaunchKernel", 1000 * at + 9, 9, correlation=at)
            )
            ids_of_kernel = {"correlation": at, "External id": at}
            self.kernels.append(self.add("kernel", "k", 1000 * at + 30, 100, stream=7, **ids_of_kernel))
            self.kernels[-1] |= {"pid": 0, "tid": 7}
        self.add("cuda_runtime", "cudaDeviceSynchronize", 4500, 10, correlation=99)

    def add(self, category, name, start, duration, record=None, **args):
        args |= {"Record function id": record} if record else {}
        event = {"ph": "X", "cat": category, "name": name, "pid": self.pid, "tid": 5, "args": args}
        self.events.append(event | {"ts": START + start, "dur": duration})
        return self.events[-1]

    def save(self):
        (path := self.folder / "kineto.json").write_text(json.dumps({"traceEvents": self.events}))
        return path

    def result(self):
        self.save()
        return etreplay.replay(self.folder, dry_run=True)


@pytest.fixture
def profiled(tmp_path):
    return Profiled(tmp_path)


def times(result):
    return [op.original_us for op in result.ops]


FAULTS = {
    "zero": {"ts": 0, "dur": 0},
    "zero start": {"ts": 0, "dur": START + 2000},
    "zero duration": {"dur": 0},
    "no start": {"ts": None},
    "no duration": {"dur": None},
    "negative": {"dur": -5},
    "another clock": {"ts": START * 1000},
    "longer than the step": {"dur": 1.6e6},
    "into the next": {"dur": 2500},
    "long before": {"ts": START - 9e6},
    "long after": {"ts": START + 9e6},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["ops", "kernels"])
def test_an_impossible_event_is_left_out_and_the_rest_stands(kind, fault, profiled):
    getattr(profiled, kind)[1] |= FAULTS[fault]
    result = profiled.result()
    assert times(result) == [100, None, 100, 100]
    assert result.original.step_ms == 5
    assert codes(result) == {"impossible_times"} and result.coverage.skipped == []


@pytest.mark.parametrize("fault", [{"ts": 0, "dur": 0}, {"dur": 1}, {"dur": 1e12}, {"ts": START + 9e6}])
def test_an_impossible_step_leaves_the_span_of_its_ops(fault, profiled):
    profiled.step |= fault
    result = profiled.result()
    assert (times(result), result.original.step_ms) == ([100] * 4, pytest.approx(3.13))
    assert codes(result) == {"impossible_times"}


def test_the_warning_counts_them(profiled):
    for event in (profiled.ops[0], profiled.kernels[2], profiled.launches[3]):
        del event["ts"]
    [warning] = profiled.result().warnings
    assert "kineto.json" in warning.message and "3 times" in warning.message


def test_without_kernels_the_launches_are_not_taken_for_the_ops_times(profiled, capsys):
    profiled.events = [event for event in profiled.events if event["cat"] != "kernel"]
    result = profiled.result()
    assert times(result) == [None] * 4 and codes(result) == {"no_kernels"}
    (profiled.folder / "trace.et.json").unlink()
    assert main(["ops", str(profiled.save()), "--iters", "1"]) == 0
    out, err = capsys.readouterr()
    assert "it has no kernels" in err and "original" not in out


def shifted(event):
    event["ts"] -= START


def as_in_2021(event):
    event["cat"] = {"kernel": "Kernel", "cuda_runtime": "Runtime"}.get(event["cat"], "Operator")
    event["tid"] = f"stream {event['tid']}" if event["args"].pop("stream", None) else str(event["tid"])
    event["args"] = {key.lower(): value for key, value in event["args"].items()}


def on_another_gpu(event):
    event["cat"] = event["cat"].replace("cuda_runtime", "xpu_driver")
    event["name"] = event["name"].replace("cuda", "hip")


def numbers_as(kind):
    def change(event):
        for holder in (event, event["args"]):
            holder |= {key: kind(value) for key, value in holder.items() if type(value) in (int, float)}

    return change


@pytest.mark.parametrize(
    "change", [id, shifted, as_in_2021, on_another_gpu, numbers_as(str), numbers_as(float)]
)
def test_other_spellings_give_the_same_answer(change, profiled):
    for event in profiled.events:
        change(event)
    result = profiled.result()
    assert (times(result), result.original.step_ms, result.warnings) == ([100] * 4, 5, [])
    assert {op.stream for op in result.ops} == {7}


@pytest.mark.parametrize("scalar", ["Int", "Double", "Bool"])
def test_scalars_have_the_type_names_of_2021(scalar, tmp_path):
    args = {"Input dims": [[8], [8], []], "Input type": ["float", "float", scalar]}
    event = {"ph": "X", "cat": "Operator", "name": "aten::add_", "ts": START, "dur": 9, "args": args}
    (tmp_path / "old.json").write_text(json.dumps({"traceEvents": [event]}))
    assert main(["ops", str(tmp_path / "old.json"), "--iters", "1", "--strict"]) == 0


def test_a_profile_of_the_gpu_alone_is_told_to_add_the_host(profiled, capsys):
    profiled.events = profiled.launches + profiled.kernels
    assert "ProfilerActivity.CPU" in profiled.result().warnings[0].message
    (profiled.folder / "trace.et.json").unlink()
    assert main(["ops", str(profiled.save())]) == 2
    message = capsys.readouterr().err
    assert "ProfilerActivity.CPU" in message and "shows only the GPU" in message


def test_ops_names_cuda_graphs_as_what_it_cannot_time(profiled, capsys):
    profiled.add("cuda_runtime", "cudaGraphLaunch", 2500, 9, correlation=50)
    profiled.add("kernel", "k", 2520, 400, correlation=50).update(pid=0, tid=7)
    (profiled.folder / "trace.et.json").unlink()
    assert main(["ops", str(profiled.save()), "--iters", "1"]) == 0
    out, err = capsys.readouterr()
    assert "CUDA graphs" in err and "torch.library" not in out + err


def test_real_profiles_lose_nothing(corpus):
    entries = [entry for entry in list_path(corpus).entries if entry.kind is Kind.KINETO]
    assert len(entries) > 15
    for entry in entries:
        file = KinetoFile(entry.source)
        read_threads(file, None)
        assert [notice for notice in file.damage.notices if notice.code == "impossible_times"] == []
