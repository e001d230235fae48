"""A job of one rank issues its collectives for real, in this process."""

from types import SimpleNamespace

import torch.distributed as dist

import etreplay
from benchmarks.generated_job import RankTrace
from etreplay.program.library import wait_for


def test_collectives_run_on_the_backend(tmp_path, device="cpu"):
    trace = RankTrace(0, {"0": [0]})
    trace.wait(trace.all_reduce(reduced := trace.full(2.0, 4)))
    trace.total(reduced, 8)
    for name, more in (
        ("_allgather_base_", []),
        ("_reduce_scatter_base_", []),
        ("alltoall_base_", [[4], [4]]),
    ):
        trace.wait(trace.exchange(name, output := trace.tensor(4), trace.full(3.0, 4), *more))
        trace.total(output, 12)
    trace.save(tmp_path)
    for _ in range(2):  # The first leaves torch.distributed as it found it.
        result = etreplay.replay(tmp_path, device=device, iters=1, warmup=0, verify=True)
        assert not dist.is_initialized()
    assert [row.replayed for row in result.verification.scalars] == [8, 12, 12, 12]
    assert result.coverage.substituted == 0
    assert len(result.collectives) == 4 and all(row.replay_us is not None for row in result.collectives)


def test_a_collectives_row_is_its_launch_and_not_the_steps_last_wait(tmp_path, monkeypatch):
    trace, clock = RankTrace(0, {"0": [0]}), [0]
    trace.wait(trace.all_reduce(trace.full(2.0, 4)))
    trace.all_reduce(trace.full(2.0, 4))
    trace.save(tmp_path)

    def slow_wait(*works):
        wait_for(*works)
        clock[0] += 10**9

    monkeypatch.setattr("etreplay.program.library.wait_for", slow_wait)
    monkeypatch.setattr("etreplay.runtime.timing.time", SimpleNamespace(perf_counter_ns=lambda: clock[0]))
    result = etreplay.replay(tmp_path, device="cpu", iters=1, warmup=0)
    times = [(op.kind, op.replay_us) for op in result.ops if op.kind != "compute"]
    assert times == [("collective", 0), ("wait", 1e6), ("collective", 0)]


def test_verify_does_not_claim_strides_on_another_kind_of_device(tmp_path):
    trace = RankTrace(0, {"0": [0]})
    trace.full(2.0, 4)
    trace.save(tmp_path)
    result = etreplay.replay(tmp_path, device="cpu", iters=1, warmup=0, verify=True)
    assert result.verification.checks == ["shapes", "dtypes", "scalars"]
