"""The sequential test of `etreplay ab`. Each round times a fresh process of both sides at about one moment.

Whatever slows the whole machine slows both sides, and leaves a round's ratio alone. The ratios are tested
after every round. Each such test is a "look", and its interval is widened until all of them hold together.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean, median, stdev
from typing import NamedTuple

from etreplay.analysis.gate.evidence import Evidence
from etreplay.analysis.stats import MIN_PROCESSES, Estimate, Gate, inliers, verdict_of
from etreplay.core.confidence import t_quantile
from etreplay.core.notice import Notice
from etreplay.results.model import Result, step_count

MIN_ROUNDS = MIN_PROCESSES
MAX_ROUNDS = 300  # As far as the looks were calibrated.

# Each look up to this round gets a fifth of the allowed error, and later ones less and less. Looks share
# most of their data, so the parts may add up to more than the whole. The t statistic does not depend on
# the size of the noise, so one simulation settles these two numbers for every machine; a test repeats it.
_EARLY_ROUNDS = 8
_EARLY_SHARE = 0.2
_ALARM_SHARE = 0.1  # The part of the allowed error that early stops at a false change may use.


class Pair(NamedTuple):
    base_ms: float
    new_ms: float

    @property
    def log_ratio(self) -> float:
        return math.log(self.new_ms / self.base_ms)


def round_pair(blocks: Sequence[Pair]) -> Pair:
    """A round's two step times, from the middle half of its blocks, since a short disturbance hits one."""
    ordered, cut = sorted(blocks, key=lambda pair: pair.log_ratio), len(blocks) // 4
    return Pair(*map(geometric_mean, zip(*ordered[cut : len(ordered) - cut], strict=True)))


def scale_op_times(result: Result, step_ms: float) -> Result:
    """Scale a result's op times so that they add up to the round's `step_ms`.

    Ops are timed after the steps, when the machine may be faster or slower, but their shares still hold. They
    add up to the step only on the CPU and without collectives, so other results are returned as they are.
    """
    totals_us: dict[int, float] = defaultdict(float)
    for op in result.ops:
        totals_us[op.rank] += op.replay_us or 0.0
    if result.collectives or not any(totals_us.values()) or any(op.clock == "device" for op in result.ops):
        return result
    scale = step_ms * 1e3 * step_count(result) / max(totals_us.values())
    return replace(
        result, ops=[replace(op, replay_us=op.replay_us and op.replay_us * scale) for op in result.ops]
    )


def look_confidence(rounds: int, confidence: float) -> float:
    """The confidence that one look needs, for the intervals of all looks to hold with `confidence`."""
    return 1 - (1 - confidence) * _EARLY_SHARE * min(1.0, (_EARLY_ROUNDS / rounds) ** 2)


def sequential_estimate(rounds: Sequence[Pair], gate: Gate) -> Estimate:
    """The change so far, with an interval that is valid whenever the rounds stop, from MIN_ROUNDS on.

    A verdict rests on one end of the interval, so each end has the gate's confidence.
    """
    confidence = round(2 * gate.confidence - 1, 12)
    logs = [rounds[position].log_ratio for position in _inlier_rounds(rounds)]
    critical = t_quantile(look_confidence(len(rounds), confidence), len(logs) - 1)
    return Estimate.from_logs(fmean(logs), critical * stdev(logs) / math.sqrt(len(logs)), confidence)


def is_decided(rounds: Sequence[Pair], gate: Gate) -> bool:
    """Whether the rounds so far settle the verdict, so that no more are needed."""
    if len(rounds) < MIN_ROUNDS:
        return False
    verdict = verdict_of(sequential_estimate(rounds, gate), gate.threshold)
    if verdict in ("unchanged", "inconclusive"):
        return verdict == "unchanged"
    # Noise that dwarfs the threshold would raise alarms at the interval's full error rate.
    strict = sequential_estimate(rounds, replace(gate, confidence=1 - (1 - gate.confidence) * _ALARM_SHARE))
    return strict.low > 0 or strict.high < 0


def hints_at_change(rounds: Sequence[Pair], gate: Gate) -> bool:
    return abs(median(pair.log_ratio for pair in rounds)) > math.log1p(gate.threshold / 2)


def paired_evidence(rounds: Sequence[Pair], gate: Gate, method: str, advice: str) -> Evidence:
    kept = _inlier_rounds(rounds)
    warnings = [
        Notice(
            "outlier",
            f"Round {position + 1} was set aside as far from the others: base {pair.base_ms:.4g} ms, "
            f"new {pair.new_ms:.4g} ms.",
        )
        for position, pair in enumerate(rounds)
        if position not in kept
    ]
    base_ms, new_ms = ([rounds[position][side] for position in kept] for side in (0, 1))
    return Evidence(sequential_estimate(rounds, gate), base_ms, new_ms, method, advice, tuple(warnings))


def _inlier_rounds(rounds: Sequence[Pair]) -> list[int]:
    """Either side of a round may have been slowed, so its ratio can be off in both directions."""
    return inliers([[pair.log_ratio for pair in rounds]], 3.0, 1.15, abs)[0]
