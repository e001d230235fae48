"""Where a profile's host waited for the GPU, and for which of its work."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from math import inf
from typing import Literal, NamedTuple

from etreplay.core.recorded import JITTER_US, LATENCY_US
from etreplay.trace.events import Events, RuntimeCall, last_end_us

Scope = Literal["device", "stream", "event"]

# By the name of the call, in CUDA's runtime or driver or in HIP. Freeing memory waits for the whole device.
_SCOPES: dict[Scope, re.Pattern[str]] = {
    "device": re.compile(r".*(DeviceSynchronize|CtxSynchronize)|(cuda|hip)Free"),
    "stream": re.compile(r".*StreamSynchronize|(cuda|hip)Memcpy"),
    "event": re.compile(r".*EventSynchronize"),
}
_QUERIES = ("EventQuery", "StreamQuery")
_LEAST_POLLS = 3
_FULL_QUEUE = 128  # Kernels. A stream holds about 1,024, and fewer if their arguments are large.
_STAGED_SHARE = 0.1  # A copy from pageable memory returns when its last piece has been staged.


class Sync(NamedTuple):
    """A call in which the program asks to wait."""

    start_us: float
    end_us: float
    thread: int
    scope: Scope
    launch: int | None = None  # The last one that it waited for, as a position in `Events.launches`.


def find_syncs(events: Events) -> list[Sync]:
    """In the order of their ends. A profile names no event, so one is taken for the work that ended last."""
    if not events.runtime:
        return []
    starts_us = [call.start_us for call in events.launches]
    ends = sorted((last_end_us(call.kernels), position) for position, call in enumerate(events.launches))

    def awaited(start_us: float, end_us: float) -> int | None:
        launched, ended = bisect_left(starts_us, start_us), bisect_right(ends, (end_us + JITTER_US,))
        return next((ends[at][1] for at in reversed(range(ended)) if ends[at][1] < launched), None)

    syncs = [
        Sync(*call[1:4], scope, None if scope == "device" else awaited(call.start_us, call.end_us))
        for call in events.runtime
        if (scope := _scope_of(call.name))
    ]
    for polls in _polling(events):
        # A loop that asks again and again, and ends as soon as some work has, is a wait too.
        launch = awaited(polls[0].start_us, polls[-1].end_us)
        if (
            launch is not None
            and last_end_us(events.launches[launch].kernels) >= polls[-2].start_us - JITTER_US
        ):
            syncs.append(Sync(polls[0].start_us, polls[-1].end_us, polls[0].thread, "event", launch))
    return sorted(syncs, key=lambda sync: sync.end_us)


@cache
def _scope_of(name: str) -> Scope | None:
    return next((scope for scope, pattern in _SCOPES.items() if pattern.fullmatch(name)), None)


def _polling(events: Events) -> Iterator[list[RuntimeCall]]:
    """The runs of queries between which their thread called nothing else."""
    threads: dict[int, list[RuntimeCall]] = defaultdict(list)
    for call in events.runtime:
        threads[call.thread].append(call)
    for thread, calls in threads.items():
        starts_us = [call.start_us for call in events.calls if call.thread == thread]
        stretches = (
            bisect_right(starts_us, each.start_us) if each.name.endswith(_QUERIES) else -1 for each in calls
        )
        for stretch, group in groupby(zip(stretches, calls, strict=True), lambda pair: pair[0]):
            if stretch >= 0 and len(polls := [call for _, call in group]) >= _LEAST_POLLS:
                yield polls


def is_blocking_copy(call: RuntimeCall) -> bool:
    """Whether it returned only when its copy between host and device was done, whatever its name says."""
    if len(call.kernels) != 1 or not (copy := call.kernels[0]).name.startswith("Memcpy"):
        return False
    never_blocks = "Async" in call.name and ("Pinned" in copy.name or "DtoD" in copy.name)
    return not never_blocks and copy.end_us <= call.end_us + _STAGED_SHARE * copy.duration_us + JITTER_US


def full_queue_waits(events: Events, unseen_until_us: float) -> Iterator[tuple[RuntimeCall, float]]:
    """The calls that took long while much was queued, each with the moment from which it was blocked.

    Until `unseen_until_us` the queue held an unknown number of kernels from before the profile.
    """
    leftovers = events.leftovers
    launched_us = [call.start_us for call in events.launches for _ in call.kernels]
    ended_us = sorted(
        kernel.end_us for own in (leftovers, *(c.kernels for c in events.launches)) for kernel in own
    )
    by_name: dict[str, list[RuntimeCall]] = defaultdict(list)
    for call in events.runtime:
        by_name[call.name].append(call)
    for name, calls in by_name.items():
        if _scope_of(name) or name.endswith(_QUERIES):
            continue
        # Nearly every call of a loop that runs far ahead is blocked, so only the quickest tell their cost.
        quick_us = 2 * min(call.end_us - call.start_us for call in calls)
        for call in calls:
            usual_us = min(quick_us, LATENCY_US * len(call.kernels) or inf)
            if call.end_us - call.start_us <= 2 * usual_us + JITTER_US:
                continue
            queued = bisect_left(launched_us, call.start_us) - bisect_right(ended_us, call.start_us)
            is_full = len(leftovers) + queued >= _FULL_QUEUE or call.end_us < unseen_until_us
            if is_full and not is_blocking_copy(call):
                yield call, call.start_us + usual_us
