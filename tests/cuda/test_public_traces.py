"""Traces that others recorded on real GPUs."""

import pytest
import torch

import etreplay
from tests.cuda.steps import replay_in_process

pytestmark = pytest.mark.gpu
RESNETS = ["resnet-1.0.1", "resnet-1.0.3", "resnet-1.1.0-rank1of2", "resnet-1.1.1"]


def replay_whole(path, mode):
    result = etreplay.replay(path, mode=mode, iters=1, warmup=0, verify=mode == "eager")
    assert result.settings["device"] == "cuda"
    assert result.coverage.skipped == []
    return result


@pytest.mark.parametrize(
    "name",
    [
        "simple-add",
        "linear",
        pytest.param("gpt2-large", marks=pytest.mark.takes_minutes),
        *RESNETS,
    ],
)
def test_eagerly(corpus, name):
    result = replay_whole(corpus / name, "eager")
    assert [each for each in result.verification.mismatches if each.what in ("shape", "dtype")] == []
    assert sum(op.replay_us for op in result.ops if op.clock == "device") > 0


@pytest.mark.parametrize("name", RESNETS)
def test_as_cuda_graphs(corpus, name):
    assert replay_whole(corpus / name, "cuda-graph").plan["captured_share"] > 0.95


@pytest.mark.takes_minutes
def test_compiled(corpus, monkeypatch):
    # Triton would take three minutes for these kernels. Other tests compile smaller models with it.
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="aot_eager"))
    result = replay_in_process(corpus / RESNETS[-1], mode="pt2-cuda-graph", iters=1, warmup=0)
    assert result.coverage.skipped == []
    assert result.plan["compiled_share"] > 0.9 and result.plan["captured_share"] > 0.95


@pytest.mark.parametrize("name", RESNETS[:-1])
def test_the_same_model_in_older_schemas_would_compile(corpus, name):
    plan = etreplay.replay(corpus / name, mode="pt2-cuda-graph", dry_run=True).plan
    assert plan["compiled_share"] > 0.9 and plan["captured_share"] > 0.95
