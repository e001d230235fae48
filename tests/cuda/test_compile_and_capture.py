"""Compiling and capturing."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import etreplay
from benchmarks.zoo import WORKLOADS, record_plain
from etreplay.report.replay.summary import subject
from tests.cuda.steps import launches_of, replayed
from tests.ops.benchmarking import named, ops
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("mode", ["pt2", "cuda-graph", "pt2-cuda-graph"])
def test_a_training_step(tmp_path, mode):
    result = replayed(record_plain(WORKLOADS["tiny_ops"].build("cuda"), tmp_path), mode=mode)
    assert result.plan.get("compiled_share", 1) == result.plan.get("captured_share", 1) == 1
    assert "experimental" in subject(result)


def test_graphs_around_host_work_with_random_ops(tmp_path):
    batch, mask = torch.randn(64), torch.arange(64, device="cuda") < 9

    def step():
        values = functional.dropout(batch.cuda(), 0.5)
        values.sum().item()
        return values.sin_()[mask].cos().cpu()

    result = replayed(record_plain(step, tmp_path), mode="cuda-graph")
    assert result.plan["graphs"] == 2
    assert sum(op.replay_us for op in result.ops if op.clock == "device") > 0


def test_making_random_data_on_the_host_is_not_compiled(tmp_path):
    trace = record_plain(lambda: torch.randn(64).cuda().sin(), tmp_path)
    plan = etreplay.replay(trace, mode="pt2", dry_run=True).plan
    assert [each["name"] for each in plan["breaks"]] == ["aten::randn"]


def test_independent_host_work_follows_the_launch(tmp_path):
    on_host, on_gpu = torch.randn(64), torch.randn(64, device="cuda")
    trace = record_plain(lambda: (on_host.sin(), on_gpu.cos()), tmp_path)
    launches_of(trace, tmp_path, mode="cuda-graph")
    events = json.loads((tmp_path / "replayed.json").read_text())["traceEvents"]
    starts = {event["name"]: event["ts"] for event in events if event["ph"] == "X"}
    assert starts["cudaGraphLaunch"] < starts["aten::sin"]


@pytest.fixture(scope="module")
def split_attention(tmp_path_factory):
    """Efficient attention with dropout, and a read by the host between its forward and its backward."""
    heads = torch.randn(3, 2, 2, 16, 32, device="cuda", requires_grad=True)

    def step():
        heads.grad = None
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            mixed = functional.scaled_dot_product_attention(*heads.sin(), dropout_p=0.5)
        mixed.backward(mixed.detach().cpu().cuda())

    return record_plain(step, tmp_path_factory.mktemp("attention"))


@pytest.fixture
def misplaced_seeds():
    """For each call of the backward kernel: whether it is captured, and whether its seed is misplaced."""
    calls, name = [], "_efficient_attention_backward"
    original, library = (
        torch.library.get_kernel(f"aten::{name}", "CUDA"),
        torch.library.Library("aten", "IMPL"),
    )

    def kernel(keys, *args, **kwargs):
        capturing, seed = torch.cuda.is_current_stream_capturing(), args[12]
        calls.append((capturing, seed.is_cuda != capturing))
        assert not calls[-1][1], "this would have crashed"
        return original.call_boxed(keys, *args, **kwargs)

    library.impl(name, kernel, "CUDA", with_keyset=True)
    yield calls
    library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("mode", ["cuda-graph", "pt2-cuda-graph"])
def test_attentions_seed_crosses_from_one_graph_to_the_next(split_attention, misplaced_seeds, mode):
    assert replayed(split_attention, mode=mode).plan["graphs"] == 2
    assert set(misplaced_seeds) == {(False, False), (True, False)}


@pytest.mark.parametrize("mode", ["cuda-graph", "pt2-cuda-graph"])
def test_attentions_backward_is_captured_by_itself(split_attention, misplaced_seeds, tmp_path, mode):
    result = ops(split_attention, tmp_path, "--strict", "--mode", mode, "--name", "*attention_backward")
    [row] = named(result, "_scaled_dot_product_efficient_attention_backward")
    assert row["call_us"] > 0
    assert set(misplaced_seeds) == {(False, False), (True, False)}


def convolutions(profile):
    """The strides of the images that each convolution, and each backward of one, was given."""
    events = sorted(json.loads(profile.read_text())["traceEvents"], key=lambda event: event.get("ts", 0))
    names = {"aten::cudnn_convolution": 0, "aten::convolution_backward": 1}
    return {
        (event["name"], tuple(event["args"]["Input Strides"][names[event["name"]]]))
        for event in events
        if event["name"] in names
    }


@pytest.mark.parametrize(("width", "channels_last"), [(128, True), (8, False)])
def test_convolutions_get_the_layout_that_a_compiled_model_has(tmp_path, width, channels_last):
    model = nn.Sequential(
        nn.Conv2d(3, width, 3, bias=False), nn.ReLU(), nn.Conv2d(width, width, 3, bias=False)
    ).cuda()
    images = torch.randn(2, 3, 8, 8, device="cuda")

    def train(forward):
        return lambda: (model.zero_grad(), forward(images).sum().backward())

    real = recorded(train(torch.compile(model, dynamic=False)), tmp_path / "compiled") / "rank0.kineto.json"
    launches_of(recorded(train(model), tmp_path / "eager"), tmp_path, mode="pt2")
    found = convolutions(tmp_path / "replayed.json")
    assert found == convolutions(real) and len(found) == 4
    assert {strides[1] == 1 for _, strides in found} == {channels_last}
