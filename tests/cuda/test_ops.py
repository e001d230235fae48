import json

import pytest
import torch

from benchmarks.zoo import WORKLOADS, record_plain
from tests.ops.benchmarking import named, ops, profile_alone

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record_plain(WORKLOADS["gpt2"].build("cuda"), tmp_path_factory.mktemp("gpt2"))


def test_every_call_runs_eagerly(trace, tmp_path):
    result = ops(trace, tmp_path, "--strict")
    assert result["settings"]["device"] == "cuda"
    for row in named(result, "mm"):
        assert row["clock"] == "device" and row["kernel_us"] > 0 and row["peak_bytes"] >= row["bytes"]


def test_every_call_runs_in_cuda_graph_mode(trace, tmp_path):
    result = ops(trace, tmp_path, "--strict", "--mode", "cuda-graph")
    assert all(row["reason"] is None and row["call_us"] > 0 for row in named(result, "mm"))


def test_all_four_modes_side_by_side(trace, tmp_path):
    modes = ["eager", "pt2", "cuda-graph", "pt2-cuda-graph"]
    ops(
        trace,
        tmp_path,
        "--strict",
        "--mode",
        ",".join(modes),
        "--name",
        "addmm",
        "--name",
        "tanh",
        "--top",
        3,
    )
    for mode in modes:
        rows = json.loads((tmp_path / f"ops.{mode}.json").read_text())["ops"]
        assert len(rows) == 3 and all(row["reason"] is None and row["call_us"] > 0 for row in rows)


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_flushed_calls_in_nvtx_ranges(trace, tmp_path, monkeypatch, mode):
    pushed, push = [], torch.cuda.nvtx.range_push
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", lambda name: (pushed.append(name), push(name))[1])
    rows = ops(trace, tmp_path, "--strict", "--mode", mode, "--name", "mm", "--cache", "flushed", "--nvtx")[
        "ops"
    ]
    assert sorted(pushed) == sorted(2 * [row["nvtx"] for row in rows])


def test_a_profile_alone(trace, tmp_path):
    result = ops(profile_alone(trace), tmp_path)
    assert result["settings"]["device"] == "cuda"
    assert all(row["kernel_us"] > 0 for row in named(result, "mm"))
    assert all("Kineto profile lacks" in skip["reason"] for skip in result["coverage"]["skipped"])
