"""Seeded simulations of whole runs, each stopped by the rule that `ab` uses."""

import math
from collections import Counter
from random import Random
from statistics import fmean

import numpy as np
import pytest
from scipy.special import stdtrit

from etreplay.analysis.diff.attribution import attribute
from etreplay.analysis.diff.pairs import pair_up
from etreplay.analysis.diff.sides import replayed_costs
from etreplay.analysis.gate.paired import (
    MAX_ROUNDS,
    MIN_ROUNDS,
    Pair,
    hints_at_change,
    is_decided,
    look_confidence,
    paired_evidence,
    round_pair,
    scale_op_times,
    sequential_estimate,
)
from etreplay.analysis.stats import Gate, verdict_of
from etreplay.jobs.ab.rounds import turns
from tests.results.build import op, result_of

GATE = Gate()
RUNS = 400
BUDGET_ROUNDS = 20  # What the default budget buys for a short step.
MACHINES = {
    "quiet": {"noise": 0.01},
    "usual": {"noise": 0.025},
    "drifting": {"noise": 0.025, "drift": 0.02},
    "outliers": {"noise": 0.025, "outliers": 0.07},
    "everything": {"noise": 0.03, "drift": 0.02, "outliers": 0.07, "bursts": 0.1},
}


def simulated_rounds(draw, change, noise, drift=0.0, outliers=0.0, bursts=0.0):
    """`noise` and `outliers` belong to a process, `bursts` to a block, and `drift` is a random walk."""
    machine = 0.0
    while True:
        levels = [
            level * math.exp(draw.gauss(0, noise)) * (1.4 if draw.random() < outliers else 1)
            for level in (50, 50 * (1 + change))
        ]
        blocks = []
        for base_first in turns(8, draw):
            times = {}
            for side in (0, 1) if base_first else (1, 0):
                machine += draw.gauss(drift / 4, drift)
                burst = 2 if draw.random() < bursts else 1
                times[side] = levels[side] * math.exp(machine + draw.gauss(0, 0.01)) * burst
            blocks.append(Pair(times[0], times[1]))
        yield round_pair(blocks)


def simulate(change, runs=RUNS, **machine):
    """How often each verdict came, how often the last interval held the truth, and the mean of the rounds."""
    draw, verdicts, covered, lengths = Random(1), Counter(), [], []
    for _ in range(runs):
        rounds, source = [], simulated_rounds(draw, change, **machine)
        while not is_decided(rounds, GATE) and len(rounds) < BUDGET_ROUNDS:
            rounds.append(next(source))
        estimate = sequential_estimate(rounds, GATE)
        verdicts[verdict_of(estimate, GATE.threshold)] += 1
        covered.append(estimate.low <= change <= estimate.high)
        lengths.append(len(rounds))
    return Counter({name: count / runs for name, count in verdicts.items()}), fmean(covered), fmean(lengths)


@pytest.mark.parametrize("confidence", [0.9, 0.95])
def test_the_intervals_of_all_looks_hold_together_where_plain_ones_do_not(confidence):
    draws = np.random.default_rng(1).standard_normal((10_000, MAX_ROUNDS))
    counts = np.arange(MIN_ROUNDS, MAX_ROUNDS + 1)
    means, squares = (values.cumsum(1)[:, MIN_ROUNDS - 1 :] / counts for values in (draws, draws**2))
    statistics = abs(means) / np.sqrt((squares - means**2) / (counts - 1))

    def ever_wrong(levels):
        return (statistics > stdtrit(counts - 1, (1 + np.array(levels)) / 2)).any(1).mean()

    allowed = 1 - confidence
    assert 0.7 * allowed < ever_wrong([look_confidence(n, confidence) for n in counts]) < 1.1 * allowed
    assert ever_wrong(confidence) > 4 * allowed


@pytest.mark.parametrize("machine", MACHINES)
def test_false_alarms_are_rare(machine):
    verdicts, coverage, _ = simulate(0.0, **MACHINES[machine])
    assert verdicts["regression"] <= 1 / 200
    assert verdicts["unchanged"] >= (0.8 if machine == "everything" else 0.95)
    assert coverage >= 0.9


@pytest.mark.parametrize("machine", MACHINES)
def test_a_tenth_slower_is_caught(machine):
    verdicts, coverage, _ = simulate(0.10, **MACHINES[machine])
    assert verdicts["regression"] >= 0.95
    assert coverage >= 0.9


def test_errors_stay_bounded_at_the_edges_where_looks_are_many():
    assert simulate(0.051, **MACHINES["usual"])[0]["unchanged"] <= 0.05
    assert simulate(0.025, **MACHINES["usual"])[0]["regression"] <= 0.05


def test_a_hopeless_machine_is_inconclusive_and_no_alarm():
    verdicts, coverage, _ = simulate(0.0, noise=0.2, bursts=0.3)
    assert verdicts["inconclusive"] >= 0.9 and verdicts["regression"] <= 1 / 60
    assert coverage >= 0.9


def test_less_noise_or_more_change_takes_fewer_rounds():
    assert simulate(0.0, 100, noise=0.01)[2] < 4.5 < simulate(0.0, 100, noise=0.025)[2] < 8
    verdicts, _, rounds = simulate(-0.5, 100, noise=0.025)
    assert verdicts == {"improvement": 1} and rounds < 3.5


def test_two_rounds_are_never_enough():
    assert not is_decided([Pair(50, 100)] * 2, GATE)
    assert is_decided([Pair(50, 100)] * 3, GATE)


def test_a_disturbed_round_is_set_aside_aloud_but_a_frequent_slowdown_stays():
    usual, slow = [Pair(50, 50.2), Pair(60, 59.9), Pair(70, 70.1), Pair(50, 49.8)], Pair(50, 70)
    evidence = paired_evidence([usual[0], slow, *usual[1:]], GATE, "", "")
    assert evidence.base_ms == [50, 60, 70, 50] and abs(evidence.estimate.change) < 0.01
    assert [notice.message[:21] for notice in evidence.warnings] == ["Round 2 was set aside"]
    frequent = paired_evidence([*usual, slow, slow], GATE, "", "")
    assert verdict_of(frequent.estimate, GATE.threshold) == "inconclusive"


def test_ops_are_worth_timing_when_either_side_leads():
    assert [hints_at_change([Pair(50, new)], GATE) for new in (45, 50.5, 55)] == [True, False, True]


def test_each_side_leads_equally_often_in_no_fixed_order():
    draw = Random(0)
    orders = {tuple(turns(8, draw)) for _ in range(20)}
    assert len(orders) > 10 and {sum(order) for order in orders} == {4}


def test_a_slow_moment_while_ops_are_timed_does_not_shift_the_blame():
    base = result_of([op(1, "aten::mm", 9000.0), op(2, "aten::gelu", 1000.0)])
    new = result_of([op(1, "aten::mm", 1.3 * 9000), op(2, "aten::gelu", 1.3 * 2000)])

    def changes(*sides):
        costs = (
            replayed_costs(side, [1.0], ms, True, False) for side, ms in zip(sides, (10, 11), strict=True)
        )
        return attribute(pair_up(*costs), 1000.0, GATE).ops

    assert changes(base, new)[0].name == "aten::mm"
    blamed = changes(scale_op_times(base, 10.0), scale_op_times(new, 11.0))
    assert [(change.name, round(change.share, 6)) for change in blamed] == [("aten::gelu", 1.0)]


def test_kernel_times_are_not_scaled_to_the_step():
    result = result_of([op(1, "aten::mm", 100.0, clock="device")])
    assert scale_op_times(result, 10.0).ops[0].replay_us == 100.0
