"""NCCL, in a job of one rank."""

import json
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

from benchmarks.generated_job import RankTrace
from benchmarks.gpu_check.parts import TORCHRUN
from tests.cuda.steps import replayed
from tests.distributed.launching import Command
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


@contextmanager
def one_rank(backend):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            patch.setenv(name, "lo")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


def test_a_collective_is_captured_and_its_graph_goes_before_its_group(tmp_path):
    trace = RankTrace(0, {"0": [0]})
    trace.wait(trace.all_reduce(reduced := trace.full(0.0, 4)))
    trace.total(reduced, 0)
    trace.save(tmp_path / "job")
    flags = [
        "--device",
        "cuda",
        "--mode",
        "cuda-graph",
        "--verify",
        "--strict",
        "--json",
        tmp_path / "r.json",
    ]
    command = Command(*TORCHRUN, 1, "-m", "etreplay", tmp_path / "job", *flags).finish()
    assert (command.status, command.strays) == (0, []), command.stderr
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["plan"]["graphs"], [each["name"] for each in result["plan"]["breaks"]]) == (
        1,
        ["aten::item"],
    )
    assert result["collectives"][0]["replay_us"] > 0


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_barrier_runs_on_the_backend_that_it_was_recorded_on(tmp_path, backend):
    values = torch.ones(4, device="cuda")
    with one_rank(backend):
        trace = recorded(lambda: (values.sin(), dist.barrier()), tmp_path / "trace")
    replayed(trace, profile=tmp_path / "replayed.json")
    names = {event["name"] for event in json.loads((tmp_path / "replayed.json").read_text())["traceEvents"]}
    assert any(name.startswith("nccl:") for name in names) == (backend == "nccl")
    assert "c10d::barrier" in names


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_a_synchronous_collective_stays_on_its_stream(tmp_path, mode):
    shard, whole, side = torch.ones(64, device="cuda"), torch.ones(64, device="cuda"), torch.cuda.Stream()

    def step():
        shard.sin_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_gather_into_tensor(whole, shard)
        shard.cos()
        torch.cuda.current_stream().wait_stream(side)
        whole.tan()

    with one_rank("nccl"):
        trace = recorded(step, tmp_path)
    plan = replayed(trace, mode=mode).plan
    assert (plan["streams"], plan["events"]) == (2, 2)
