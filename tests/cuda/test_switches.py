"""Global switches that choose kernels, and noticing when the kernels are other ones."""

import pytest
import torch

import etreplay
from benchmarks.gpu_check.profiles import last_step
from benchmarks.zoo import record_plain
from etreplay.core import switches
from etreplay.runtime.runner import Runner
from tests.cuda.steps import replay_in_process, replayed
from tests.distributed.launching import Command
from tests.observe import observe
from tests.replaying import codes, recorded

pytestmark = pytest.mark.gpu

NEW_STYLE = """
import sys, torch, etreplay
torch.backends.fp32_precision = "tf32"
torch.backends.cudnn.conv.fp32_precision = "ieee"
square = torch.randn(256, 256, device="cuda")
with etreplay.record(sys.argv[1], warmup=1, iters=1, profiled=1) as recorder:
    while not recorder.done:
        square @ square
        recorder.step()
for tf32 in (None, False):
    result = etreplay.replay(sys.argv[1], iters=1, verify=True, tf32=tf32)
    print(len(result.verification.mismatches), torch.backends.cuda.matmul.fp32_precision)
"""


@pytest.fixture
def deterministic_trace(tmp_path):
    table, rows = torch.randn(64, 8, device="cuda"), torch.randint(64, (32,), device="cuda")
    with switches.set_to({"deterministic": True}):
        return recorded(
            lambda: table.index_add(0, rows, torch.empty(32, 8, device="cuda").fill_(1)), tmp_path
        )


def test_deterministic_algorithms_are_restored_for_the_replay_alone(deterministic_trace):
    assert "kernels" in replayed(deterministic_trace).verification.checks
    assert not torch.are_deterministic_algorithms_enabled()


def test_other_kernels_are_a_warning_and_with_verify_a_mismatch(deterministic_trace):
    assert "other_kernels" not in codes(etreplay.replay(deterministic_trace, iters=1))
    (deterministic_trace / "rank0.recording.json").unlink()
    assert "other_kernels" in codes(etreplay.replay(deterministic_trace, iters=1))
    mismatches = etreplay.replay(deterministic_trace, iters=1, verify=True).verification.mismatches
    assert {each.name for each in mismatches if each.what == "kernels"} == {"aten::index_add", "aten::empty"}


def test_options_hold_during_the_replay_alone(tmp_path, monkeypatch):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark

    square, before, seen, step = torch.randn(64, 64, device="cuda"), flags(), set(), Runner.step
    monkeypatch.setattr(Runner, "step", lambda runner: (seen.add(flags()), step(runner))[1])
    trace = observe(lambda: square @ square, tmp_path)
    replay_in_process(trace, iters=2, tf32=not before[0], cudnn_benchmark=not before[1])
    assert (seen, flags()) == ({(not before[0], not before[1])}, before)


def test_a_fresh_process_gets_the_switches_that_its_caller_has_set(tmp_path):
    square = torch.randn(1024, 1024, device="cuda")
    trace, profile = observe(lambda: square @ square, tmp_path), tmp_path / "replayed.json"
    with switches.set_to({"tf32": True}):
        result = etreplay.replay(trace, iters=1, profile=profile)
    assert "profiler_attached" not in codes(result) and "tf32" in last_step(profile)[-1]["name"]


def test_a_caller_that_set_fp32_precision(tmp_path):
    command = Command("-c", NEW_STYLE, tmp_path).finish()
    assert command.stdout.split() == ["0", "tf32", "1", "tf32"], command.stderr


@pytest.mark.parametrize("allowed", [True, False])
def test_a_bare_traces_profile_gives_tf32_away(tmp_path, allowed):
    square = torch.randn(1024, 1024, device="cuda")
    with switches.set_to({"tf32": allowed}):
        trace = record_plain(lambda: square @ square, tmp_path)
    result = replayed(trace)
    assert bool(result.settings["tf32"]) == allowed and "tf32_in_profile" not in codes(result)
    assert ("tf32_in_profile" in codes(etreplay.replay(trace, tf32=False, dry_run=True))) == allowed
