"""The host's work where the profiler's cost can be measured."""

import json
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import etreplay
from etreplay.core import yardstick
from etreplay.core.recorded import Kernel
from etreplay.core.script_clock import script_clock
from etreplay.core.yardstick import Settled, Settling, Yardstick
from etreplay.measure.host_time.gaps import END, Gap, Wait
from etreplay.measure.host_time.unprofiled import can_measure, settled_step
from etreplay.measure.host_time.work import measured_host_work
from etreplay.trace.model import Recording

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
    assert found.stretch(400) == pytest.approx((2 * 4500 + 2000) / 6500)


def test_calls_into_cuda_bear_their_share_of_the_cost():
    launching = {
        op: gap._replace(cuda_us=40, elapsed_us=80) if op != END else gap for op, gap in gaps(30, 10).items()
    }
    assert times_us(launching, (4.0, 100), (0.5, 100))[1] == pytest.approx(15)


def test_the_scripts_clock_stands_while_the_recorder_runs():
    start_s = script_clock.now_s()
    with script_clock:
        stopped_s = script_clock.now_s()
        with script_clock:
            time.sleep(0.1)
        time.sleep(0.1)
        assert script_clock.now_s() == stopped_s
    time.sleep(0.01)
    assert 0.01 <= script_clock.now_s() - start_s < 0.1


def test_the_second_of_two_steps_is_timed_and_the_slowest_fifth_left_out(monkeypatch):
    now_s, drained, settling = [0.0], [], Settling()
    monkeypatch.setattr(yardstick, "script_clock", SimpleNamespace(now_s=lambda: now_s[0]))
    monkeypatch.setattr(yardstick, "yardstick_us", lambda: 150.0)
    for number, step_ms in enumerate([9, 1, 9, 2, 9, 3, 9, 6, 9, 50]):
        assert not settling.has_enough
        with settling.step(partial(drained.append, number)):
            now_s[0] += step_ms / 1e3
    assert settling.has_enough and settling.result() == (3, 150) and drained == [0, 2, 4, 6, 8]


@pytest.mark.parametrize(("steps_ms", "readings"), [([0.5] * 8, 3), ([8.0], 5), ([1000.0], 16)])
def test_the_yardstick_is_read_in_proportion_to_the_steps(steps_ms, readings):
    own = Yardstick()
    for step_ms in steps_ms:
        own.read_after(step_ms)
    assert len(own.readings_us) == readings


@pytest.mark.parametrize(
    ("kernels", "gpu_share", "ranks", "waits", "holds"),
    [
        (5000, 0.79, 1, True, True),
        (10, 0.81, 1, True, False),
        (10, 0.5, 2, True, False),
        (10, 0.5, 2, False, True),
        (0, 0, 2, False, False),  # On gloo, no profile shows a wait.
        (660, 2, 1, False, True),
        (670, 2, 1, False, False),
        (1100, 1, 1, False, False),
    ],
)
def test_an_unprofiled_step_counts_only_if_no_long_wait_can_lie_in_it(
    kernels, gpu_share, ranks, waits, holds
):
    launched = [Kernel("k", 0.0, 1000 * gpu_share / kernels, 7) for _ in range(kernels)]
    trace = SimpleNamespace(recording=Recording(settled=Settled(1.0, 100.0)), world_size=ranks)
    graph = SimpleNamespace(
        ops=[SimpleNamespace(timing=SimpleNamespace(kernels=launched))], missing=[], subgraph=None
    )
    profiled = [{END: Gap(0, 0, 0, waits=(Wait("stream", 0),) * waits)}]
    assert bool(settled_step(trace, graph, profiled)) == holds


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
        for _ in range(30):  # The block ends while the recorder is still watching.
            step()
            recorder.step()
    sidecar = tmp_path / "rank0.recording.json"
    notes = json.loads(sidecar.read_text())
    assert 10 < notes["settled"]["step_ms"] < 25
    # A timed pause does not change with the host's speed, as the yardstick would suggest.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(yardstick, "yardstick_us", lambda: notes["settled"]["yardstick_us"])
        host_ms = etreplay.replay(tmp_path, iters=1).whole_step.host_ms
    assert host_ms == pytest.approx(notes["settled"]["step_ms"], rel=0.3)
