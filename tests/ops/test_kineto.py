import json
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.ops.job import overloads_of
from etreplay.recorded import TensorRef, leaves
from etreplay.trace.job import open_job
from etreplay.trace.kineto_calls import profiles_in, read_calls
from tests.observe import observe
from tests.ops.benchmarking import named, ops, profile_alone


def calls_of(path):
    return read_calls(path, profiles_in(path), None, overloads_of)


def layout(argument):
    if type(argument) is list:
        return list(map(layout, argument))
    return (argument.dtype, argument.shape) if type(argument) is TensorRef else argument


@pytest.mark.parametrize("name", ["resnet", "expert_routing", "embedding_bags", "vit"])
def test_a_profile_gives_the_overloads_that_the_trace_has(tmp_path, name, one_thread):
    trace = record_plain(WORKLOADS[name].build(), tmp_path)
    alone = tmp_path / profile_alone(trace)
    recorded, recovered = (
        Counter(node.schema for node in each.nodes if node.schema and not node.name.startswith("profiler::"))
        for each in (open_job(trace).read(0), calls_of(alone))
    )
    assert recovered == recorded
    result = ops(alone, tmp_path, "--strict", "--timing", "separate")
    assert "kineto_only" in {warning["code"] for warning in result["warnings"]}
    assert any(row["backward_us"] for row in result["ops"])
    assert all(row["original_us"] is not None for row in result["ops"])


def test_indices_and_dtypes_are_recovered_from_inner_calls(tmp_path):
    x, rows, mask = torch.randn(5, 6, 7), torch.tensor([0, 3]), torch.rand(6) > -1
    halves = [torch.ones(3, dtype=torch.float16), torch.ones(4, dtype=torch.float16)]

    def step():
        x[rows], x[:, :, rows], x[rows, :, rows], x[:, mask]
        torch._foreach_mul_(halves, 0.25)

    trace = observe(step, tmp_path, kineto=True)
    alone = tmp_path / profile_alone(trace)
    recorded, recovered = (
        [layout(node.inputs) for node in each.nodes if node.name in ("aten::index", "aten::_foreach_mul_")]
        for each in (open_job(trace).read(0), calls_of(alone))
    )
    assert recovered == recorded and len(recorded) == 5
    assert len(named(ops(alone, tmp_path, "--strict"), "index")) == 4


def test_results_are_found_by_running(tmp_path):
    image, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)
    trace = observe(lambda: F.conv2d(image, weight).relu_().flatten(), tmp_path, kineto=True)
    keys = ("name", "arguments", "flops", "bytes")
    whole, alone = (
        sorted([row[key] or 0 for key in keys] for row in ops(path, tmp_path)["ops"])
        for path in (trace, profile_alone(trace))
    )
    assert alone == whole


def test_what_a_profile_leaves_out_is_said(tmp_path):
    x, many = torch.randn(4, 4), [torch.randn(2) for _ in range(40)]

    def step():
        F.gelu(x, approximate="tanh"), torch.einsum("ij,jk", x, x), torch.cat(many)

    result = ops(profile_alone(observe(step, tmp_path, kineto=True)), tmp_path)
    assert named(result, "bmm")[0]["call_us"] > 0
    [skip] = result["coverage"]["skipped"]
    assert skip["name"] == "aten::cat" and "lacks its argument 'tensors'" in skip["reason"]
    assert "the default 'approximate' of aten::gelu" in result["warnings"][0]["message"]


def test_a_profile_without_shapes_is_refused(tmp_path, capsys):
    with profile() as profiler:
        torch.ones(3).sin()
    profiler.export_chrome_trace(str(tmp_path / "bare.json"))
    ops(tmp_path / "bare.json", tmp_path, status=2)
    assert "record_shapes=True" in capsys.readouterr().err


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
    path = next((corpus / "kineto-only").glob("mi250*"))
    [linear] = [node for node in calls_of(path).nodes if node.name == "aten::linear"]
    assert {tensor.device for tensor in leaves(linear.inputs, TensorRef)} == {"cuda:0"}
    result = ops(path, tmp_path, "--strict", "--device", "cpu")
    assert [named(result, name)[0]["original_clock"] for name in ("linear", "randn")] == ["device", "host"]
