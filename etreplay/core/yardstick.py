"""A fixed piece of Python work, whose time tells how fast the host is just now.

Recordings are held against later replays by this time, so the work must stay the same in every release.
"""

import time
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

_NESTED = {"a": [1, 2, {"b": [3, 4.5]}], "c": {"d": ["x", "y"], "e": [[0], [1], [2]]}}
_COPIES = 40


class Settled(NamedTuple):
    """An unprofiled step once the loop is warm, and the yardstick in turns with it."""

    step_ms: float
    yardstick_us: float

    @staticmethod
    def of(steps_ms: Sequence[float], readings_us: Sequence[float]) -> "Settled":
        return Settled(round(_faster_half(steps_ms), 4), round(_faster_half(readings_us), 4))


def yardstick_us() -> float:
    """Taking it lasts about a quarter of a millisecond."""
    for _ in range(_COPIES // 4):  # Untimed, or it would depend on what the step left in the caches.
        _copy(_NESTED)
    start_ns = time.perf_counter_ns()
    for _ in range(_COPIES):
        _copy(_NESTED)
    return (time.perf_counter_ns() - start_ns) / 1e3


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, map(_copy, value.values()), strict=True))
    return list(map(_copy, value)) if isinstance(value, list) else value


def _faster_half(times: Sequence[float]) -> float:
    """Their mean. Cold caches and other processes only ever add time."""
    return fmean(sorted(times)[: (len(times) + 1) // 2])
