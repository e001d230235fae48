import json
import math
import mmap
import os
import sys
import threading
import time

import numpy
import pytest
import torch

import etreplay
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.core.errors import InputError
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.threads import ThreadPauser
from etreplay.recorder.recorder import record
from etreplay.torch_private.recording import watching
from etreplay.trace.job import open_job
from tests.record.files import Recorded, attribute, files_of, listing, nodes_of

SHORT = {"warmup": 1, "iters": 1, "profiled": 1}
TRACED_STEP = 4


def recorded(step, folder, **options):
    with record(folder, **SHORT | options) as recorder:
        for _ in range(30):
            if not recorder.done:
                step()
                recorder.step()
    return Recorded(folder)


def calls(nodes):
    return [(node["name"].split("#")[0], node["inputs"]["types"], node["inputs"]["shapes"]) for node in nodes]


def test_the_windows_are_separate_and_silent(tmp_path, capfd):
    result = recorded(lambda: torch.ones(3).sin(), tmp_path, warmup=2, iters=4, profiled=3)
    events = json.loads((tmp_path / "rank0.kineto.json").read_text())["traceEvents"]
    steps = sorted(event["name"] for event in events if event["name"].startswith("ProfilerStep#"))
    sines = [event["args"] for event in events if event["name"] == "aten::sin"]

    assert listing(tmp_path) == files_of(0)
    assert steps == ["ProfilerStep#6", "ProfilerStep#7", "ProfilerStep#8"]
    assert [(args["Input Dims"], args["Record function id"]) for args in sines] == [([[3]], 0)] * 3
    assert result.labels("ProfilerStep#") == ["ProfilerStep#10"]
    assert len(result.named("aten::sin")) == 1
    assert len(result.sidecar["step_ms"]) == 4
    assert (result.sidecar["rank"], result.sidecar["world_size"], result.sidecar["pid"]) == (
        0,
        1,
        os.getpid(),
    )
    assert capfd.readouterr() == ("", "")


def test_settings_are_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    torch.set_float32_matmul_precision("high")
    try:
        facts = recorded(lambda: torch.ones(1), tmp_path).sidecar["environment"]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (facts["tf32"], facts["cudnn_benchmark"]) == (True, True)
    assert (facts["torch"], facts["threads"]) == (torch.__version__, torch.get_num_threads())
    assert recorded(lambda: torch.ones(1), tmp_path).sidecar["environment"]["tf32"] is False


@pytest.mark.parametrize("save_data", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "expert_routing", "embedding_bags", "autocast_bf16"])
def test_trace_and_results_equal_those_without_the_recorder(name, save_data, tmp_path, one_thread):
    step, losses = WORKLOADS[name].build(), []
    ours = recorded(lambda: losses.append(step()), tmp_path / "ours", save_data=save_data)
    step = WORKLOADS[name].build()
    assert torch.equal(torch.stack(losses), torch.stack([step() for _ in losses]))
    assert calls(ours.nodes) == calls(nodes_of(record_plain(step, tmp_path / "plain", kineto=False)))


def test_python_numbers_are_those_of_the_traced_step(tmp_path):
    x, steps = torch.ones(2, requires_grad=True), iter(range(100))

    def step():
        (x * (1e-9 * next(steps))).sum().backward()
        x.detach().sub(3).sub(-math.inf).div(1 + 2j)
        torch.true_divide(x.detach(), math.nan)

    result = recorded(step, tmp_path)
    assert result.saved("aten::mul", "numbers") == [{"1": 1e-9 * TRACED_STEP}] * 2  # Forward and backward.
    assert result.saved("aten::sub", "numbers") == [{"1": 3}, {"1": "-inf"}]
    assert result.saved("aten::div", "numbers") == [{"1": [1.0, 2.0]}, {"1": "nan"}]
    assert result.saved("aten::true_divide", "numbers") == [{"1": "nan"}]


