"""Seeded simulations of the gate's statistics, through the path that `compare` takes."""

import math
import random
from collections import Counter

import pytest
from scipy import stats

from etreplay.analysis.gate.evidence import independent_evidence
from etreplay.analysis.stats import Estimate, independent_estimate, inlier_positions, verdict_of
from etreplay.core.confidence import t_quantile
from tests.results.build import result_of

TRIALS = 1000


def run(draw, scale, *, repeats=5, noise=0.025, drift=0.0, outliers=0.0, start=0):
    """Processes that differ by `noise`, each `drift` slower than the last; some are disturbed."""
    processes = []
    for process in range(start, start + repeats):
        centre = 60 * scale * draw.lognormvariate(0, noise) * (1 + drift) ** process
        centre *= draw.uniform(1.2, 1.8) if draw.random() < outliers else 1
        processes.append([centre * draw.lognormvariate(0, 0.003) for _ in range(5)])
    return result_of(samples=processes)


def simulate(change, **conditions):
    """The share of each verdict, and of intervals that hold the true change."""
    draw, counts = random.Random(1), Counter()
    for _ in range(TRIALS):
        base = run(draw, 1, **conditions)
        new = run(draw, 1 + change, start=conditions.get("repeats", 5), **conditions)
        estimate = independent_evidence(base, new, 0.95).estimate
        counts[verdict_of(estimate, 0.05)] += 1
        counts["covered"] += estimate.low <= change <= estimate.high
    return Counter({name: count / TRIALS for name, count in counts.items()})


@pytest.mark.parametrize(
    "conditions",
    [
        {},
        {"repeats": 3},
        {"repeats": 10},
        {"noise": 0.10},
        {"outliers": 0.1},
        {"outliers": 0.3},
        {"drift": 0.001},
    ],
    ids=str,
)
def test_the_interval_covers_and_false_alarms_are_rare(conditions):
    shares = simulate(0.0, **conditions)
    assert 0.93 <= shares["covered"] <= 0.99
    assert shares["regression"] <= 1 / 60


def test_drift_biases_the_interval_but_the_margin_absorbs_half_the_threshold():
    # The new run is 2% slower through drift alone. Saved results cannot show that; alternating can.
    shares = simulate(0.0, drift=0.004)
    assert shares["covered"] < 0.9
    assert shares["regression"] <= 1 / 60


@pytest.mark.parametrize(("conditions", "least"), [({}, 0.95), ({"outliers": 1 / 14}, 0.85)], ids=str)
def test_a_slowdown_of_twice_the_threshold_is_caught(conditions, least):
    shares = simulate(0.10, **conditions)
    assert shares["regression"] >= least
    assert shares["unchanged"] <= 0.005


def test_a_quiet_machine_says_unchanged():
    assert simulate(0.0, noise=0.01)["unchanged"] >= 0.99


@pytest.mark.parametrize("freedom", [1, 2, 2.7, 4, 8, 30, 500])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999, 0.9999])
def test_t_quantiles_agree_with_scipy(confidence, freedom):
    assert t_quantile(confidence, freedom) == pytest.approx(
        stats.t.ppf((1 + confidence) / 2, freedom), rel=1e-3
    )


def test_the_interval_is_scipys_welch_interval():
    base, new = [58.8, 60.1, 64.1, 61.0], [66.0, 71.3, 65.2, 68.8, 67.0]
    logs = [[math.log(time) for time in times] for times in (new, base)]
    expected = stats.ttest_ind(*logs, equal_var=False).confidence_interval(0.95)
    estimate = independent_estimate(base, new, 0.95)
    assert (estimate.low, estimate.high) == pytest.approx([math.expm1(end) for end in expected], abs=5e-4)


def test_only_a_few_far_slower_processes_are_set_aside():
    usual = [58.8, 60.0, 61.5, 62.0, 64.1]
    assert inlier_positions(usual, [59, 88.1, 60, 61, 63]) == ([0, 1, 2, 3, 4], [0, 2, 3, 4])
    assert len(inlier_positions(usual, [59, 88, 89, 60, 61])[1]) == 4
    assert len(inlier_positions(usual, [59, 30, 62, 60, 61])[1]) == 5
    assert len(inlier_positions(usual, [59, 88, 60])[1]) == 3


@pytest.mark.parametrize(
    ("change", "low", "high", "verdict"),
    [
        (0.10, 0.06, 0.14, "regression"),
        (0.06, 0.01, 0.11, "inconclusive"),
        (0.04, 0.039, 0.041, "unchanged"),
        (0.0, -0.08, 0.08, "inconclusive"),
        (-0.03, -0.08, 0.02, "unchanged"),
        (-0.09, -0.2, 0.02, "inconclusive"),
        (-0.10, -0.14, -0.06, "improvement"),
    ],
)
def test_verdicts(change, low, high, verdict):
    assert verdict_of(Estimate(change, low, high, 0.95), 0.05) == verdict
