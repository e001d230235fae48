"""However a profile is damaged, its timeline checks, its parts add up, and nothing raises."""

import random

import pytest

from benchmarks.timeline.made_up import profiles
from etreplay import InputError
from etreplay.export.perfetto import perfetto_trace
from etreplay.jobs.timeline import job_accounts
from etreplay.timeline.explain import explain
from etreplay.trace.job import open_job
from tests.timeline.test_what_ifs import random_program

NAMES = [
    "cudaGraphLaunch",
    "cudaEventQuery",
    "cudaEventSynchronize",
    "gloo:send",
    "c10d::send",
    "Optimizer.step#X",
]


def damage(events, rng):
    share, kept = rng.choice([0.01, 0.1, 0.6]), []
    changes = [
        lambda each: [],
        lambda each: [each, each],
        lambda each: [each | {"ts": each["ts"] + rng.gauss(0, rng.choice([3, 3000]))}],
        lambda each: [each | {"dur": each["dur"] * rng.choice([0, 0.1, 30])}],
        lambda each: [each | {"tid": rng.randrange(4), "args": each["args"] | {"stream": rng.randrange(4)}}],
        lambda each: [each | {"name": rng.choice(NAMES)}],
        lambda each: [each | {"args": {"correlation": rng.randrange(40)}}],
    ]
    chosen, lacking = (
        rng.sample(changes, 3),
        rng.choice([None, None, "kernel", "cpu_op", "cuda_runtime", "user_annotation"]),
    )
    for each in events:
        kept += rng.choice(chosen)(each) if rng.random() < share else [each]
    return [each for each in kept if each["cat"] != lacking]


@pytest.mark.parametrize("seed", range(60))
def test_any_damage(tmp_path, seed):
    rng = random.Random(seed)
    path = profiles(
        tmp_path, random_program(rng), lambda events: damage(events, rng), ranks=rng.choice([1, 2])
    )
    try:
        accounts = job_accounts(open_job(path))
        found = explain([each.profile for each in accounts], {"gpu": 2}).explanation
    except InputError:
        pytest.skip("too little of it is left")
    accounts[0].timeline.check()
    assert perfetto_trace(accounts)
    assert (found.what_if.predicted_ms is None) == (abs(found.timeline_error) > 0.01)
    for own in found.activities:
        parts_ms = own.compute_ms + own.communication_ms + own.idle_ms + own.unknown_ms
        assert parts_ms == pytest.approx(own.step_ms, abs=0.01)
