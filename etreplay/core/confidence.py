"""How well a series of step times is known. A margin is half the width of a 95% interval, as a logarithm."""

import math
from collections.abc import Sequence
from functools import lru_cache
from statistics import median, stdev

CONFIDENCE = 0.95
_BATCHES, _LEAST_BATCHES = 8, 3
_QUANTILE_STEPS = 4000


def batch_logs(repeats: Sequence[Sequence[float]], most: int = _BATCHES) -> list[float]:
    """The logarithm of the median of each process, or with too few processes, of each stretch of steps.

    Neighbouring steps meet the same load, so they are not independent observations.
    """
    batches = [own for own in repeats if own]
    if len(batches) < _LEAST_BATCHES:
        samples = [sample for own in batches for sample in own]
        size, count = len(samples), min(len(samples), most)
        batches = [samples[at * size // count : (at + 1) * size // count] for at in range(count)]
    return [math.log(max(median(batch), 1e-6)) for batch in batches]  # A GPU's clock can read 0.


def margin_of_mean(logs: Sequence[float]) -> float | None:
    if len(logs) < _LEAST_BATCHES:
        return None
    return t_quantile(CONFIDENCE, len(logs) - 1) * stdev(logs) / math.sqrt(len(logs))


def margin_of_steps(repeats: Sequence[Sequence[float]]) -> float | None:
    return margin_of_mean(batch_logs(repeats))


def margin_of_ratio(
    first: Sequence[Sequence[float]], second: Sequence[Sequence[float]], in_turns: bool
) -> float | None:
    """Steps that took turns met the same drift, which then cancels."""
    if in_turns:
        most = min(len(batch_logs(side)) for side in (first, second))
        pairs = zip(batch_logs(first, most), batch_logs(second, most), strict=False)
        return margin_of_mean([one - other for one, other in pairs])
    one, other = margin_of_steps(first), margin_of_steps(second)
    return None if one is None or other is None else math.hypot(one, other)


@lru_cache(maxsize=4096)
def t_quantile(confidence: float, freedom: float) -> float:
    """The two-sided critical value of Student's t, for one degree of freedom or more.

    Importing scipy for this would take longer than all the rest of `etreplay compare`. With
    t = sqrt(freedom) / tan(angle), the tail's density is proportional to sin(angle) ** (freedom - 1),
    which is integrated here by the midpoint rule. A test checks it against scipy.
    """
    whole = math.sqrt(math.pi) / 2 * math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom + 1) / 2))
    remaining, width = (1 - confidence) * whole, math.pi / 2 / _QUANTILE_STEPS
    for step in range(_QUANTILE_STEPS):
        area = math.sin((step + 0.5) * width) ** (freedom - 1) * width
        if area >= remaining:
            return math.sqrt(freedom) / math.tan((step + remaining / area) * width)
        remaining -= area
    return 0.0
