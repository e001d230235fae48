"""Timing the host against a fixed piece of Python work, which tells how fast the host is just now.

Recordings are held against later replays by that time, so the work must stay the same in every release.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any, NamedTuple

from etreplay.core.script_clock import script_clock

_NESTED = {"a": [1, 2, {"b": [3, 4.5]}], "c": {"d": ["x", "y"], "e": [[0], [1], [2]]}}
_COPIES = 40
_READING_EVERY_MS, _MOST_READINGS = 2.0, 16  # Of the steps' time; at once.
_LEAST_STEPS, _LEAST_MS = 5, 3.0  # Short steps take several to warm the caches.
_KEPT_SHARE = 0.8  # The slowest of the rest were interrupted, or met cold caches.


class Settled(NamedTuple):
    """The host's time for a warm, unprofiled step, and the yardstick in turns with it."""

    step_ms: float
    yardstick_us: float


class Yardstick:
    """One reading says little on a shared machine, so they are taken in proportion to the steps' time."""

    def __init__(self) -> None:
        self.readings_us: list[float] = []
        self._due = 1.0

    def read_after(self, steps_ms: float) -> None:
        self._due = min(self._due + steps_ms / _READING_EVERY_MS, _MOST_READINGS)
        while self._due >= 1:
            self.readings_us.append(yardstick_us())
            self._due -= 1

    def lately_us(self) -> float:
        return _typical(self.readings_us[-_MOST_READINGS:])


class Settling:
    """Takes a `Settled`, in one way for the original and for its replay."""

    def __init__(self) -> None:
        self._steps_ms: list[float] = []
        self._yardstick = Yardstick()
        self._total_ms = 0.0
        self._is_timed = True  # The latest step.

    @contextmanager
    def step(self, drain: Callable[[], object]) -> Iterator[None]:
        """Steps go in pairs. The first begins once `drain` has waited for the GPU, and warms the caches.

        The second is timed. Two steps seldom fill the GPU's queue, so the time is the host's own.
        """
        self._is_timed = not self._is_timed
        if not self._is_timed:
            drain()
        start_s = script_clock.now_s()
        yield
        if self._is_timed:
            self.add((script_clock.now_s() - start_s) * 1e3)

    def add(self, step_ms: float) -> None:
        self._steps_ms.append(step_ms)
        self._total_ms += step_ms
        self._yardstick.read_after(step_ms)

    @property
    def has_enough(self) -> bool:
        return len(self._steps_ms) >= _LEAST_STEPS and self._total_ms >= _LEAST_MS

    def result(self) -> Settled:
        return Settled(_typical(self._steps_ms), _typical(self._yardstick.readings_us))


def yardstick_us() -> float:
    """Taking it lasts about a quarter of a millisecond."""
    for _ in range(_COPIES // 4):  # Untimed, or it would depend on what the step left in the caches.
        _copy(_NESTED)
    start_ns = time.perf_counter_ns()
    for _ in range(_COPIES):
        _copy(_NESTED)
    return (time.perf_counter_ns() - start_ns) / 1e3


def _typical(times: Sequence[float]) -> float:
    """A mean, since a median would weigh the machine's speeds otherwise for short times than for long."""
    return round(fmean(sorted(times)[: max(round(_KEPT_SHARE * len(times)), 1)]), 4)


def _copy(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(zip(value, map(_copy, value.values()), strict=True))
    return list(map(_copy, value)) if isinstance(value, list) else value
