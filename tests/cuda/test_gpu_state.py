import os

import pytest
import torch

from etreplay.analysis.timing_warnings import timing_warnings
from etreplay.core import gpu_state
from tests.cuda.steps import replayed
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


def test_both_sides_know_their_gpus_state_and_say_when_it_differs(tmp_path, monkeypatch):
    if is_null := "NULL_GPU" in os.environ:
        monkeypatch.setattr(gpu_state, "LIBRARY", "libcuda.so.1")
        monkeypatch.setenv("NULL_GPU_THROTTLED", "4")
    x = torch.randn(64, 64, device="cuda")
    result = replayed(recorded(lambda: x @ x, tmp_path))
    for state in (result.gpu_state, result.original.gpu_state):
        assert float(state.driver.partition(".")[0]) > 400 and 20 < state.power_limit_w < 3000
        assert 100 < state.sm_mhz < 4000 and 100 < state.memory_mhz < 20_000
        assert not is_null or state == gpu_state.GpuState("580.0", 1980, 2619, 700, ["power cap"])
    assert "other_gpu_state" not in [each.code for each in timing_warnings(result)]

    result.original.gpu_state.sm_mhz, result.original.gpu_state.throttled = 90, ["heat"]
    [message] = [each.message for each in timing_warnings(result) if each.code == "other_gpu_state"]
    assert "The original's: 90 MHz, memory at" in message and "throttled by heat, driver" in message
