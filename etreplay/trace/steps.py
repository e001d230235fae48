"""Where a trace's steps lie, and which of them stands for the others."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from math import inf, isclose
from statistics import median, median_low
from typing import Protocol

from etreplay.core.intervals import Interval
from etreplay.trace.events import Events, HostCall, StepBounds
from etreplay.trace.model import OPTIMIZER_LABEL, STEP_LABEL, Trace

_MOST_OPTIMIZERS = 4
_SLOWER, _LEAST_COMPARED = 1.25, 4
_ALIKE = 0.01


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def step_number(label: _Named) -> int | None:
    number = label.name.removeprefix(STEP_LABEL)
    return (
        int(number) if label.name.startswith(STEP_LABEL) and number.isdecimal() and len(number) < 19 else None
    )


def usual_step(sizes: dict[int, int], trace: Trace) -> int:
    """A first step does one-off work and a last one may be cut short: prefer a size that recurs.

    The last label may also hold the profiler's own stopping, so one that is far slower does not count. On a
    GPU, where held work keeps its step's times, only those with the usual period do.
    """
    largest, frequency = max(sizes.values()), Counter(sizes.values())
    whole = [number for number, size in sizes.items() if 2 * size >= largest or frequency[size] > 1]
    best = max(whole, key=lambda number: (frequency[sizes[number]], number))
    labels = trace.baseline.events.steps if trace.baseline else []
    alike = {n: end - start for n, start, end in labels if n is not None and sizes.get(n) == sizes[best]}
    if trace.baseline and trace.baseline.events.on_gpu and best in alike:
        ends_us = [max(end, trace.baseline.events.busy_until(end)) for _, _, end in labels]
        # A first step has no period, since it finds the GPU idle.
        periods_us = {
            step.number: end - start for step, (start, end) in zip(labels[1:], pairwise(ends_us), strict=True)
        }
        if similar := [
            n for n in sizes if n in periods_us and isclose(sizes[n], sizes[best], rel_tol=_ALIKE)
        ]:
            usual_us = median_low(periods_us[number] for number in similar)
            usual = (n for n in similar if isclose(periods_us[n], usual_us, rel_tol=_ALIKE))
            return max(usual, key=lambda number: (frequency[sizes[number]], number))
    if len(alike) < _LEAST_COMPARED or best not in alike:
        return best
    return max(number for number, time_us in alike.items() if time_us <= _SLOWER * median(alike.values()))


def labelled_steps(trace: Trace) -> dict[int, int]:
    """How many outermost ops each has, on the thread of its label."""
    sizes: Counter[int] = Counter()
    for label in trace.nodes:
        if (number := step_number(label)) is not None:
            pending = list(label.children)
            while pending:
                node = pending.pop()
                sizes[number] += bool(node.schema)
                pending += [] if node.schema else node.children
    return +sizes


def cuts_at_updates(updates: Sequence[Interval], ops: Sequence[tuple[float, str]]) -> list[Interval]:
    """Steps that end with an optimizer's update, if that yields the same ops twice in a row.

    `ops` has the place and the name of each outermost op. Places are times, or node ids.
    """
    for optimizers in range(1, min(len(updates) // 2, _MOST_OPTIMIZERS) + 1):
        steps = list(pairwise([-inf, *(end for _, end in updates[optimizers - 1 :: optimizers])]))
        previous, last = ([op for op in ops if start <= op[0] < end] for start, end in steps[-2:])
        # Optimizers that follow one another are parts of one step, however alike they are.
        does_more = any(all(not start <= at < end for start, end in updates) for at, _ in last)
        if does_more and [name for _, name in previous] == [name for _, name in last]:
            return steps
    return []


def step_bounds(events: Events, runs: Sequence[Interval] = ()) -> list[StepBounds]:
    """By the labels, or else the `runs` of the traced step, or else the updates. Or all is one step."""
    labels = {n: each for each in reversed(events.calls) if (n := step_number(each)) is not None}
    if labels:
        return sorted((StepBounds(n, *each[1:3]) for n, each in labels.items()), key=lambda step: step[1:])
    times = [call[1:3] for call in events.calls]
    times += [call[1:3] for call in events.runtime if call.kernels or not events.calls]
    times = sorted(times) or [(each.start_us, each.end_us) for each in events.unlaunched]
    if not times:
        return []
    first_us = times[0][0]
    if len(runs) < 2:
        updates = [call[1:3] for call in events.calls if call.name.startswith(OPTIMIZER_LABEL)]
        ops = [(call.start_us, call.name) for call in outermost_ops(events.calls)] if updates else []
        runs = cuts_at_updates(updates, ops) or runs
    runs = sorted(runs) or [(first_us, max(end for _, end in times))]
    return [StepBounds(None, max(start, first_us), end) for start, end in runs]


def outermost_ops(calls: list[HostCall]) -> list[HostCall]:
    found, busy_until = [], dict[int, float]()
    for call in calls:
        if call.is_op and call.start_us >= busy_until.get(call.thread, -inf):
            found.append(call)
            busy_until[call.thread] = call.end_us
    return found
