import numpy
import pytest
import torch

import etreplay
from tests.observe import observe


def filled_by_numpy():
    result = torch.empty(64, 64)
    result.numpy()[:] = 1
    result.relu()


def filled_by_ops_or_from_python():
    torch.mm(torch.ones(64, 8), torch.ones(8, 64), out=torch.empty(64, 64)).relu()
    torch.empty(4096).normal_().relu()
    torch.zeros_like(torch.empty(4096)).relu()
    torch.tensor([1.0] * 4096).relu()
    torch.tensor(numpy.ones(4096), dtype=torch.float32).relu()


def never_read():
    left, right = torch.ones(1, 64, 8), torch.ones(1, 8, 64)
    torch.baddbmm(torch.empty(1, 64, 64), left, right, beta=0).relu()
    torch.empty(64, 64).index_copy(0, torch.arange(64), torch.ones(64, 64)).relu()
    torch.cat([torch.ones(8, 64), torch.empty(64, 64)])[:8].relu()


@pytest.mark.parametrize(
    "step, expected", [(filled_by_numpy, 1), (filled_by_ops_or_from_python, 0), (never_read, 0)]
)
def test_a_tensor_that_no_op_wrote_shows_work_outside_the_trace(step, expected, tmp_path):
    result = etreplay.replay(observe(step, tmp_path), dry_run=True)
    messages = [notice.message for notice in result.warnings if notice.code == "hidden_work"]
    assert ["(aten::relu)" in message for message in messages] == [True] * expected
