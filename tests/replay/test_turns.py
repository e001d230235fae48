"""When timing stops, and in what order the sides run."""

import math
from itertools import cycle, islice
from random import Random

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core.confidence import margin_of_steps
from etreplay.core.options import Options
from etreplay.jobs import usage
from etreplay.measure.step import StepTimer
from etreplay.measure.turns import time_in_turns
from etreplay.report.units import with_margin
from tests.replaying import recorded

VALUES = torch.randn(64)


class Side:
    def __init__(self, times_ms, order=None, steps=1):
        self.times_ms, self.order, self.steps, self.count = cycle(times_ms), order or [], steps, 0

    def warm_up(self, count):
        pass

    def turn(self):
        self.order.append(self)
        self.count += self.steps
        return list(islice(self.times_ms, self.steps))


@pytest.mark.parametrize(
    ("times_ms", "steps", "options", "count"),
    [
        ([10.0], 2, {}, 10),  # Steady from the start, so five turns do.
        ([10.0, 30.0, 20.0], 1, {"budget": 0.12}, 6),
        ([9000.0, 5000.0], 1, {}, 5),  # Whatever the budget is.
        ([0.01] * 60 + [0.02] * 60, 20, {}, 400),
        ([10.0], 1, {"iters": 37, "budget": 0.01}, 37),
    ],
)
def test_it_stops_when_the_step_is_known_or_the_time_is_spent(times_ms, steps, options, count):
    time_in_turns([side := Side(times_ms, steps=steps)], Options(**options))
    assert side.count == count


def test_sides_change_places_and_a_steady_one_goes_on_beside_a_noisy_one():
    order = ["start"]
    steady, noisy = Side([10.0], order), Side([10.0, 30.0, 20.0], order)
    time_in_turns([steady, noisy], Options(budget=0.1))
    assert order[1:5] == [steady, noisy, noisy, steady] and steady.count == noisy.count == 7


def test_the_interval_holds_the_truth_although_neighbouring_steps_are_alike():
    draw, held = Random(0), 0
    for _ in range(300):
        loads = [draw.gauss(0, 0.05) for _ in range(8)]
        samples = [math.exp(load + draw.gauss(0, 0.01)) for load in loads for _ in range(10)]
        held += abs(math.log(sorted(samples)[40])) <= margin_of_steps([samples])
    assert 0.87 <= held / 300 < 1


@pytest.mark.parametrize(
    ("ratio", "margin", "text"),
    [
        (0.9791, 0.021, "0.98 ± 0.02"),
        (1.0012, 0.0, "1.001 ± 0.001"),
        (1.0, 0.0098, "1.00 ± 0.01"),
        (163.0, 0.05, "163 ± 8"),
    ],
)
def test_a_ratio_has_the_digits_that_its_margin_supports(ratio, margin, text):
    assert with_margin(ratio, margin) == text


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return recorded(lambda: VALUES.sin().cos(), tmp_path_factory.mktemp("turns"))


def test_the_step_and_its_ops_take_turns_and_carry_their_intervals(trace, monkeypatch):
    order = []
    for name in ("time", "time_whole"):
        timing = getattr(StepTimer, name)
        monkeypatch.setattr(StepTimer, name, lambda *given, n=name, t=timing: order.append(n) or t(*given))
    result = etreplay.replay(trace, budget=0.001)
    assert order[:4] == ["time", "time_whole", "time_whole", "time"]
    assert len(result.step.samples_ms[0]) == len(result.whole_step.samples_ms[0]) >= 5
    for step in (result.step, result.whole_step):
        assert step.interval_ms[0] <= step.median_ms <= step.interval_ms[1]


def test_modes_that_do_not_fit_together_run_one_after_another(trace, monkeypatch, capsys):
    monkeypatch.setattr(usage, "free_memory", lambda: -1)
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    assert main([str(trace), "--mode", "eager,pt2", "--iters", "3"]) == 0
    assert "one after another" in " ".join(capsys.readouterr().out.split())
