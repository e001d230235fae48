"""Where a profile's host waited for the GPU, and for which of its work."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import groupby

from etreplay.core.intervals import Interval
from etreplay.core.recorded import JITTER_US
from etreplay.trace.kineto.impossible_times import end_time
from etreplay.trace.kineto.read import Event
from etreplay.trace.profiled_step import Scope, Sync

# By the name of the call, in CUDA's runtime or driver or in HIP. Freeing memory waits for the whole device.
_SCOPES: dict[Scope, re.Pattern[str]] = {
    "device": re.compile(r".*(DeviceSynchronize|CtxSynchronize)|(cuda|hip)Free"),
    "stream": re.compile(r".*StreamSynchronize|(cuda|hip)Memcpy"),
    "event": re.compile(r".*EventSynchronize"),
}
_QUERIES = ("EventQuery", "StreamQuery")
_LEAST_POLLS = 3


class LaunchOrder:
    """A profile names no event, so a wait is taken to be for the work that ended last before it did."""

    def __init__(self, launches: Sequence[Interval]) -> None:
        """Each from its call to the end of its last kernel."""
        ordered = sorted(launches)
        self.starts_us = [start for start, _ in ordered]
        self._ends = sorted((end, position) for position, (_, end) in enumerate(ordered))

    def awaited(self, wait: Interval) -> tuple[float, int] | None:
        """The end and the position of that launch."""
        launched = bisect_left(self.starts_us, wait[0])
        ended = bisect_right(self._ends, (wait[1] + JITTER_US,))
        return next((self._ends[at] for at in reversed(range(ended)) if self._ends[at][1] < launched), None)


def find_syncs(
    calls: Sequence[Event], op_starts_us: Sequence[float], order: LaunchOrder
) -> list[tuple[Interval, Sync]]:
    """The host's waits for the GPU, each with its span.

    `calls` are those into the GPU's runtime. They and `op_starts_us` are sorted.
    """
    scopes = {name: _scope_of(name) for name in {call.name for call in calls}}
    waits = [((call.start_us, end_time(call)), scope) for call in calls if (scope := scopes[call.name])]
    waits += [(span, "event") for span in _polling(calls, op_starts_us, order)]
    found = []
    for span, scope in sorted(waits):
        awaited = order.awaited(span) if scope != "device" else None
        found.append((span, Sync(span[1], scope, awaited and awaited[1])))
    return found


def _scope_of(name: str) -> Scope | None:
    return next((scope for scope, pattern in _SCOPES.items() if pattern.fullmatch(name)), None)


def _polling(calls: Sequence[Event], op_starts_us: Sequence[float], order: LaunchOrder) -> Iterator[Interval]:
    """A loop that asks again and again, and ends as soon as some work has, is a wait too."""

    def stretch(call: Event) -> int | None:
        return bisect_right(op_starts_us, call.start_us) if call.name.endswith(_QUERIES) else None

    for key, group in groupby(calls, stretch):
        if key is not None and len(polls := list(group)) >= _LEAST_POLLS:
            span = polls[0].start_us, end_time(polls[-1])
            if (awaited := order.awaited(span)) and awaited[0] >= polls[-2].start_us - JITTER_US:
                yield span
