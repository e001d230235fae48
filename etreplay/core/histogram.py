"""A coarse histogram of lengths, such as experts' loads. It keeps their skew, but no order or exact value."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

Histogram = Sequence[Sequence[int]]  # A length and its count for each bin, the shortest first.
_BINS_PER_DOUBLING = 3
WIDEST_ERROR = 2 ** (0.5 / _BINS_PER_DOUBLING)  # The ratio between a length and that of its bin.


def histogram_of(lengths: Sequence[int]) -> Histogram:
    bins: Counter[int] = Counter()
    for length, count in Counter(lengths).items():
        power = length and round(math.log2(length) * _BINS_PER_DOUBLING) / _BINS_PER_DOUBLING
        bins[length and round(2**power)] += count
    return sorted(bins.items())


def checked_histogram(saved: Any) -> Histogram:
    """Raises ValueError or TypeError if a file's is none."""
    bins = tuple((int(length), int(count)) for length, count in saved)
    if not all(0 <= length < 2**40 and 0 < count < 2**40 for length, count in bins):
        raise ValueError
    return bins


def lengths_like(histogram: Histogram, count: int) -> list[int]:
    """So many lengths in the histogram's proportions, the shortest first."""
    ends = list(accumulate(own for _, own in histogram))
    return [histogram[bisect(ends, (at + 0.5) * ends[-1] / count)][0] for at in range(count)]
