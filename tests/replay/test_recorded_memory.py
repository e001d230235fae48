"""The original's memory, as the recorder sees it and the replay holds it."""

import gc
import json
from dataclasses import astuple

import pytest
import torch
from torch import nn

import etreplay
from etreplay.analysis.gate.by_time import compare_results
from etreplay.analysis.merge import merge_repeats
from etreplay.analysis.stats import Gate
from etreplay.report.replay.summary import full_document
from etreplay.torch_private.profiler import peak_cpu_allocation
from tests.replaying import recorded, replay

MIB = 1 << 20


def measured(build, folder, **options):
    """The result, and the bytes that other tests have left alive in this process."""
    tiny = torch.ones(1)
    others = etreplay.replay(recorded(tiny.sin, folder / "others"), dry_run=True).original.peak_bytes
    result = etreplay.replay(recorded(build(), folder / "step"), iters=1, warmup=0, **options)
    return result, others


def real_peak(build):
    def from_nothing():
        step = build()
        for _ in range(3):
            step()

    gc.collect()
    return peak_cpu_allocation(from_nothing)


def training(keeps_outputs=False, spare_bytes=0):
    frozen, head, kept = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), nn.Linear(64, 4096), []
    inputs, spare = torch.randn(4096, 64), torch.zeros(spare_bytes, dtype=torch.uint8)
    for layer in frozen if keeps_outputs else ():
        layer.register_forward_hook(lambda module, arguments, output: kept.append(output))
    frozen.requires_grad_(False)
    optimizer = torch.optim.AdamW(head.parameters())

    def step():
        kept.clear()
        optimizer.zero_grad()
        head(frozen(inputs)[:16]).square().mean().backward()
        optimizer.step()
        return spare

    return step


def kept_in_a_variable():
    start = torch.randn(MIB // 4)

    def step():
        stages = [start]
        for _ in range(10):
            stages.append(stages[-1].sin())

    return step


def replaced_every_step():
    state = [torch.randn(MIB)]

    def step():
        state[0] = state[0].cos()
        return torch.zeros(MIB // 2).add_(1)

    return step


BUILDS = {
    "training": training,
    "hook": lambda: training(keeps_outputs=True),
    "untouched": lambda: training(spare_bytes=20 * MIB),
    "variable": kept_in_a_variable,
    "replaced": replaced_every_step,
}


@pytest.mark.parametrize("name", BUILDS)
def test_the_peak_is_the_real_one(tmp_path, name):
    real = real_peak(BUILDS[name])
    result, others = measured(BUILDS[name], tmp_path)
    assert result.original.peak_bytes - others == pytest.approx(real, rel=0.01)
    assert result.memory.peak_bytes - others == pytest.approx(real, rel=0.01)
    assert sum(astuple(result.memory.parts)) == result.memory.peak_bytes
    assert not result.memory.lower_bound


def test_the_peak_is_split_by_purpose_and_names_its_tensors(tmp_path):
    def build():
        layer, inputs = nn.Linear(2048, 2048, bias=False), torch.randn(512, 2048)
        optimizer = torch.optim.SGD(layer.parameters(), momentum=0.9)

        def step():
            optimizer.zero_grad()
            layer(inputs).sum().backward()
            optimizer.step()

        return step

    result, others = measured(build, tmp_path)
    parts = result.memory.parts
    for nbytes in (parts.parameter_bytes, parts.gradient_bytes, parts.optimizer_state_bytes):
        assert 16 * MIB <= nbytes <= 16 * MIB + others
    weights = {each.kind: each.name for each in result.memory.largest if each.shape == "float32[2048, 2048]"}
    assert weights == {"parameters": None, "gradients": "aten::mm", "optimizer state": None}
    assert "optimizer state" in dict(full_document(result).facts)["At the peak"]
    assert list(result.to_pandas("memory").bytes) == [each.bytes for each in result.memory.largest]


def test_a_hook_that_keeps_outputs_fails_the_gate(tmp_path):
    results = []
    for keeps_outputs in (False, True):
        trace = recorded(training(keeps_outputs), tmp_path / str(keeps_outputs))
        results.append(merge_repeats([etreplay.replay(trace, iters=1) for _ in range(3)]))
    base, new = (result.memory.peak_bytes for result in results)
    assert new - base > 5 * MIB
    gate = Gate(memory_threshold=4 * MIB / base)  # Tensors that other tests have left alive are in both.
    assert "memory" in {failure.code for failure in compare_results(*results, gate).failures}


def test_a_bare_trace_calls_its_peak_a_lower_bound(tmp_path):
    result = replay(kept_in_a_variable(), tmp_path)
    assert result.memory.lower_bound and result.original.peak_bytes is None
    assert "lower bound" in dict(full_document(result).facts)["Peak memory"]


def test_a_part_of_the_step_holds_only_its_own_tensors(tmp_path):
    result, _ = measured(kept_in_a_variable, tmp_path, subgraph="ProfilerStep*")
    assert result.memory.lower_bound and result.memory.peak_bytes < 4 * MIB


def test_a_device_too_small_for_what_was_only_held_still_replays(tmp_path):
    sidecar = recorded(torch.ones(4).sin, tmp_path) / "rank0.recording.json"
    notes = json.loads(sidecar.read_text())
    notes["memory"]["cpu"]["allocations"].append([1 << 45, None, None, None, "other"])
    sidecar.write_text(json.dumps(notes))
    assert etreplay.replay(tmp_path, iters=1).memory.peak_bytes >= 1 << 45


@pytest.mark.parametrize("allocations", [None, [[1]], [[-1, None, None, None, None]], [["8", 1, 2, 3, None]]])
def test_malformed_memory_is_named(tmp_path, allocations):
    sidecar = recorded(torch.ones(4).sin, tmp_path) / "rank0.recording.json"
    notes = json.loads(sidecar.read_text())
    notes["memory"]["cpu"]["allocations"] = allocations
    sidecar.write_text(json.dumps(notes))
    with pytest.raises(etreplay.InputError, match=r"rank0\.recording\.json.*memory is malformed"):
        etreplay.replay(tmp_path)
