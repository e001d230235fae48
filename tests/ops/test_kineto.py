"""`ops` on a Kineto profile alone."""

import json

import pytest
import torch
import torch.nn.functional as F

from benchmarks.zoo import WORKLOADS, record_plain
from tests.observe import observe
from tests.ops.benchmarking import named, ops, profile_alone


def test_backward_calls_and_the_originals_times_are_found(tmp_path, one_thread):
    alone = profile_alone(record_plain(WORKLOADS["resnet"].build(), tmp_path))
    result = ops(alone, tmp_path, "--strict", "--timing", "separate")
    assert result["trace"]["inferred_dataflow"]
    assert any(row["backward_us"] for row in result["ops"])
    assert all(row["original_us"] is not None for row in result["ops"])


def test_the_rows_are_those_of_the_trace(tmp_path):
    image, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)
    trace = observe(lambda: F.conv2d(image, weight).relu_().flatten(), tmp_path, kineto=True)
    keys = ("name", "arguments", "flops", "bytes")
    whole, alone = (
        sorted([row[key] or 0 for key in keys] for row in ops(path, tmp_path)["ops"])
        for path in (trace, profile_alone(trace))
    )
    assert alone == whole


@pytest.mark.parametrize(
    "junk", [None, "x", -1, [[-4]], [[1 << 70]], [["a"], {}], [[[[]]]], ["[1, x]", "1e999"]]
)
def test_damaged_arguments_cost_their_call_alone(tmp_path, junk):
    x = torch.randn(4, 4)
    path = tmp_path / profile_alone(observe(lambda: (x.sum(0), x.sin()), tmp_path, kineto=True))
    sound = path.read_text()
    for key in ("Input Dims", "Input Strides", "Input type", "Concrete Inputs"):
        content = json.loads(sound)
        for event in content["traceEvents"]:
            if event["name"] == "aten::sum":
                event["args"][key] = junk
        path.write_text(json.dumps(content))
        assert named(ops(path, tmp_path, "--timing", "separate"), "sin")[0]["call_us"] > 0


def test_a_gpu_profile_runs_on_the_cpu(corpus, tmp_path):
    result = ops(next((corpus / "kineto-only").glob("mi250*")), tmp_path, "--strict", "--device", "cpu")
    assert [named(result, name)[0]["original_clock"] for name in ("linear", "randn")] == ["device", "host"]


@pytest.mark.parametrize(("flags", "key"), [((), "original_us"), (("--rank-by", "replay"), "replay_us")])
def test_a_profile_from_other_hardware_is_ranked_by_its_own_times(corpus, tmp_path, flags, key):
    profile = corpus / "profiles-with-shapes/h100-bert-small.json.gz"
    result = ops(profile, tmp_path, "--device", "cpu", "--top", 8, "--html", tmp_path / "ops.html", *flags)
    times = [row[key] for row in result["ops"]]
    assert times == sorted(times, reverse=True) and len(times) == 8
    assert ("Costliest calls in the original" in (tmp_path / "ops.html").read_text()) == (not flags)


def test_ranking_by_the_original_needs_its_times(tmp_path, capsys):
    ops(observe(torch.ones(3).sin, tmp_path), tmp_path, "--rank-by", "original", status=2)
    assert "needs the original's times" in capsys.readouterr().err
