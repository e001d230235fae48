import pytest
import torch
from torch.nn import functional

import etreplay
from benchmarks.zoo import WORKLOADS, record_plain
from tests.replaying import assert_whole

pytestmark = pytest.mark.gpu


def replayed(step, folder, **options):
    record_plain(step, folder)
    result = etreplay.replay(folder, iters=3, verify=True, **options)
    assert_whole(result)
    assert "experimental" in {warning.code for warning in result.warnings}
    return result


@pytest.mark.parametrize("mode", ["pt2", "cuda-graph", "pt2-cuda-graph"])
def test_a_training_step(tmp_path, mode):
    plan = replayed(WORKLOADS["tiny_ops"].build("cuda"), tmp_path, mode=mode).plan
    assert plan.get("compiled_share", 1) == plan.get("captured_share", 1) == 1


def test_graphs_around_host_work_with_random_ops(tmp_path):
    batch, mask = torch.randn(64), torch.arange(64, device="cuda") < 9

    def step():
        values = functional.dropout(batch.cuda(), 0.5)
        values.sum().item()
        return values.sin_()[mask].cos().cpu()

    result = replayed(step, tmp_path, mode="cuda-graph")
    assert result.plan["graphs"] == 2
    assert sum(op.replay_us for op in result.ops if op.clock == "device") > 0


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_two_streams(tmp_path, mode):
    square, side = torch.randn(512, 512, device="cuda"), torch.cuda.Stream()

    def step():
        first = square @ square
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            second = first @ square
        third = square.sin()
        torch.cuda.current_stream().wait_stream(side)
        return second + third

    plan = replayed(step, tmp_path, mode=mode).plan
    assert (plan["streams"], plan["events"]) == (2, 2)


def test_recorded_triton_kernels_launch(tmp_path):
    table, indices = torch.randn(50, 32, device="cuda"), torch.randint(50, (16,), device="cuda")
    compiled = torch.compile(lambda: (table[indices].sin() @ table.T).softmax(-1))
    result = replayed(compiled, tmp_path, trust_kernels=True)
    launches = [op for op in result.ops if op.name.startswith("triton_")]
    assert launches
    assert all(op.replay_us > 0 for op in launches)
