"""Timing the steps of a loop without making it wait, in one way for the original and for its replay.

On a GPU the host may be many steps ahead. So a step's end is marked with events, which are read afterwards.
"""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import NamedTuple

import torch

from etreplay.core.script_clock import script_clock


class Mark(NamedTuple):
    """The moment at which the host, and all the work that it has launched, has come to a place."""

    host_s: float
    events: list[list[torch.cuda.Event]]  # For each GPU, one on each stream.

    @property
    def is_reached(self) -> bool:
        return all(event.query() for own in self.events for event in own)


class StepClock:
    def __init__(self, streams: Iterable[torch.cuda.Stream]) -> None:
        """Without streams it is the host's clock."""
        self._by_gpu: dict[torch.device, list[torch.cuda.Stream]] = {}
        for stream in dict.fromkeys(streams):
            self._by_gpu.setdefault(stream.device, []).append(stream)

    def mark(self) -> Mark:
        events = [
            [stream.record_event(torch.cuda.Event(enable_timing=True)) for stream in streams]
            for streams in self._by_gpu.values()
        ]
        return Mark(script_clock.now_s(), events)


def times_ms(spans: Sequence[tuple[Mark, Mark]]) -> list[float]:
    """The time between each span's two marks, on the busiest GPU. Blocks until they are reached."""
    if not spans or not spans[0][0].events:
        return [(end.host_s - start.host_s) * 1e3 for start, end in spans]
    by_gpu = zip(*(map(_between, start.events, end.events) for start, end in spans), strict=True)
    return list(max(by_gpu, key=median))


def _between(start: list[torch.cuda.Event], end: list[torch.cuda.Event]) -> float:
    for event in end:
        event.synchronize()
    return max(map(start[0].elapsed_time, end)) - max(map(start[0].elapsed_time, start))
