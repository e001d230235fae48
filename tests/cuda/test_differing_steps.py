"""Steps that differ, on a GPU."""

import pytest
import torch

import etreplay

pytestmark = pytest.mark.gpu


def recorded(step, folder):
    with etreplay.record(folder) as recorder:
        for number in range(200):
            step(number)
            recorder.step()
            if recorder.done:
                return folder


@pytest.mark.parametrize("mode", ["eager", "cuda-graph"])
def test_each_kind_of_step_takes_its_kernels_time(tmp_path, kernel_us, mode):
    x = torch.ones(4096, device="cuda")
    kernel_us(1000)
    recorded(lambda number: [x.neg() for _ in range(14 if number % 3 == 2 else 5)], tmp_path)
    result = etreplay.replay(tmp_path, iters=2, mode=mode)
    assert (result.original.step_ms, result.whole_step.median_ms) == pytest.approx((8, 8), rel=0.05)
    kinds = sorted(result.kinds, key=lambda kind: kind.ops)
    assert [kind.replay_ms for kind in kinds] == pytest.approx([5, 14], rel=0.1)
    assert result.plan.get("graphs") == (3 if mode == "cuda-graph" else None)
