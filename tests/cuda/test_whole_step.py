"""Host work and memory beside a GPU."""

import time

import pytest
import torch

import etreplay
from etreplay.report.replay.summary import brief_document
from tests.replaying import host_pauses, recorded

pytestmark = pytest.mark.gpu

PAUSE_MS = 60


def pause():
    time.sleep(PAUSE_MS / 1e3)


@pytest.mark.parametrize("wait", [torch.cuda.synchronize, lambda: torch.cuda.current_stream().synchronize()])
def test_waiting_for_the_gpu_is_not_host_work(tmp_path, kernel_us, wait):
    kernel_us(PAUSE_MS * 1000)
    values = torch.randn(64, device="cuda")
    trace = recorded(lambda: (values.sin(), wait(), values.cos()), tmp_path)
    kernel_us(1)
    assert host_pauses(trace) == []


def test_a_graph_drops_the_host_work_inside_it_and_keeps_what_comes_before(tmp_path):
    values = torch.randn(64, device="cuda")
    trace = recorded(lambda: (pause(), values.sin(), pause(), values.cos()), tmp_path)
    assert [before for before, _ in host_pauses(trace)] == ["aten::sin", "aten::cos"]
    assert [before for before, _ in host_pauses(trace, mode="cuda-graph")] == ["aten::sin"]
    result = etreplay.replay(trace, iters=1)
    assert 0 < result.whole_step.device_busy_ms < PAUSE_MS
    assert "GPU idle" in str(brief_document(result).sections[0].rows)


def test_the_peak_is_the_allocators(tmp_path):
    layer, inputs = torch.nn.Linear(2048, 2048, device="cuda"), torch.randn(8192, 2048, device="cuda")
    untouched, kept = torch.empty(1 << 26, device="cuda"), []
    optimizer = torch.optim.AdamW(layer.parameters())

    def step():
        kept.clear()
        optimizer.zero_grad()
        kept.extend(inputs.sin() for _ in range(4))
        layer(inputs).sum().backward()
        optimizer.step()

    trace = recorded(step, tmp_path)
    torch.cuda.reset_peak_memory_stats()
    step()
    real = torch.cuda.max_memory_allocated()
    result = etreplay.replay(trace, iters=1)
    assert result.original.peak_bytes == pytest.approx(real, rel=0.01)
    assert result.memory.peak_bytes == pytest.approx(real, rel=0.01)
    assert result.memory.parts.other_bytes >= untouched.nbytes
