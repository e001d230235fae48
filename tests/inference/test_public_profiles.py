"""Profiles from real GPUs. Expected times are added up from the files' own events."""

import gzip
import json

import pytest

import etreplay
from etreplay.cli.main import main

GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def path_of(corpus, name):
    return corpus / "profiles-with-shapes" / f"{name}.json.gz"


def gpu_events(path):
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    return [event for event in events if event.get("cat") in GPU_WORK]


def inspected(path):
    return etreplay.load(path)._inspect().ranks[0]


def test_bert_replays_whole_on_a_cpu(corpus):
    result = etreplay.replay(path_of(corpus, "h100-bert-small"), device="cpu", iters=1, warmup=0, strict=True)
    assert result.coverage.replayed == 104 and result.whole_step is not None


@pytest.mark.parametrize("name", ["b200-llm-serving", "mi300-compiled", "mi300-sglang-decode"])
def test_every_kernel_is_replayed_or_listed(corpus, name):
    path = path_of(corpus, name)
    result, events = etreplay.replay(path, dry_run=True), gpu_events(path)
    replayed_us = sum(
        op.original_us or 0 for op in result.ops if op.status != "skipped" and op.original_clock == "device"
    )
    skipped = result.coverage.skipped_kernels
    assert skipped and {kernel.name for kernel in skipped} <= {event["name"] for event in events}
    total_us = sum(event["dur"] for event in events)
    assert replayed_us + sum(kernel.original_us for kernel in skipped) == pytest.approx(total_us, rel=1e-3)


def test_a_small_model_is_host_bound(corpus):
    path = path_of(corpus, "h100-bert-small")
    found = inspected(path)
    assert found.activity.bound == "host" and "H100" in found.original.device
    assert found.activity.compute_ms * 1e3 == pytest.approx(sum(e["dur"] for e in gpu_events(path)), rel=1e-3)


def test_kernels_of_the_step_before_are_neither_work_nor_idle_time(corpus):
    found = inspected(path_of(corpus, "h100-qwen1.5-0.5b"))
    assert found.activity.bound == "memory" and found.activity.idle_ms < 0.15 * found.activity.step_ms
    assert found.estimated_peak_bytes < 4e9 and not found.obstacles


def test_ddp_shows_its_communication(corpus):
    found = inspected(path_of(corpus, "mi300-resnet-ddp-checkpointed"))
    assert found.activity.bound == "communication" and found.activity.overlapped_ms > 0
    assert found.collective_mix == {"all_reduce": 2, "broadcast": 2} and not found.obstacles


def test_inspect_describes_every_profile(corpus, capsys):
    for path in (corpus / "kineto-only").iterdir():
        assert main(["inspect", str(path)]) == 0
        assert "Costliest kernels" in capsys.readouterr().out


def test_a_host_that_waits_in_a_copy_does_not_bound_the_step(corpus):
    activity = inspected(path_of(corpus, "mi300-sglang-decode")).activity
    assert activity.bound == "compute" and activity.host_ms < 1 < activity.step_ms < 11
