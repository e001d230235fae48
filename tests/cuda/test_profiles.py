"""GPU times of single ops, and comparing kernels with the original's profile."""

from pathlib import Path

import pytest
import torch

import etreplay
from etreplay.analysis.breakdown.original import coverage_by_time
from etreplay.cli.main import main
from etreplay.measure.ops import calls
from etreplay.runtime import profiling
from tests.cuda.steps import replayed, rewrite
from tests.ops.benchmarking import ops
from tests.replaying import codes, recorded

pytestmark = pytest.mark.gpu


@pytest.fixture
def trace(tmp_path):
    values = torch.randn(4096, device="cuda")
    return recorded(
        lambda: (values.sin().cos(), torch.zeros(4, 4, device="cuda").t().contiguous()), tmp_path / "trace"
    )


def kernels(profile, word=""):
    events = (
        event for event in profile["traceEvents"] if event.get("cat") == "kernel" and word in event["name"]
    )
    return sorted(events, key=lambda event: event["ts"])


@pytest.fixture
def tampering(monkeypatch):
    """Call it with a function that changes each profile that a replay takes."""
    export = torch.autograd.profiler.profile.export_chrome_trace

    def install(change):
        def export_changed(profiler, path):
            export(profiler, path)
            rewrite(Path(path), change)

        monkeypatch.setattr(torch.autograd.profiler.profile, "export_chrome_trace", export_changed)

    return install


def losing(word, count):
    return lambda profile: [profile["traceEvents"].remove(each) for each in kernels(profile, word)[:count]]


def times(result):
    return {op.name.removeprefix("aten::"): op.replay_us for op in result.ops}


def test_each_kernel_counts_once(trace, tampering):
    tampering(lambda profile: [each.update(dur=7) for each in kernels(profile)])
    assert times(replayed(trace)) == {"sin": 7, "cos": 7, "zeros": 7, "t": 0, "contiguous": 7}


def test_a_lost_kernel_is_taken_from_another_step(trace, tampering):
    tampering(losing("sin", 2))
    result = replayed(trace)
    assert times(result)["sin"] > 0 and "kernels_lost" not in codes(result)


def test_a_kernel_that_is_always_lost_has_no_time(trace, tampering):
    tampering(losing("sin", None))
    result = replayed(trace)
    assert times(result)["sin"] is None and times(result)["cos"] > 0 and "kernels_lost" in codes(result)


def test_the_originals_lost_kernel_is_taken_from_another_step(trace):
    rewrite(trace / "rank0.kineto.json", losing("sin", 1))
    row = replayed(trace).ops[0]
    assert (row.name, row.original_clock) == ("aten::sin", "device") and row.original_us > 0


def test_an_original_whose_kernel_is_always_lost_has_no_time(trace):
    rewrite(trace / "rank0.kineto.json", losing("sin", None))
    row = replayed(trace).ops[0]
    assert (row.name, row.original_us) == ("aten::sin", None) and row.original_host_us > 0


@pytest.mark.parametrize("change", [{"name": "other"}, {"grid": [9, 9, 9]}, {"block": [1, 1, 1]}])
def test_verify_compares_names_and_grids(trace, change, capfd):
    def edit(profile):
        for each in kernels(profile, "cos"):
            (each if "name" in change else each["args"]).update(change)

    rewrite(trace / "rank0.kineto.json", edit)
    [mismatch] = etreplay.replay(trace, iters=1, verify=True).verification.mismatches
    assert (mismatch.name, mismatch.what) == ("aten::cos", "kernels")
    assert str(*change.values()) in mismatch.recorded
    assert main([str(trace), "--verify", "--iters", "1"]) == 3


def test_verify_finds_a_kernel_that_no_op_launched_unless_it_is_held(tmp_path):
    values = torch.randn(8, device="cuda")
    trace = recorded(lambda: (values.sin(), values.cos(), torch.cuda._sleep(1000)), tmp_path)
    held = etreplay.replay(trace, iters=1, verify=True)
    assert held.verification.mismatches == [] and "spin_kernel" in held.coverage.skipped[0].name
    [mismatch] = etreplay.replay(trace, iters=1, verify=True, skip="aten::sin").verification.mismatches
    assert "spin_kernel" in mismatch.recorded


def test_kernels_of_another_gpu_are_not_compared_and_that_is_said(trace):
    rewrite(
        trace / "rank0.kineto.json",
        lambda profile: [each.update(name="V100") for each in profile["deviceProperties"]],
    )
    result = replayed(trace)
    assert "kernels" not in result.verification.checks and "kernels_not_compared" in codes(result)


def test_batches_of_other_shapes_are_no_mismatch(tmp_path):
    batches = iter([torch.randn(size << 12, device="cuda") for size in range(1, 9)])
    assert "kernels" in replayed(recorded(lambda: next(batches).sin(), tmp_path, steps=1)).verification.checks


def test_no_op_is_timed_after_the_profiler_has_attached(trace, tmp_path, monkeypatch):
    order = []
    for module, name in ((profiling, "activities"), (calls, "time_once")):
        original = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, call=original: order.append(call.__name__) or call(*args)
        )
    result = ops(trace, tmp_path)
    assert set(order) == {"time_once", "activities"} and order == sorted(order, reverse=True)
    assert "profiler_attached" in {warning["code"] for warning in result["warnings"]}  # By the recorder.


def test_the_work_in_a_cuda_graph_lowers_coverage(tmp_path):
    values, graph = torch.randn(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        values.sin_().cos_().tan_()
    trace = recorded(lambda: (values.neg_(), graph.replay()), tmp_path)
    rewrite(trace / "rank0.kineto.json", lambda profile: [each.update(dur=1) for each in kernels(profile)])
    result = etreplay.replay(trace, iters=1)
    assert [skip.name for skip in result.coverage.skipped] == ["CUDA graph launch"]
    assert coverage_by_time(result) == 0.25
