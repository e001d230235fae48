import pytest
import torch

import etreplay
from benchmarks.gpu_check.parts import TORCHRUN
from tests.cuda.steps import replayed
from tests.distributed.launching import QUICK, Command
from tests.observe import observe
from tests.replaying import codes, recorded

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")]


def test_two_gpus_in_one_process(tmp_path):
    square = torch.randn(64, 64, device="cuda:0")
    assert "fewer_gpus" not in codes(replayed(observe(lambda: square.sin().to("cuda:1").cos(), tmp_path)))


def test_the_recorder_waits_for_every_gpu_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("NULL_GPU_KERNEL_US", "20000")  # About what the product takes on a real GPU.
    large, idle = torch.randn(8192, 8192, device="cuda:1"), []

    def step():
        idle.append(torch.cuda.current_stream(1).query())
        large @ large

    torch.cuda.synchronize(1)
    recorded(step, tmp_path)
    assert idle[2:] == [True] * 5  # Nothing waits after the first step of warm-up.


@pytest.mark.slow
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
