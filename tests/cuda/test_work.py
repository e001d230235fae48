"""Host synchronisations are counted from the trace alone, and torch's own detector says where they are."""

import os
import subprocess
import sys

import pytest
import torch

import etreplay
from benchmarks.zoo import WORKLOADS
from etreplay.runtime.capture import Gpu
from tests.analysis.test_work import dry_run, training
from tests.observe import observe
from tests.replaying import recorded

pytestmark = pytest.mark.gpu

CALLS = {
    "item": lambda x, host, mask: x[0].item(),
    "a condition": lambda x, host, mask: bool(x[0]),
    "to the host": lambda x, host, mask: x.cpu(),
    "to the GPU": lambda x, host, mask: host.cuda(),
    "a copy": lambda x, host, mask: x.copy_(host),
    "a new tensor": lambda x, host, mask: torch.tensor([1.0, 2.0], device="cuda"),
    "indices on the host": lambda x, host, mask: x[host.long()],
    "a mask": lambda x, host, mask: x[mask],
    "nonzero": lambda x, host, mask: mask.nonzero(),
    "a number under a mask": lambda x, host, mask: x.__setitem__(mask, 0),
    "non-blocking": lambda x, host, mask: x.copy_(host, non_blocking=True),
    "a scalar on the host": lambda x, host, mask: x * host[0],
    "item on the host": lambda x, host, mask: host[0].item(),
    "a cast": lambda x, host, mask: x.half(),
}


@pytest.mark.parametrize("call", CALLS)
def test_an_op_synchronises_if_torch_says_so(call, tmp_path):
    tensors = torch.ones(4, device="cuda"), torch.ones(4).pin_memory(), torch.ones(4, dtype=torch.bool).cuda()

    def step():
        CALLS[call](*tensors)

    waits = Gpu(torch.device("cuda", 0)).synchronises(step)
    result = etreplay.replay(observe(step, tmp_path), dry_run=True)
    assert sum(op.syncs for op in result.ops) == waits


def test_a_runner_without_a_gpu_fails_an_added_item(tmp_path):
    base = dry_run(training(device="cuda"), tmp_path / "base")
    trace, new = recorded(training("item", "cuda"), tmp_path / "new"), tmp_path / "new.json"
    command = [sys.executable, "-m", "etreplay", trace, "--dry-run", "--device", "cpu", "--json", new]
    subprocess.run(command, check=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    found = etreplay.compare(base, new, by="work")
    assert found.risen == ["host_syncs"] and found.change is None
    assert (found.ops[0].name, found.ops[0].module) == ("aten::item", "0.1")


@pytest.mark.parametrize("name", sorted(WORKLOADS.keys() - {"expert_routing", "kv_sampling"}))
def test_a_second_recording_is_the_same_work(name, tmp_path):
    sides = [dry_run(WORKLOADS[name].build("cuda"), tmp_path / side) for side in "ab"]
    found = etreplay.compare(*sides, by="work", threshold=0, memory_threshold="1%")
    assert found.passed and found.same_work


def test_repeats_time_a_reference_on_the_gpu(tmp_path):
    result = etreplay.replay(recorded(training(device="cuda"), tmp_path), repeats=2, iters=2)
    assert [sum(turn.steps for turn in turns) for turns in result.step.reference] == [2, 2]
