"""Gates by time judge the host's work too."""

import json
import time

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.results.model import Original, WholeStep
from tests.replaying import recorded
from tests.results.build import repeated


def measured(host_ms, exposed_ms=None, recorded_ms=None, op_us=10.0, ops_ms=10):
    result = repeated({"aten::mm": ops_ms * 1000})
    whole_ms = result.step.median_ms + (host_ms if exposed_ms is None else exposed_ms)
    result.whole_step = WholeStep(whole_ms, [[whole_ms]], host_ms=host_ms)
    result.original = Original(recorded_ms or whole_ms, "unprofiled")
    result.ops[0].original_host_us = op_us
    return result


def test_a_rise_in_host_work_is_named_and_leaves_the_change_to_the_ops():
    found = etreplay.compare(measured(1), measured(12))
    assert (found.verdict, found.time_verdict) == ("regression", "unchanged") and abs(found.change) < 0.02
    assert [each.code for each in found.failures] == ["more_host_work"] and "on the host" in repr(found)
    assert found.to_dict()["host"]["step_change"] == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize(
    "base, new",
    [
        (measured(10), measured(15)),  # Recordings differ by that much.
        (measured(1, ops_ms=1000), measured(12, ops_ms=1000)),  # It is under the threshold.
        (measured(1, exposed_ms=0), measured(8, exposed_ms=0)),  # The GPU hides it.
        (measured(1), measured(12, recorded_ms=11.2)),  # Only the profiled steps were slow.
        (measured(5), measured(15, op_us=30)),  # The whole machine was.
        (measured(0.1), measured(5, recorded_ms=40)),  # Another process kept stopping the recorded one.
    ],
)
def test_other_rises_pass(base, new):
    assert etreplay.compare(base, new).verdict == "unchanged"


def test_a_busy_machine_excuses_no_more_than_a_few_time_slices():
    assert not etreplay.compare(measured(0.1), measured(20, recorded_ms=400)).passed


def test_without_a_profile_the_recorded_steps_tell():
    base, slightly, far = sides = measured(1), measured(12), measured(100)
    for side in sides:
        side.whole_step = None
    assert etreplay.compare(base, slightly).passed and not etreplay.compare(base, far).passed


@pytest.mark.parametrize("gate", ["compare", "ab"])
def test_a_slow_loader_fails_the_gate(gate, tmp_path):
    x = torch.ones(64, 64)
    sides = [recorded(lambda s=s: (time.sleep(s), x @ x), tmp_path / f"{s}") for s in (0, 0.05)]
    if gate == "compare":
        for at, trace in enumerate(sides):
            result, sides[at] = etreplay.replay(trace, iters=3), tmp_path / f"{at}.json"
            result.step.samples_ms *= 3  # In place of three processes, which tell nothing about the host.
            result.save(sides[at])
    rounds = ["--repeats", "3"] * (gate == "ab")
    assert main([gate, *map(str, sides), *rounds, "--json", str(tmp_path / "verdict.json")]) == 1
    failures = json.loads((tmp_path / "verdict.json").read_text())["failures"]
    assert [each["code"] for each in failures] == ["more_host_work"]
