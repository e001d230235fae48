"""The host's work where the profiler's cost can be measured."""

import json
import time

import pytest
import torch

import etreplay
from etreplay.core.yardstick import Settled
from etreplay.measure.host_time import work
from etreplay.measure.host_time.gaps import END, Gap
from etreplay.measure.host_time.unprofiled import can_measure
from etreplay.measure.host_time.work import measured_host_work

VALUES = torch.randn(64)
SMALL = set(range(100))


def gaps(before_us, op_us, last_us=0.0):
    each = Gap(before_us, 0, op_us, elapsed_us=before_us + op_us)
    return dict.fromkeys(SMALL, each) | {END: Gap(last_us, 0, 0, elapsed_us=last_us)}


def times_us(original, theirs, ours):
    found = measured_host_work(SMALL, original, Settled(*theirs), gaps(4, 6), Settled(*ours))
    return found, found.kinds[0][0].us, found.kinds[0][-1].us


def test_each_side_loses_its_own_profilers_cost():
    # 40 µs an op with the profiler and 20 without, against the replay's 10 and 5.
    assert times_us(gaps(30, 10), (2.0, 100), (0.5, 100))[1] == pytest.approx(15)


def test_a_slower_host_lengthens_the_work_but_not_a_sleep():
    found, each_us, last_us = times_us(gaps(30, 10, 3000), (4.5, 100), (0.5, 200))
    assert (each_us, last_us) == pytest.approx((35, 2000 + 1000))
    assert found.busy_share == pytest.approx(4500 / 6500)


def test_the_work_follows_the_hosts_speed_while_it_is_timed(monkeypatch):
    monkeypatch.setattr(work, "yardstick_us", lambda: 300.0)
    assert work.StepsWork([], 200.0, busy_share=0.5).stretch_now() == 1.25
    assert work.StepsWork([]).stretch_now() == 1


@pytest.mark.parametrize(
    ("last_us", "unprofiled_ms", "can"),
    [(0, 2.0, True), (0, 0.3, False), (0, 6.1, False), (5900, 8.0, True), (6100, 8.0, False)],
)
def test_it_is_measured_only_where_the_host_was_busy_and_the_steps_alike(last_us, unprofiled_ms, can):
    assert can_measure(gaps(30, 10, last_us), SMALL, unprofiled_ms) == can


def test_a_cost_that_only_profiled_steps_have_is_no_host_work(tmp_path):
    def step():
        for _ in range(100):
            end = time.perf_counter() + (400e-6 if torch.autograd._profiler_enabled() else 100e-6)
            while time.perf_counter() < end:
                pass
            VALUES.sin()

    with etreplay.record(tmp_path, iters=1) as recorder:
        for _ in range(20):  # The block ends while the recorder is still watching.
            step()
            recorder.step()
    sidecar = tmp_path / "rank0.recording.json"
    notes = json.loads(sidecar.read_text())
    assert 10 < notes["settled"]["step_ms"] < 25
    # A timed pause does not change with the host's speed, as the yardstick would suggest.
    with pytest.MonkeyPatch.context() as patch:
        for module in ("own", "work"):
            name = f"etreplay.measure.host_time.{module}.yardstick_us"
            patch.setattr(name, lambda: notes["settled"]["yardstick_us"])
        host_ms = etreplay.replay(tmp_path, iters=1).whole_step.host_ms
    assert host_ms == pytest.approx(notes["settled"]["step_ms"], rel=0.3)
