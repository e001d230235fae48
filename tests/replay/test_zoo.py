from collections import Counter

import pytest
import torch
from torch.profiler import profile

import etreplay
from benchmarks.prepared import prepared, time_step
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.trace.job import open_job
from tests.replaying import assert_whole

KERNELS = ("mm", "convolution", "attention", "softmax", "norm", "embedding", "rnn", "pool", "_fused", "topk")


@pytest.fixture(scope="module", params=WORKLOADS)
def recorded(request, tmp_path_factory):
    step = WORKLOADS[request.param].build("cpu", "small")
    return step, record_plain(step, tmp_path_factory.mktemp(request.param))


def heavy_kernels(step):
    """Counted from a plain profile, without any of etreplay's own notions of a leaf."""
    with profile(acc_events=True) as profiler:
        step()
    heavy = [
        e for e in profiler.events() if e.name.startswith("aten::") and any(k in e.name for k in KERNELS)
    ]
    enclosing = {id(event.cpu_parent) for event in heavy}
    return Counter(event.name for event in heavy if id(event) not in enclosing)


def test_replays_whole_with_the_originals_times(recorded):
    result = etreplay.replay(recorded[1], iters=2, warmup=0, verify=True)
    assert_whole(result)
    assert "leaf ops" in result.verification.checks
    assert result.coverage.substituted == 0
    assert result.original.linked >= 0.99
    assert result.original.source == "kineto+observer"
    assert all(op.replay_us > 0 for op in result.ops)


def test_inputs_stay_finite_and_the_same_for_200_steps(recorded):
    source = open_job(recorded[1])
    with prepared(source.path) as runner:
        runner.inputs.restore()
        first = [tensor.clone() for tensor in runner.inputs.tensors]
        for _ in range(20):
            for _ in range(10):
                time_step(runner)
            assert all(tensor.isfinite().all() for tensor in runner.inputs.tensors)
        runner.inputs.restore()
        assert all(map(torch.equal, first, runner.inputs.tensors))


def test_a_profile_shows_the_models_own_kernels(recorded):
    step, path = recorded
    with prepared(path) as runner:
        replayed = heavy_kernels(runner.step)
    real = heavy_kernels(step)
    assert replayed.keys() == real.keys()
    if "expert_routing" not in str(path):  # There the real step's own counts change from step to step.
        assert replayed == real
