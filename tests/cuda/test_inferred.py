"""CUDA steps from their profiles alone."""

import pytest
import torch

import etreplay
from benchmarks.profiles.public import kernel_families
from benchmarks.profiles.zoo import computing_ops, record_both
from benchmarks.zoo import WORKLOADS
from tests.cuda.steps import replayed
from tests.cuda.test_streams import forking_step
from tests.inference.profiling import profiled

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["autocast_bf16", "resnet", "lstm"])
def test_a_workload_launches_the_recorded_kernels(tmp_path, name):
    paths = record_both(WORKLOADS[name].build("cuda"), tmp_path)
    traced, inferred = (computing_ops(etreplay.load(path).graph()._graph) for path in paths)
    assert inferred == traced
    assert "kernels" in replayed(paths[1]).verification.checks


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_streams_are_kept(tmp_path, mode):
    step = forking_step()
    step()
    assert replayed(profiled(step, tmp_path), mode=mode).plan["streams"] == 2


def test_copies_go_between_the_recorded_devices(tmp_path):
    batch = torch.randn(64, 64)
    graph = etreplay.load(profiled(lambda: batch.sin().cuda().cos().cpu().exp(), tmp_path)).graph()._graph
    assert [op.results[0].ref.device for op in graph.ops] == ["cpu", "cuda:0", "cuda:0", "cpu", "cpu"]


def test_the_indices_of_an_accumulating_write_are_recovered(tmp_path):
    x, rows = torch.randn(6, 6, 7, device="cuda", requires_grad=True), torch.arange(3, device="cuda")

    def step():
        for picked in (x[rows], x[:, rows], x[rows, :, rows], x[rows[:, None], rows]):
            picked.sum().backward()

    assert [op.name for op in replayed(profiled(step, tmp_path)).ops].count("aten::_index_put_impl_") == 4


def test_a_graph_launch_is_listed_by_its_kernels(tmp_path):
    x, graph = torch.randn(64, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.sin()
    path = profiled(lambda: (graph.replay(), x.cos(), torch.cuda.synchronize()), tmp_path)
    coverage = etreplay.replay(path, iters=1, warmup=0).coverage
    [kernel] = coverage.skipped_kernels
    assert (coverage.replayed, coverage.ops, kernel.launched_by) == (1, 2, "CUDA graph launch")
    assert "sin" in kernel.name and kernel.original_us > 0


def test_a_profile_of_the_gpu_alone_is_described(tmp_path):
    x = torch.randn(64, 64, device="cuda")
    only_gpu = [torch.profiler.ProfilerActivity.CUDA]
    inspection = etreplay.load(
        profiled(lambda: (x @ x).sum().item(), tmp_path, activities=only_gpu)
    )._inspect()
    assert "ProfilerActivity.CPU" in inspection.problems[0]
    assert len(inspection.ranks[0].kernels) == 3 and inspection.ranks[0].activity.on_gpu


def test_a_profile_from_an_h100_launches_the_same_kinds_of_kernel(corpus, tmp_path):
    path = corpus / "profiles-with-shapes/h100-qwen1.5-0.5b.json.gz"
    result = etreplay.replay(path, iters=1, warmup=0, strict=True, profile=tmp_path / "replay.json")
    original, replay = kernel_families(path, tmp_path / "replay.json")
    assert (original & replay).total() > 0.95 * original.total() and result.memory.peak_bytes < 4e9
    assert result.whole_step.device_busy_ms > 0


def test_a_profile_from_an_mi300_replays_as_a_cuda_graph(corpus):
    result = etreplay.replay(
        corpus / "profiles-with-shapes/mi300-vit.json.gz", mode="cuda-graph", strict=True, iters=1
    )
    assert result.plan["captured_share"] == 1
