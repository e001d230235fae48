"""The CUDA paths that belong to no one mode."""

import json
from pathlib import Path

import pytest
import torch

import etreplay
from benchmarks.generated_job import RankTrace
from benchmarks.zoo import record_plain
from etreplay.cli.main import main
from etreplay.runtime.eager import Eager
from tests.export.exporting import export, run_alone
from tests.observe import observe
from tests.replaying import assert_whole

pytestmark = pytest.mark.gpu
TRACES = Path(__file__).parents[2] / "traces"


@pytest.mark.parametrize(("name", "repeats"), [("gpt2", 1), ("resnet", 2)])
def test_a_cpu_trace_moves_to_the_gpu(name, repeats):
    result = etreplay.replay(TRACES / name, device="cuda", iters=2, repeats=repeats, verify=True)
    assert_whole(result)
    assert sum(op.replay_us for op in result.ops if op.clock == "device") > 0
    assert result.memory.peak_bytes > result.memory.input_bytes > 0
    assert "other_hardware" in {warning.code for warning in result.warnings}


def test_switches_hold_during_the_replay_alone_and_a_profile_has_kernels(tmp_path, monkeypatch):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark

    square, before, seen, step = torch.randn(64, 64, device="cuda"), switches(), set(), Eager.step
    monkeypatch.setattr(Eager, "step", lambda runner: (seen.add(switches()), step(runner))[1])
    trace, profile = observe(lambda: square @ square, tmp_path), tmp_path / "replayed.json"
    etreplay.replay(trace, iters=2, tf32=not before[0], cudnn_benchmark=not before[1], profile=profile)
    assert (seen, switches()) == ({(not before[0], not before[1])}, before)
    assert any(event.get("cat") == "kernel" for event in json.loads(profile.read_text())["traceEvents"])


def test_a_collective_is_captured(tmp_path):
    trace = RankTrace(0, {"0": [0]})
    trace.wait(trace.all_reduce(reduced := trace.full(2.0, 4)))
    trace.total(reduced, 8)
    trace.save(tmp_path)
    result = etreplay.replay(tmp_path, device="cuda", mode="cuda-graph", iters=2, verify=True)
    assert_whole(result)
    assert (result.plan["graphs"], [each["name"] for each in result.plan["breaks"]]) == (1, ["aten::item"])
    assert result.collectives[0].replay_us > 0


def test_a_script_with_two_streams(tmp_path):
    square, side = torch.randn(512, 512, device="cuda"), torch.cuda.Stream()

    def step():
        first = square @ square
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return first @ square

    script = export(record_plain(step, tmp_path), "python", tmp_path / "step.py")
    assert "lanes.switch(1)" in script.read_text() and len(run_alone(script)) == 2


def test_two_gpus_in_one_process(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    square = torch.randn(64, 64, device="cuda:0")
    trace = observe(lambda: square.sin().to("cuda:1").cos(), tmp_path)
    result = etreplay.replay(trace, iters=2, verify=True)
    assert_whole(result)
    assert "fewer_gpus" not in {warning.code for warning in result.warnings}


def test_ab_of_eager_mode_against_a_cuda_graph(tmp_path):
    square = torch.randn(256, 256, device="cuda")
    trace = record_plain(lambda: [square @ square for _ in range(20)], tmp_path / "trace")
    flags = ["--new-mode", "cuda-graph", "--repeats", "3", "--json", str(tmp_path / "verdict.json")]
    assert main(["ab", str(trace), *flags]) in (0, 1)
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert verdict["new"]["replayed"] == 20 and len(verdict["new"]["process_ms"]) == 3
    assert {"name": "settings.mode", "base": "eager", "new": "cuda-graph"} in verdict["differences"]
