"""Summaries of step samples. Plain Python, so that the gate starts quickly."""

from collections.abc import Sequence
from statistics import median, quantiles

from etreplay.results.model import Result


def all_samples(result: Result) -> list[float]:
    return [sample for repeat in result.step.samples_ms for sample in repeat]


def repeat_medians(result: Result) -> list[float]:
    """One figure for each process."""
    return [median(repeat) for repeat in result.step.samples_ms if repeat]


def quartiles(samples: Sequence[float]) -> tuple[float, float]:
    if len(samples) == 1:
        return samples[0], samples[0]
    lower, _, upper = quantiles(samples, n=4, method="inclusive")
    return lower, upper
