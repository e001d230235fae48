"""Spans of time that may overlap."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate

Interval = tuple[float, float]  # Its start and end, in microseconds.


def union_us(intervals: Iterable[Interval]) -> float:
    """The time that at least one of the intervals covers."""
    return Intervals(intervals).overlap_us(float("-inf"), float("inf"))


class Intervals:
    def __init__(self, intervals: Iterable[Interval]) -> None:
        self._starts: list[float] = []
        self._ends: list[float] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(end, self._ends[-1])
            else:
                self._starts.append(start)
                self._ends.append(end)
        lengths = (end - start for start, end in zip(self._starts, self._ends, strict=True))
        self._totals = list(accumulate(lengths, initial=0.0))

    def __iter__(self) -> Iterator[Interval]:
        """In order, with those that touch joined."""
        return zip(self._starts, self._ends, strict=True)

    def overlap_us(self, start: float, end: float) -> float:
        return self._until(end) - self._until(start)

    def holds(self, time: float) -> bool:
        begun = bisect_right(self._starts, time)
        return bool(begun) and time <= self._ends[begun - 1]

    def _until(self, time: float) -> float:
        begun = bisect_right(self._starts, time)
        return self._totals[begun] - max(self._ends[begun - 1] - time, 0.0) if begun else 0.0