def test_floats_keep_their_precision_in_lists_of_any_length(tmp_path):
    x, factors = torch.ones(2), [1e-9 * index for index in range(40)]

    def step():
        torch.layer_norm(x, (2,), eps=1e-12)
        torch._foreach_mul([x] * 40, factors)
        torch.nn.functional.interpolate(x[None, None], scale_factor=4 / 3)

    result = recorded(step, tmp_path)
    assert result.saved("aten::layer_norm", "scalars") == [{"4": 1e-12}]
    assert result.saved("aten::_foreach_mul", "scalars") == [{"1": factors}]
    assert result.saved("aten::upsample_nearest1d", "scalars")[0] == {"2": [4 / 3]}


def test_numbers_still_promote_as_numbers(tmp_path):
    dtypes = set()
    recorded(
        lambda: dtypes.add(((torch.arange(3) * 0.5).dtype, (torch.arange(3).char() + 1).dtype)), tmp_path
    )
    assert dtypes == {(torch.float32, torch.int8)}


def test_ranges_are_saved_but_contents_only_on_request(tmp_path):
    table, indices = torch.ones(20, 2), torch.arange(16).view(4, 4)[1:, 1::2].t()

    def step():
        torch.embedding(table, indices)
        table[:, indices[0] % 2]

    result = recorded(step, tmp_path)
    assert json.loads(attribute(result.named("aten::embedding")[0], "tensor_range")) == {"1": [4, 15]}
    assert list(result.resources.glob("*.dat")) == []

    result = recorded(step, tmp_path, save_data=True)
    [embedded], [indexed] = result.saved("aten::embedding", "data"), result.saved("aten::index", "data")
    assert list(embedded) == ["1"]
    assert numpy.fromfile(result.resources / embedded["1"], "int64").tolist() == [5, 9, 13, 7, 11, 15]
    assert list(indexed) == ["2"]  # The undefined tensor of the `:` counts.
    assert numpy.fromfile(result.resources / indexed["2"], "int64").tolist() == [1, 1, 1]


@pytest.mark.parametrize("options", [{"dtype": torch.uint16}, {"dtype": torch.int64, "device": "meta"}])
def test_a_tensor_without_a_range_does_not_cut_the_trace_short(options, tmp_path):
    tensor = torch.zeros(4, **options)
    result = recorded(lambda: (tensor.view(2, 2), torch.ones(2).cos()), tmp_path)
    assert len(result.named("aten::cos")) == 1
    assert all(node["ctrl_deps"] for node in result.nodes)


def test_steps_that_end_inside_a_label_leave_no_orphans(tmp_path):
    with record(tmp_path, **SHORT) as recorder:
        while not recorder.done:
            with torch.profiler.record_function("batch"):
                torch.ones(2).cos()
                recorder.step()
    result = Recorded(tmp_path)
    assert len(result.named("aten::cos")) == 1
    assert {node["ctrl_deps"] for node in result.nodes} <= {node["id"] for node in result.nodes}


def test_a_label_that_breaks_the_json_does_not_break_the_sidecar(tmp_path):
    with record(tmp_path, **SHORT) as recorder:
        while not recorder.done:
            with torch.profiler.record_function('a "quoted"\nlabel\\'):
                torch.ones(2).add(1e-9, alpha=1e-8)
            recorder.step()
    saved = json.loads((tmp_path / "rank0.recording.json").read_text())["nodes"].values()
    assert {"scalars": {"2": 1e-8}, "numbers": {"1": 1e-9}} in saved


def test_a_busy_thread_is_not_disturbed(tmp_path):
    stop, values = threading.Event(), set()

    def load():
        while not stop.is_set():
            values.add((torch.ones(1) / 4).item())

    loader = threading.Thread(target=load)
    loader.start()
    try:
        result = recorded(lambda: torch.ones(2) * 3.5, tmp_path)
        assert loader.is_alive()
    finally:
        stop.set()
        loader.join()
    assert result.saved("aten::mul", "numbers") == [{"1": 3.5}]
    assert values == {0.25}


def test_a_thread_is_not_held_up_while_another_does_the_recorders_work():
    done = threading.Event()

    def ask():
        with captures.held_off():
            done.set()

    with captures.held_off():
        threading.Thread(target=ask).start()
        assert done.wait(5)


