"""Held work, opened graphs, equivalents, and the memory of profiles."""

import json
import os
from functools import partial

import pytest
import torch
from torch import nn

import etreplay
from benchmarks.held.ranks import LENGTHS, nccl_tests_output
from benchmarks.timeline.jobs import record
from etreplay.operators.equivalents.table import EQUIVALENTS
from tests.cuda.steps import keep_busy, recorded_step_ms, replay_in_process
from tests.operators.equivalent_calls import CASES
from tests.operators.test_equivalents import NORM, installed
from tests.replaying import assert_whole

pytestmark = pytest.mark.gpu
known_lengths = pytest.mark.skipif("NULL_GPU" not in os.environ, reason="the kernels' lengths must be known")


def profiled(step, path, steps=3):
    with torch.profiler.profile(record_shapes=True) as profiler:
        for number in range(steps):
            with torch.profiler.record_function(f"ProfilerStep#{number}"):
                step()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(path))
    return path


@pytest.mark.parametrize("mode", ["eager", "cuda-graph", "pt2", "pt2-cuda-graph"])
def test_held_kernels_keep_their_streams_and_their_waits(tmp_path, mode):
    """A launch with no op runs beside an unknown op, and a later one waits for both: 20 ms and then 10."""
    side, x = torch.cuda.Stream(), torch.ones(64, device="cuda")

    def step():
        side.wait_stream(torch.cuda.current_stream())
        y = x.sin()
        with torch.cuda.stream(side):
            keep_busy(20)
        unknown(y, 12)
        torch.cuda.current_stream().wait_stream(side)
        unknown(y.cos(), 10)

    with installed("gone::busy(Tensor(a!) x, int ms) -> ()", lambda x, ms: keep_busy(ms)) as unknown:
        real_ms = recorded_step_ms(step, tmp_path)
    result = replay_in_process(tmp_path, mode=mode, iters=3)
    assert result.whole_step.median_ms == pytest.approx(real_ms, rel=0.03) and result.step.median_ms < 5
    held_us = sorted(op.held_us for op in result.ops if op.status == "skipped")
    assert held_us == pytest.approx(sorted(op.original_us for op in result.ops if op.held_us), rel=0.03)
    assert len(held_us) == 3 and 0.7 * real_ms < result.whole_step.held_ms <= result.whole_step.median_ms


@known_lengths
def test_one_rank_of_fsdp_stands_for_its_job(tmp_path, monkeypatch):
    for name, value in LENGTHS.items():
        monkeypatch.setenv(name, value)
    (network := tmp_path / "network.txt").write_text(nccl_tests_output(2))
    alone = etreplay.replay(record("fsdp", 2, tmp_path / "job"), rank=1, iters=3)
    fake = etreplay.replay(record("fsdp --fake 2", 1, tmp_path / "fake"), network=network, iters=3)
    for result in (alone, fake):
        assert result.whole_step.median_ms == pytest.approx(alone.original.step_ms, rel=0.03)
        assert result.step.median_ms < 0.97 * alone.original.step_ms
        assert result.memory.peak_bytes == pytest.approx(alone.original.peak_bytes, rel=0.03)


def graphed(batch):
    model, graph = (
        nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda(),
        torch.cuda.CUDAGraph(),
    )
    x = torch.ones(batch, 64, device="cuda")
    with torch.no_grad():
        model(x)

    def capture():
        with torch.no_grad(), torch.cuda.graph(graph):
            model(x)

    return capture, lambda: (x.add_(1), graph.replay(), x.sum())


@pytest.mark.parametrize("is_beside", [True, False], ids=["beside", "in the same file"])
def test_a_graph_replays_from_its_capture(tmp_path, is_beside):
    (capture, step), path = graphed(8), tmp_path / "steps.json"
    if is_beside:
        (tmp_path / "capture_traces").mkdir()
        profiled(capture, tmp_path / "capture_traces/8.json", steps=1)
    profiled(partial(lambda calls: next(calls, step)(), iter([] if is_beside else [capture])), path, steps=4)
    result = replay_in_process(path, iters=2)
    assert result.coverage.skipped == [] and result.settings["mode"] == "cuda-graph"
    names = [op.name.removeprefix("aten::") for op in result.ops]
    assert names == ["add_", "linear", "gelu", "linear", "sum"] and result.plan["graphs"] == 1
    assert result.plan["captured_share"] == pytest.approx(3 / 5)


def test_a_graph_that_two_captures_fit_stays_closed(tmp_path):
    (tmp_path / "capture_traces").mkdir()
    for batch in (8, 16):
        capture, step = graphed(batch)
        profiled(capture, tmp_path / f"capture_traces/{batch}.json", steps=1)
    result = replay_in_process(profiled(step, tmp_path / "steps.json"), iters=1)
    assert [(op.name, bool(op.held_us)) for op in result.ops if op.status == "skipped"] == [
        ("CUDA graph launch", True)
    ]
    assert any("several captures" in each.message for each in result.warnings)


