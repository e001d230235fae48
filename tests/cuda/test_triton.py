"""Recordings of compiled models."""

import pytest
import torch

from benchmarks.zoo import record_plain
from tests.cuda.steps import launches_of, replayed, rewrite
from tests.replaying import recorded

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def step():
    """Its second compilation comes from Inductor's cache, which loads no kernel's own module."""
    table, indices = torch.randn(500, 64, device="cuda"), torch.randint(500, (256,), device="cuda")

    def function():
        return (table[indices].sin() @ table.T).softmax(-1)

    torch.compile(function)()
    torch.compiler.reset()
    torch._inductor.codecache.PyCodeCache.cache_clear()
    return torch.compile(function)


def triton_ops(result):
    assert "kernels" in result.verification.checks
    return [op for op in result.ops if op.name.startswith("triton_")]


def test_the_recorder_saves_each_kernels_source(step, tmp_path):
    launches = triton_ops(replayed(recorded(step, tmp_path), trust_kernels=True))
    assert len(launches) == 2 and all(op.replay_us > 0 for op in launches)
    sources = [path.read_text() for path in (tmp_path / "rank0.et_resources").iterdir()]
    own = [source for source in sources if "async_compile" not in source]
    assert all(any(f"def {op.name}(" in source for source in own) for op in launches)


def test_a_bare_traces_kernels_are_found_in_the_module_that_calls_them(step, tmp_path):
    trace = record_plain(step, tmp_path)
    for path in (tmp_path / "trace.et_resources").iterdir():
        if "async_compile" not in path.read_text():
            path.unlink()
    assert len(triton_ops(replayed(trace, trust_kernels=True))) == 2


def test_a_kernel_keeps_the_configuration_that_the_original_was_tuned_to(step, tmp_path):
    def launch_with(block_size):
        def retune(profile):
            for event in profile["traceEvents"]:
                if event["name"].startswith("triton_poi") and event["cat"] == "cpu_op":
                    event["args"] |= {"kernel_kwargs": f"XBLOCK={block_size}", "num_warps": 1}

        rewrite(trace / "rank0.kineto.json", retune)
        return next(
            each["args"]
            for each in launches_of(trace, tmp_path, trust_kernels=True)
            if "triton_poi" in each["name"]
        )

    trace = recorded(step, tmp_path / "trace")
    small, large = launch_with(16), launch_with(32)
    assert small["grid"][0] == 2 * large["grid"][0] and small["block"] == large["block"] == [32, 1, 1]
