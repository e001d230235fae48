"""Finding the events of a profile whose times cannot be true, so that they never become the original's."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import median_low
from typing import Protocol, TypeVar

from etreplay.trace.model import STEP_LABEL, Node
from etreplay.trace.parsed import Damage

# An operator returns before the call around it does. Labels, and c10d's calls, may stay open for longer.
_OPERATOR = re.compile(r"(?!c10d::|profiler::)\w+::\w+", re.ASCII)
_DAY_US = 86_400e6
_MINUTE_US = 60e6
_ROUNDING_US = 2.0  # Old profiles hold whole microseconds.
_OVERLAP_US = 1000.0  # A recent GPU may start a kernel before the last one on its stream has ended.
_CLOCK_SKEW_US = 10_000.0  # Between the host's clock and a GPU's.


class Timed(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def start_us(self) -> float: ...
    @property
    def duration_us(self) -> float: ...


Event = TypeVar("Event", bound=Timed)


def note_left_out(damage: Damage, count: int) -> None:
    if count:
        damage.note(
            "impossible_times",
            "an event's time is zero, absent, or at odds with the others, so it was left out",
            count,
        )


def possible_times(events: Sequence[Timed]) -> Callable[[Timed], bool]:
    """A test for one event by itself."""
    starts = [event.start_us for event in events if event.start_us and math.isfinite(event.start_us)]
    middle = median_low(starts) if starts else 0.0
    starts_at_zero = min(starts, default=0.0) < _MINUTE_US  # Some tools shift all times so.
    counts_nanoseconds = any(start % 1 for start in starts[:1000])

    def is_possible(event: Timed) -> bool:
        start, duration = event.start_us, event.duration_us
        return (
            abs(start - middle) < _DAY_US
            and (start != 0 or starts_at_zero)
            and (0 < duration < _DAY_US or (duration == 0 and not counts_nanoseconds))
        )

    return is_possible


def crossing_calls(calls: Iterable[Event]) -> set[Event]:
    """Of one thread's calls in start order, those that begin inside another and end after it."""
    found: set[Event] = set()
    around: list[Event] = []
    for call in calls:
        is_step = call.name.startswith(STEP_LABEL)
        if not (is_step or _OPERATOR.fullmatch(call.name)):
            continue
        while around and _end(around[-1]) <= call.start_us + _ROUNDING_US:
            around.pop()
        if is_step and around and around[-1].name.startswith(STEP_LABEL):
            found.add(around.pop())  # It runs on into the next step.
        elif not is_step and around and _end(call) > _end(around[-1]) + _ROUNDING_US:
            found.add(call)
            if not around[-1].name.startswith(STEP_LABEL):  # Of two operators, either may be the wrong one.
                found.add(around.pop())
            continue
        around.append(call)
    return found


def impossible_kernels(launches: Mapping[Event, Timed | None], syncs: Sequence[Timed]) -> set[Event]:
    """Of one stream's kernels, each with its launch. `syncs` are the host's waits for the GPU, in order."""
    found = set()
    for kernel, launch in launches.items():
        if not kernel.duration_us and not kernel.name.startswith("Mem"):
            found.add(kernel)
        elif launch:
            after = bisect_left(syncs, _end(launch), key=attrgetter("start_us"))
            latest = _end(syncs[after]) if after < len(syncs) else math.inf
            if (
                not launch.start_us - _CLOCK_SKEW_US
                < kernel.start_us
                <= _end(kernel)
                < latest + _CLOCK_SKEW_US
            ):
                found.add(kernel)
    # The branches of a CUDA graph can run side by side under the id of one stream.
    in_turn = [
        kernel
        for kernel, launch in launches.items()
        if kernel not in found and launch and "Graph" not in launch.name
    ]
    in_turn.sort(key=attrgetter("start_us"))
    return found | {kernel for kernel, after in pairwise(in_turn) if _end(kernel) > _end(after) + _OVERLAP_US}


def at_odds_with_trace(calls: Mapping[Node, Timed]) -> set[Node]:
    """Nodes whose call lies outside their step, or runs on into the operator that followed it."""
    found: set[Node] = set()
    for step in [node for node in calls if node.name.startswith(STEP_LABEL)]:
        inside = [node for node in _operators_in(step) if node in calls]
        outside = [node for node in inside if not _contains(calls[step], calls[node])]
        found.update([step] if len(outside) > max(len(inside) / 2, 1) else outside)
    for parent in {node.parent for node in calls if node.parent}:
        siblings = [
            n for n in parent.children if n in calls and n not in found and _OPERATOR.fullmatch(n.name)
        ]
        for node, after in pairwise(siblings):
            ended_first = node.thread == after.thread and node.end_order < after.end_order
            if ended_first and _end(calls[node]) > calls[after].start_us + _ROUNDING_US:
                found.update([node] if calls[node].start_us <= calls[after].start_us else [node, after])
    return found


def _operators_in(step: Node) -> list[Node]:
    """Parents can be wrong, but the observer writes a node only after all those that were inside it."""
    nodes = list(step.children)
    for node in nodes:
        nodes += node.children
    return [node for node in nodes if node.end_order < step.end_order and _OPERATOR.fullmatch(node.name)]


def _contains(outer: Timed, inner: Timed) -> bool:
    return outer.start_us - _ROUNDING_US <= inner.start_us and _end(inner) <= _end(outer) + _ROUNDING_US


def _end(event: Timed) -> float:
    return event.start_us + event.duration_us
