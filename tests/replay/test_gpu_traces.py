"""Traces recorded on GPUs, replayed on the CPU and on fake CUDA tensors."""

from collections import Counter

import pytest
import torch

import etreplay
from benchmarks.prepared import tried
from tests.replaying import assert_whole


def test_linear_replays_on_the_cpu(corpus):
    result = etreplay.replay(
        corpus / "linear/linear_et.json.gz", device="cpu", iters=1, warmup=0, verify=True
    )
    assert_whole(result)
    assert sum(op.name == "aten::_foreach_add_" for op in result.ops) == 1
    assert {op.phase for op in result.ops} == {"forward", "backward", "optimizer"}


def test_cudnn_ops_are_substituted_on_the_cpu(corpus):
    result = etreplay.replay(corpus / "resnet-1.1.1", device="cpu", ops="compute", dry_run=True, verify=True)
    assert_whole(result)
    substituted = Counter(entry.name for entry in result.coverage.substitutions)
    assert substituted == {"aten::cudnn_batch_norm": 53, "aten::cudnn_batch_norm_backward": 53}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("resnet-1.0.1", "cpu"),
        ("resnet-1.0.3", "cpu"),
        ("resnet-1.1.0-rank1of2", "cuda"),
        ("gpt2-large", "cpu"),
    ],
)
def test_dry_run(corpus, name, device):
    result = etreplay.replay(corpus / name, device=device, ops="compute", dry_run=True, verify=True)
    assert_whole(result)
    assert result.step.median_ms is None
    assert (result.coverage.substituted > 0) == (device == "cpu" and name != "gpt2-large")


def test_each_tensor_stays_on_the_kind_of_device_that_it_was_recorded_on(corpus):
    with tried(corpus / "resnet-1.0.1", device="cuda", dry_run=True) as trial:
        pairs = zip(trial.program.inputs, trial.inputs.tensors, strict=True)
        devices = {(var.ref.device, tensor.device) for var, tensor in pairs}
    assert devices == {("cpu", torch.device("cpu")), ("cuda:0", torch.device("cuda:0"))}