@pytest.mark.parametrize(("size", "rows"), [(8, 8), (9, 16), (3, None), (17, None)])
def test_a_step_takes_the_capture_that_its_batch_is_padded_to(tmp_path, size, rows):
    def labelled(function, batch):
        return torch.profiler.record_function(f"decode bs={batch}")(function)

    (tmp_path / "capture_traces").mkdir()
    for batch in (8, 16):
        capture, step = graphed(batch)
        profiled(labelled(capture, batch), tmp_path / f"capture_traces/{batch}.json", steps=1)
    result = etreplay.replay(profiled(labelled(step, size), tmp_path / "steps.json"), dry_run=True)
    assert [f"[{rows}, 64]" in op.shapes for op in result.ops if op.name == "aten::gelu"] == [True] * bool(
        rows
    )


@pytest.mark.parametrize("name", CASES)
def test_an_equivalent_runs_on_the_gpu_and_can_be_captured(name):
    op, arguments, _ = CASES[name]()
    on_gpu = [each.cuda() if isinstance(each, torch.Tensor) else each for each in arguments]
    function, graph = EQUIVALENTS[op].substitute.function, torch.cuda.CUDAGraph()

    def layouts(results):
        return [
            (each.shape, each.dtype)
            for each in (results if type(results) is tuple else [results])
            if each is not None
        ]

    assert layouts(function(*on_gpu)) == layouts(function(*arguments))
    with torch.cuda.graph(graph):
        function(*on_gpu)


@known_lengths
@pytest.mark.parametrize(("recorded_ms", "status"), [(0.1, "skipped"), (1.0, "substituted")])
def test_an_equivalent_that_is_far_slower_is_held(tmp_path, monkeypatch, recorded_ms, status):
    monkeypatch.setenv("NULL_GPU_KERNEL_US", "200")
    tensors = *torch.ones(2, 8, 16, device="cuda"), torch.ones(16, device="cuda")
    with installed(NORM, lambda *_: keep_busy(recorded_ms)) as norm:
        recorded_step_ms(lambda: norm(*tensors, 1e-6, True), tmp_path)
    [row] = replay_in_process(tmp_path, iters=1).ops
    assert (row.status, bool(row.held_us)) == (status, status == "skipped")


def test_compiled_code_has_its_own_memory_in_a_profile(tmp_path):
    layers = [nn.Linear(256, 256, bias=False) for _ in range(24)]
    model = torch.compile(nn.Sequential(*(each for layer in layers for each in (layer, nn.GELU()))).cuda())
    x = torch.ones(16, 512, 256, device="cuda")
    with torch.no_grad():
        model(x)
        result = replay_in_process(profiled(lambda: model(x), tmp_path / "profile.json"), iters=1)
    assert result.memory.peak_bytes - result.memory.input_bytes < 3 * x.nbytes
    assert result.memory.input_bytes < 4 * x.nbytes


def test_offloaded_activations_leave_the_gpu(tmp_path):
    model = nn.Sequential(*(each for _ in range(12) for each in (nn.Linear(64, 64), nn.GELU()))).cuda()
    x = torch.ones(8192, 64, device="cuda")

    def step():
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            loss = model(x).sum()
        loss.backward()

    step()
    result = replay_in_process(profiled(step, tmp_path / "profile.json"), iters=1)
    assert result.coverage.skipped == [] and result.memory.estimated_peak_bytes < 6 * x.nbytes
    assert sum(op.name == "aten::copy_" for op in result.ops) >= 24


def test_miopens_batch_norm_runs_on_cuda(tmp_path):
    x, norm = torch.ones(4, 8, 6, 6, device="cuda"), nn.BatchNorm2d(8).cuda()
    arguments = (
        x,
        norm.weight.detach(),
        norm.bias.detach(),
        norm.running_mean,
        norm.running_var,
        True,
        0.1,
        1e-5,
    )
    path = profiled(lambda: torch.cudnn_batch_norm(*arguments), tmp_path / "profile.json")
    path.write_text(json.dumps(json.loads(path.read_text())).replace("aten::cudnn_", "aten::miopen_"))
    result = replay_in_process(path, iters=1, verify=True)
    assert_whole(result)
    assert [each.by for each in result.coverage.substitutions] == ["aten::native_batch_norm"]


@pytest.mark.real_values
@pytest.mark.parametrize("name", CASES)
def test_an_equivalent_has_the_references_values_on_the_gpu(name):
    op, arguments, pairs = CASES[name]()
    on_gpu = [each.cuda() if isinstance(each, torch.Tensor) else each for each in arguments]
    results = EQUIVALENTS[op].substitute.function(*on_gpu)
    for original, copy in zip(arguments, on_gpu, strict=True):
        if isinstance(original, torch.Tensor):
            original.copy_(copy)
    for actual, expected in pairs(results):
        torch.testing.assert_close(actual.float().cpu(), expected.detach().float(), rtol=0.04, atol=0.04)


def test_all_of_a_graphed_step_can_be_held(production):
    result = replay_in_process(production / "sglang-decode", hold=("*",), iters=1, warmup=0)
    assert result.settings["mode"] == "cuda-graph" and {op.status for op in result.ops} == {"skipped"}
    assert result.whole_step.held_ms > 0.8 * result.original.step_ms
