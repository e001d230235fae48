"""Whole commands on a GPU."""

import json
import re
import sys

import pytest
import torch

import etreplay
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.cli.main import main
from tests.distributed.launching import ROOT, Command
from tests.export.exporting import export, run_alone
from tests.observe import observe
from tests.replaying import assert_whole, codes, edited, rename

pytestmark = pytest.mark.gpu
TRACES = ROOT / "traces"


@pytest.mark.parametrize(("name", "repeats"), [("gpt2", 1), ("resnet", 2)])
def test_a_cpu_trace_moves_to_the_gpu(name, repeats):
    result = etreplay.replay(TRACES / name, device="cuda", iters=2, repeats=repeats, verify=True)
    assert_whole(result)
    assert sum(op.replay_us for op in result.ops if op.clock == "device") > 0
    assert result.memory.peak_bytes > result.memory.input_bytes > 0
    assert "other_hardware" in {warning.code for warning in result.warnings}


def test_a_script_with_two_streams(tmp_path):
    square, side = torch.randn(512, 512, device="cuda"), torch.cuda.Stream()

    def step():
        first = square @ square
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            return first @ square

    script = export(record_plain(step, tmp_path), "python", tmp_path / "step.py")
    calls = re.findall(r"^ +streams\.(\w+)\(", script.read_text(), re.MULTILINE)
    assert calls == ["fork", "record", "switch", "wait", "hold", "join"] and len(run_alone(script)) == 2


def test_a_script_for_a_transformer(tmp_path):
    trace = record_plain(WORKLOADS["gpt2"].build("cuda"), tmp_path)
    script = export(trace, "python", tmp_path / "step.py")
    assert "device='cuda:0'" in script.read_text() and len(run_alone(script)) == 2


def test_an_error_on_the_device_is_blamed_on_its_own_op(tmp_path):
    flag = torch.ones((), device="cuda")

    def step():
        torch._assert_async(flag < 100)
        flag.cos().item()

    trace = edited(observe(step, tmp_path), rename("aten::lt", "aten::gt"))
    command = Command("-m", "etreplay", trace, NULL_GPU_FAULTY_KERNEL="_assert_async").finish()
    assert command.status == 3 and "Traceback" not in command.stderr
    assert re.search(r"error: node \d+ \(aten::_assert_async\) .* failed: CUDA error", command.stderr)


def test_an_unmodified_script_is_recorded_and_each_mode_gets_a_process_that_never_profiled(tmp_path):
    trace, script = tmp_path / "trace", ROOT / "examples/train.py"
    assert Command("-m", "etreplay", "record", "-o", trace, "--", sys.executable, script).finish().status == 0
    flags = ["--mode", "eager,cuda-graph", "--strict", "--verify", "--json", tmp_path / "r.json"]
    command = Command("-m", "etreplay", trace, *flags).finish()
    assert command.status == 0, command.stderr
    for mode in ("eager", "cuda-graph"):
        result = etreplay.Result.load(tmp_path / f"r.{mode}.json")
        assert result.settings["device"] == "cuda" and "profiler_attached" not in codes(result)


def test_ab_of_eager_mode_against_a_cuda_graph(tmp_path):
    square = torch.randn(256, 256, device="cuda")
    trace = record_plain(lambda: [square @ square for _ in range(20)], tmp_path / "trace")
    flags = ["--new-mode", "cuda-graph", "--repeats", "3", "--json", str(tmp_path / "verdict.json")]
    assert main(["ab", str(trace), *flags]) in (0, 1)
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert verdict["new"]["replayed"] == 20 and len(verdict["new"]["process_ms"]) == 3
    assert {"name": "settings.mode", "base": "eager", "new": "cuda-graph"} in verdict["differences"]