def test_kernels_come_and_go_under_a_thread_that_keeps_dispatching():
    stop, values, interval = threading.Event(), set(), sys.getswitchinterval()

    def load():
        while not stop.is_set():
            values.add((torch.ones(1) / 4).item())

    loader, pauser = threading.Thread(target=load), ThreadPauser()
    loader.start()
    try:
        for _ in range(30):
            with watching(
                [torch.ops.aten.div.Tensor], lambda *_: pauser.wait_if_paused(), None, pauser.others_paused
            ):
                time.sleep(0.002)
        assert loader.is_alive()
    finally:
        stop.set()
        loader.join()
    assert values == {0.25} and sys.getswitchinterval() == interval


def test_page_faults_of_the_original_are_counted_and_explain_a_faster_replay(tmp_path):
    def step():
        with mmap.mmap(-1, 4000 * mmap.PAGESIZE) as fresh:
            fresh[:: mmap.PAGESIZE] = bytes(4000)
        torch.ones(2) * 3.5

    recorded(step, tmp_path)
    result = etreplay.replay(tmp_path, iters=2)
    assert result.original.page_faults >= 4000 > result.step.page_faults
    (tmp_path / "rank0.kineto.json").unlink()  # So that no whole step incurs them.
    assert "page_faults" in [warning.code for warning in etreplay.replay(tmp_path, iters=2).warnings]


def test_another_threads_ops_within_a_step_are_not_disturbed(tmp_path):
    values = set()

    def load():
        values.update((torch.ones(1) / 4).item() for _ in range(20))

    def step():
        loader = threading.Thread(target=load)
        loader.start()
        loader.join()
        torch.ones(2) * 3.5

    assert recorded(step, tmp_path).saved("aten::mul", "numbers") == [{"1": 3.5}]
    assert values == {0.25}


def test_recording_again_replaces_every_old_file_and_no_other(tmp_path):
    recorded(lambda: torch.arange(3).sin(), tmp_path, save_data=True)
    for own, other in zip(files_of(0), files_of(1), strict=True):
        content = (tmp_path / own).read_bytes().replace(b'"world_size":1', b'"world_size":2')
        for name in (own, other):
            (tmp_path / name).write_bytes(content)
    (tmp_path / "notes.txt").write_text("{}")
    result = recorded(lambda: torch.ones(3).cos(), tmp_path)
    assert [name for name in listing(tmp_path) if "resources" not in name] == ["notes.txt", *files_of(0)]
    assert not list(tmp_path.glob("*/*.dat"))
    assert (len(result.named("aten::sin")), len(result.named("aten::cos"))) == (0, 1)


def test_a_recorder_that_was_never_left_gives_way(tmp_path):
    abandoned = record(tmp_path, **SHORT).__enter__()
    for _ in range(TRACED_STEP):
        abandoned.step()
    assert len(recorded(lambda: torch.ones(3).cos(), tmp_path).named("aten::cos")) == 1


@pytest.mark.parametrize("steps", range(TRACED_STEP + 1))
def test_too_few_steps_are_explained_and_keep_the_old_recording(steps, tmp_path):
    recorded(lambda: torch.ones(3).cos(), tmp_path)
    with (
        pytest.raises(InputError, match=f"after {steps} steps.*takes 5"),
        record(tmp_path, **SHORT) as recorder,
    ):
        for _ in range(steps):
            recorder.step()
    assert len(Recorded(tmp_path).named("aten::cos")) == 1
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("failing_step", range(TRACED_STEP + 1))
def test_an_error_passes_through_and_leaves_only_finished_files(failing_step, tmp_path):
    with pytest.raises(ZeroDivisionError), record(tmp_path, **SHORT) as recorder:
        for index in range(10):
            torch.ones(2).cos() * (1 / (failing_step - index))
            recorder.step()
    assert not torch.autograd._profiler_enabled()
    if failing_step < TRACED_STEP:
        assert listing(tmp_path) == []
    else:
        result = Recorded(tmp_path)
        assert (result.sidecar["complete"], result.sidecar["step_ms"]) == (False, [])
        assert len(result.named("aten::cos")) == 1


