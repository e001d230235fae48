"""Statistics of step times: summaries of the samples, and confidence intervals for a change.

Each process counts as one observation, because steps within a process agree far more closely than processes
do. Times are compared as logarithms, since noise on a shared machine scales with the time itself. It is all
plain Python, so that the gate starts quickly.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median, quantiles
from typing import Literal

from etreplay.core.confidence import margin_of_steps, t_quantile
from etreplay.results.model import Result, StepTime, WholeStep

Verdict = Literal["regression", "improvement", "unchanged", "inconclusive"]

MIN_PROCESSES = 3  # With two, there is no telling which one is the outlier.
ADVISED_PROCESSES = 5

_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Gate:
    """The limits past which a comparison fails. Thresholds are fractions."""

    threshold: float = 0.05
    memory_threshold: float = 0.10
    fail_inconclusive: bool = False
    confidence: float = 0.95

    def passes(self, verdict: Verdict) -> bool:
        return not self.fail_inconclusive if verdict == "inconclusive" else verdict != "regression"


def threshold_text(fraction: float) -> str:
    return f"{fraction * 100:g}%"


@dataclass(frozen=True)
class Estimate:
    """A relative change in time (new / base - 1), with its confidence interval."""

    change: float
    low: float
    high: float
    confidence: float

    @classmethod
    def from_logs(cls, log_ratio: float, margin: float, confidence: float) -> "Estimate":
        logs = (log_ratio, log_ratio - margin, log_ratio + margin)
        change, low, high = (math.expm1(min(value, 100.0)) for value in logs)
        return cls(change, low, high, confidence)

    @property
    def margin(self) -> float:
        """Half the interval's width, as a logarithm."""
        return math.log1p(self.high) - math.log1p(self.change)

    def widened(self, doubt: float) -> "Estimate":
        """A wider interval. `doubt` is a further error, as a logarithm, independent of the noise."""
        return self.from_logs(math.log1p(self.change), math.hypot(self.margin, doubt), self.confidence)


def all_samples(step: StepTime | WholeStep) -> list[float]:
    return [sample for repeat in step.samples_ms for sample in repeat]


def interval_ms(step: StepTime | WholeStep) -> list[float] | None:
    doubt = margin_of_steps(step.samples_ms)
    if doubt is None or not step.median_ms:
        return None
    return [step.median_ms * math.exp(side * doubt) for side in (-1, 1)]


def repeat_medians(result: Result) -> list[float]:
    """The median step time of each process."""
    return [median(repeat) for repeat in result.step.samples_ms if repeat]


def quartiles(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) == 1:
        return samples[0], samples[0]
    lower, _, upper = quantiles(samples, n=4, method="inclusive")
    return lower, upper


def median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def verdict_of(estimate: Estimate, threshold: float) -> Verdict:
    """A change counts if it is past the threshold and its whole interval is past half of that.

    Asking the interval to clear the whole threshold misses too many changes of twice its size. Asking it
    only to clear zero lets through any small shift of the machine between the two runs.
    """
    if estimate.change > threshold and estimate.low > threshold / 2:
        return "regression"
    if estimate.change < -threshold and estimate.high < -threshold / 2:
        return "improvement"
    if estimate.high <= threshold and estimate.change >= -threshold:
        return "unchanged"
    return "inconclusive"


def independent_estimate(base: Sequence[float], new: Sequence[float], confidence: float) -> Estimate:
    """Welch's interval for the ratio of geometric means. Each side needs two positive times or more."""
    sides = [[math.log(time) for time in times] for times in (base, new)]
    errors = [_variance(side) / len(side) for side in sides]
    log_ratio = fmean(sides[1]) - fmean(sides[0])
    if sum(errors) < 1e-24:
        return Estimate.from_logs(log_ratio, 0.0, confidence)
    freedom = sum(errors) ** 2 / sum(e**2 / (len(side) - 1) for e, side in zip(errors, sides, strict=True))
    margin = t_quantile(confidence, round(freedom, 1)) * math.sqrt(sum(errors))
    return Estimate.from_logs(log_ratio, margin, confidence)


def inliers(
    sides: Sequence[Sequence[float]], sigmas: float, least_ratio: float, distance: Callable[[float], float]
) -> list[list[int]]:
    """For each side's logarithms, the positions of those that are no outliers.

    An outlier's `distance` from its side's median is beyond both `sigmas` robust standard deviations and
    `least_ratio`. Fewer than a third of a side are dropped, so a change that hits many processes still shows.
    """
    excesses = [
        [value - middle for value in side] for side, middle in zip(sides, map(median, sides), strict=True)
    ]
    # An odd count's middle value deviates by 0 by construction, and says nothing about the spread.
    deviations = [value for side in excesses for value in sorted(map(abs, side))[len(side) % 2 :]]
    limit = max(sigmas * _MAD_TO_SIGMA * median(deviations or [0.0]), math.log(least_ratio))
    return [_positions_within(list(map(distance, side)), limit) for side in excesses]


def inlier_positions(base: Sequence[float], new: Sequence[float]) -> tuple[list[int], list[int]]:
    """Of each side's processes. Other work on a machine only ever slows one down, so fast ones all count."""
    before, after = inliers([list(map(math.log, times)) for times in (base, new)], 5.0, 1.10, operator.pos)
    return before, after


def _positions_within(excesses: list[float], limit: float) -> list[int]:
    furthest_first = sorted(range(len(excesses)), key=lambda position: -excesses[position])
    candidates = furthest_first[: (len(excesses) - 1) // 3]
    return [i for i, excess in enumerate(excesses) if excess <= limit or i not in candidates]


def _variance(values: list[float]) -> float:
    mean = fmean(values)
    return sum((value - mean) ** 2 for value in values) / (len(values) - 1)
