"""The whole step. Sleeps stand for the host's work, so long that no noise can hide or mimic one."""

import json
import mmap
import sys
import time

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import etreplay
from etreplay.cli.main import main
from etreplay.graph.autograd import autograd_nodes, ops_with_hooks
from etreplay.report.replay.summary import brief_document
from tests.modes.preparing import graph_of
from tests.observe import observe
from tests.replaying import codes, host_pauses, recorded

PAUSE_MS = 60
VALUES = torch.randn(64)


def pause():
    time.sleep(PAUSE_MS / 1e3)


def with_a_pause():
    waves = VALUES.sin()
    pause()
    return waves.cos().exp()


class SlowData:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        pause()
        return VALUES


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return recorded(with_a_pause, tmp_path_factory.mktemp("paused"))


def test_host_work_is_spent_where_it_fell(trace):
    [(before, time_ms)] = host_pauses(trace)
    assert before == "aten::cos" and time_ms >= 0.9 * PAUSE_MS


def test_it_counts_in_the_whole_step_and_the_headline_but_not_in_the_step(trace):
    result = etreplay.replay(trace, iters=3)
    whole = result.whole_step
    assert result.step.median_ms < 0.9 * PAUSE_MS <= whole.host_ms <= min(whole.samples_ms[0])
    assert [len(repeat) for repeat in whole.samples_ms] == [3]
    assert f"replays in {whole.median_ms:#.4g} ms" in brief_document(result).headline
    assert list(result.to_pandas("steps").whole_ms) == whole.samples_ms[0]


def test_the_recorded_total_does_not_stretch_a_sleep(tmp_path):
    sidecar = recorded(with_a_pause, tmp_path) / "rank0.recording.json"
    sidecar.write_text(json.dumps(json.loads(sidecar.read_text()) | {"step_ms": [100.0 * PAUSE_MS]}))
    result = etreplay.replay(tmp_path, iters=1)
    assert result.whole_step.host_ms < result.original.step_ms / 10


def test_repeats_are_pooled_and_saved(trace, tmp_path):
    etreplay.replay(trace, iters=2, warmup=0, repeats=2).save(tmp_path / "result.json")
    whole = etreplay.Result.load(tmp_path / "result.json").whole_step
    assert [len(repeat) for repeat in whole.samples_ms] == [2, 2] and whole.host_ms >= 0.9 * PAUSE_MS


def test_a_subgraph_has_only_its_own_host_work(tmp_path):
    def step():
        pause()
        with torch.profiler.record_function("part"):
            with_a_pause()
        pause()
        VALUES.tan()

    assert [before for before, _ in host_pauses(recorded(step, tmp_path), subgraph="part")] == ["aten::cos"]


def test_a_region_drops_the_models_host_work_and_keeps_the_data_loading(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    batches = iter(DataLoader(SlowData()))

    def step():
        waves = VALUES.sin() + next(batches)
        pause()
        return waves.cos()

    trace = recorded(step, tmp_path)
    assert len(host_pauses(trace)) == 2
    [(_, time_ms)] = host_pauses(trace, mode="pt2")
    assert time_ms >= 0.9 * PAUSE_MS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts and incurs them")
def test_page_faults_are_incurred_again(tmp_path):
    def step():
        with mmap.mmap(-1, 3000 * mmap.PAGESIZE) as fresh:
            fresh[:: mmap.PAGESIZE] = bytes(3000)
        return VALUES.sin()

    result = etreplay.replay(recorded(step, tmp_path), iters=2)
    assert result.whole_step.page_faults == pytest.approx(3000, rel=0.1)
    assert result.whole_step.page_fault_ms > 0 and result.step.page_faults < 300
    assert "page_faults" not in codes(result)


def test_without_a_profile_it_is_null_and_the_output_says_why(tmp_path, capsys):
    path, saved = observe(VALUES.sin, tmp_path), tmp_path / "result.json"
    for profile_file in tmp_path.rglob("*kineto*"):
        profile_file.unlink()
    assert main([str(path), "--iters", "1", "--json", str(saved)]) == 0
    assert json.loads(saved.read_text())["whole_step"] is None
    output = " ".join(capsys.readouterr().out.split())
    assert "without host time" in output and "ops alone, since no profile shows" in output


def test_other_reasons_for_having_none(trace):
    assert "--skip" in etreplay.replay(trace, iters=1, skip=["aten::cos"]).original.no_host_time
    with profile(activities=[ProfilerActivity.CPU]):
        result = etreplay.replay(trace, iters=1)
    assert result.whole_step is None and "calling program" in result.original.no_host_time
    assert etreplay.replay(trace, dry_run=True).whole_step is None


def test_autograds_nodes_are_counted_where_they_were_made(tmp_path):
    weights = torch.randn(64, requires_grad=True)
    graph = graph_of(observe(lambda: (weights.sin(), VALUES.cos(), weights.exp(), VALUES.tan()), tmp_path))
    assert list(autograd_nodes(graph).values()) == [1, 0, 1, 0]


@pytest.mark.parametrize("recomputes", [False, True])
def test_only_a_step_that_recomputes_has_hooks_inside_its_ops(recomputes, tmp_path):
    x = torch.ones(4, requires_grad=True)

    def block(x):
        return x.sin().exp().tanh().cos()

    def step():
        (checkpoint(block, x, use_reentrant=False) if recomputes else block(x)).sum().backward()

    graph = graph_of(observe(step, tmp_path))
    hooked = {op.name for op in graph.ops if op.id in ops_with_hooks(graph)}
    assert "aten::sin" in hooked if recomputes else not hooked
