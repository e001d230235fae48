import pytest
import torch

import etreplay
from benchmarks.gpu_check.parts import TORCHRUN
from tests.cuda.steps import keep_busy, recorded_step_ms, replayed
from tests.distributed.launching import QUICK, Command
from tests.observe import observe
from tests.replaying import codes

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


def test_two_gpus_in_one_process(tmp_path):
    square = torch.randn(64, 64, device="cuda:0")
    assert "fewer_gpus" not in codes(replayed(observe(lambda: square.sin().to("cuda:1").cos(), tmp_path)))


def test_the_recorder_times_the_busiest_gpu(tmp_path):
    torch.ones(1, device="cuda:0")

    def step():
        with torch.cuda.device(1):
            keep_busy(20)
        torch.ones(1, device="cuda:0")

    assert recorded_step_ms(step, tmp_path) == pytest.approx(20, rel=0.2)


def test_nccl_replays_every_kind_of_collective(tmp_path):
    job = tmp_path / "job"
    recording = Command(
        *TORCHRUN, 2, "-m", "benchmarks.zoo.distributed", "all_collectives", job, "--device", "cuda"
    )
    assert recording.finish().status == 0, recording.stderr
    command = Command("-m", "etreplay", job, *QUICK, "--verify", "--strict", "--json", tmp_path / "r.json")
    assert (command.finish().status, command.strays) == (0, []), command.stderr
    result = etreplay.Result.load(tmp_path / "r.json")
    assert "kernels" in result.verification.checks
    assert result.collectives and all(row.replay_us is not None for row in result.collectives)
    assert all(row.replayed == row.recorded for row in result.verification.scalars)