@pytest.mark.parametrize("profiled_step", range(TRACED_STEP + 1))
def test_the_programs_own_profiler_goes_first(profiled_step, tmp_path):
    steps, seen = iter(range(100)), []

    def step():
        torch.ones(2).cos()
        if next(steps) == profiled_step:
            with torch.profiler.profile() as profiler:
                torch.ones(2).sin()
            seen.extend(event.name for event in profiler.events())

    result = recorded(step, tmp_path)
    assert "aten::sin" in seen
    assert (len(result.named("aten::sin")), len(result.named("aten::cos"))) == (0, 1)


def test_the_programs_own_observer_is_left_alone(tmp_path):
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(tmp_path / "own.json"))
    try:
        with pytest.raises(InputError, match="ExecutionTraceObserver of its own"):
            recorded(lambda: torch.ones(2), tmp_path / "ours")
        observer.start()
        torch.ones(2).sin()
    finally:
        observer.unregister_callback()
    assert "aten::sin" in [node["name"] for node in nodes_of(tmp_path / "own.json")]


def test_bad_arguments_fail_before_any_step(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="it is a file"):
        record(tmp_path / "file").__enter__()
    with pytest.raises(InputError, match="iters is 0"):
        record(tmp_path, iters=0)


@pytest.mark.parametrize("kind", ["subclass", "uint64", "uint32", "meta", "sparse"])
def test_a_tensor_without_a_range_costs_no_other_tensor_its_own(tmp_path, kind):
    from torch.testing._internal.two_tensor import TwoTensor

    numbers, indices = torch.arange(3), torch.tensor([4, 7])
    odd = {
        "subclass": TwoTensor(numbers, numbers),
        "uint64": numbers.to(torch.uint64),
        "uint32": numbers.to(torch.uint32),
        "meta": numbers.to("meta"),
        "sparse": numbers.to_sparse(),
    }[kind]
    result = recorded(lambda: (odd.clone(), indices.neg()), tmp_path)
    assert result.labels("ProfilerStep#") == [f"ProfilerStep#{TRACED_STEP}"]
    [negation] = [node for node in open_job(tmp_path).read().nodes if node.name == "aten::neg"]
    assert negation.inputs[0].range == (4, 7)


def test_the_programs_own_min_and_max_are_left_alone(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    numbers, seen = torch.tensor([4, 7]), set()
    pair = TwoTensor(numbers, numbers + 1)
    recorded(
        lambda: seen.add((numbers.min().item(), pair.max().b.item(), int(numbers.aminmax(dim=0).max))),
        tmp_path,
    )
    assert seen == {(4, 8, 7)}


def test_saving_contents_leaves_the_tensor_resizable(tmp_path):
    def step():
        indices = torch.arange(3)
        indices.neg()
        indices.resize_(1000)

    assert all(recorded(step, tmp_path, save_data=True).saved("aten::neg", "data"))


X, INDICES = torch.linspace(-1, 1, 16).view(4, 4), torch.tensor([0, 2, 1])


@pytest.mark.parametrize("save_data", [False, True])
@pytest.mark.parametrize(
    "compute",
    [
        torch.inference_mode()(lambda: (X * 2.5).div_(3)[INDICES]),
        lambda: (X.to_sparse() * 2.5).to_dense(),
        lambda: torch.vmap(torch.func.grad(lambda row: (row * 2.5).sin().sum()))(X),
        lambda: torch.add(X, 2.5, out=torch.empty(0)) + X // 0.3 + (1 - X) + X.half() * 1e-3,
        lambda: (INDICES % 2 | 1) * 2.5 + (INDICES << 1) + torch.where(INDICES > 0, INDICES, 3) + 2**INDICES,
        lambda: (X * 1j).conj() * 2.5,
    ],
    ids=["inference", "sparse", "vmap", "overloads", "integers", "conjugate"],
)
def test_watched_ops_give_the_same_results(compute, save_data, tmp_path):
    results = []
    saved = recorded(lambda: results.append(compute()), tmp_path, save_data=save_data).sidecar["nodes"]
    torch.testing.assert_close(results[TRACED_STEP], results[0], rtol=0, atol=0)
    assert any(entry.get("numbers") == {"1": 2.5} for entry in saved.values())
