"""Finding profile events whose times cannot be true, so that they are not reported as the original's."""

import math
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from operator import attrgetter
from statistics import median_low
from typing import Protocol, TypeVar

from etreplay.core.notice import Notice
from etreplay.operators import traits
from etreplay.trace.kineto.read import NAMES
from etreplay.trace.model import STEP_LABEL, Node, walk
from etreplay.trace.parsing.parsed import Damage

# An operator returns before the call around it does. Labels, and c10d's calls, may stay open for longer.
_OPERATOR = re.compile(rf"(?!{traits.C10D}|{traits.PROFILER})\w+::\w+", re.ASCII)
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


def time_check(events: Sequence[Timed]) -> Callable[[Timed], bool]:
    """A predicate: whether one event's start and duration are plausible in a profile with these events."""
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


def misnested_calls(calls: Iterable[Event]) -> set[Event]:
    """The calls that begin inside another and end after it. `calls` are one thread's, in start order."""
    found: set[Event] = set()
    open_calls: list[tuple[float, bool, Event]] = []  # Each with its end, and whether it is a step.
    for call in calls:
        if (is_step := _is_step(call.name)) is None:
            continue
        start_us, end_us = call.start_us, call.start_us + call.duration_us
        while open_calls and open_calls[-1][0] <= start_us + _ROUNDING_US:
            open_calls.pop()
        if open_calls:
            outer_end_us, in_step, _ = open_calls[-1]
            if is_step and in_step:
                found.add(open_calls.pop()[2])  # It runs on into the next step.
            elif not is_step and end_us > outer_end_us + _ROUNDING_US:
                found.add(call)
                if not in_step:  # Of two operators, either may be the wrong one.
                    found.add(open_calls.pop()[2])
                continue
        open_calls.append((end_us, is_step, call))
    return found


@lru_cache(maxsize=4096)
def _is_step(name: str) -> bool | None:
    """False for an operator, and None for any other label."""
    return True if name.startswith(STEP_LABEL) else False if _OPERATOR.fullmatch(name) else None


def impossible_kernels(launches: Mapping[Event, Timed | None], syncs: Sequence[Timed]) -> set[Event]:
    """The kernels of one stream that last no time, precede their launch, or outlast a sync or the next one.

    `launches` maps each kernel to its launch call. `syncs` are the host's waits for the GPU, in start order.
    """
    found = set()
    rounds_to_zero = any(kernel.duration_us == 1 for kernel in launches)  # In whole microseconds.
    for kernel, launch in launches.items():
        if not (kernel.duration_us or rounds_to_zero or kernel.name.startswith("Mem")):
            found.add(kernel)
        elif launch:
            after = bisect_left(syncs, end_time(launch), key=attrgetter("start_us"))
            latest = end_time(syncs[after]) if after < len(syncs) else math.inf
            earliest = launch.start_us - _CLOCK_SKEW_US
            if not earliest < kernel.start_us <= end_time(kernel) < latest + _CLOCK_SKEW_US:
                found.add(kernel)
    # The branches of a CUDA graph can run side by side under the id of one stream.
    sequential = [
        kernel
        for kernel, launch in launches.items()
        if kernel not in found and launch and "Graph" not in launch.name
    ]
    sequential.sort(key=attrgetter("start_us"))
    return found | {
        kernel for kernel, after in pairwise(sequential) if end_time(kernel) > end_time(after) + _OVERLAP_US
    }


def contradicting_trace(calls: Mapping[Node, Timed]) -> set[Node]:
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
            if ended_first and end_time(calls[node]) > calls[after].start_us + _ROUNDING_US:
                found.update([node] if calls[node].start_us <= calls[after].start_us else [node, after])
    return found


def _operators_in(step: Node) -> list[Node]:
    """Recorded parents can be wrong, so this also checks that each op was written before the step was."""
    return [n for n in walk(step.children) if n.end_order < step.end_order and _OPERATOR.fullmatch(n.name)]


def _contains(outer: Timed, inner: Timed) -> bool:
    return (
        outer.start_us - _ROUNDING_US <= inner.start_us and end_time(inner) <= end_time(outer) + _ROUNDING_US
    )


def end_time(event: Timed) -> float:
    return event.start_us + event.duration_us


def no_kernels(label: str, accelerator: str | None = None) -> Notice:
    if name := NAMES.get(accelerator or ""):
        cause, advice = f"a device of type {accelerator} ({name}), whose kernels are not read", ""
    else:
        cause, advice = (
            "a GPU, but it has no kernels",
            " Profile with ProfilerActivity.CUDA, where CUPTI may be used.",
        )
    effect = "so their original times are unknown and the step's is the host's alone"
    return Notice("no_kernels", f"{label}: the ops ran on {cause}, {effect}.{advice}")
