"""A fixed piece of Python work, whose time tells how fast the host is just now.

Recordings are held against later replays by this time, so the work must stay the same in every release.
"""

import time
from typing import Any, NamedTuple

_NESTED = {"a": [1, 2, {"b": [3, 4.5]}], "c": {"d": ["x", "y"], "e": [[0], [1], [2]]}}
_COPIES = 40


class Settled(NamedTuple):
    """An unprofiled step once the loop is warm, and the yardstick in turns with it."""

    step_ms: float
    yardstick_us: float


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
