"""The gaps between a profiled step's ops, measured in one way for the original and for its replay."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

END = -1  # In place of an op's id, for the gap after the last one.

_LOADING_LABEL, _OPTIMIZER_LABEL = "enumerate(DataLoader)", "Optimizer."
_WAKE_UP_US = 1000.0  # A thread that waited for a transfer goes on within this time of its end.
_SHORTEST_WAIT_US = 200.0

Interval = tuple[float, float]  # Its start and end, in microseconds.
Scope = Literal["device", "stream"]


class Sync(NamedTuple):
    """A call in which the host waits for the GPU."""

    end_us: float
    scope: Scope


@dataclass(frozen=True)
class ProfiledStep:
    """The host's side of one profiled step. The first four have an item for each call, at any depth."""

    nodes: Sequence[int]  # The id of the node that it belongs to, or 0.
    names: Sequence[str]
    starts_us: Sequence[float]
    ends_us: Sequence[float]
    other_work: Sequence[Interval]  # Calls into the GPU's runtime, and ops that the trace lacks.
    syncs: Sequence[Sync]  # In order.
    transfers: Sequence[Interval]  # Collectives on gloo, from their call to their end.
    python_calls: Sequence[float] = ()  # When each began, in order, if the profiler noted them.

    def spans(self) -> dict[int, Interval]:
        """By node id."""
        found: dict[int, Interval] = {}
        for node, start, end in zip(self.nodes, self.starts_us, self.ends_us, strict=True):
            first, last = found.get(node, (start, end))
            found[node] = min(first, start), max(last, end)
        return found

    def calls_named(self, prefix: str) -> list[Interval]:
        calls = zip(self.names, self.starts_us, self.ends_us, strict=True)
        return [(start, end) for name, start, end in calls if name.startswith(prefix)]


class Gap(NamedTuple):
    """The host's time up to the end of one op, without its waits. It includes the profiler's own cost."""

    before_us: float  # Since the previous op ended.
    labels: float  # How many calls the profiler noted in that time, such as autograd's.
    op_us: float  # Inside the op itself.
    loading_us: float = 0.0  # The part of `before_us` inside a DataLoader.
    optimizer_us: float = 0.0  # The part inside an optimizer's `step` or `zero_grad`.
    sync: Scope | None = None  # What the host waited for in the gap.
    after_sync_us: float = 0.0
    python_calls: int = 0  # How many the profiler noted in `before_us`.


def measure_gaps(
    step: ProfiledStep,
    ops: Sequence[int],
    bounds: Interval,
    waiting: Collection[int],
    left_out: Iterable[Interval] = (),
) -> dict[int, Gap]:
    """A gap for each of `ops` that is in the step, and for END. Those in `waiting` wait for a collective."""
    edges = sorted([*step.starts_us, *step.ends_us])
    labelled = [_Intervals(step.calls_named(prefix)) for prefix in (_LOADING_LABEL, _OPTIMIZER_LABEL)]
    not_host, transfers = _Intervals([*step.other_work, *left_out]), _Intervals(step.transfers)
    transfer_ends = sorted(end for _, end in step.transfers)
    sync_ends = [sync.end_us for sync in step.syncs]

    def host_us(start: float, end: float) -> float:
        return end - start - not_host.overlap_us(start, end)

    spans, gaps, reached = step.spans() | {END: (bounds[1], bounds[1])}, {}, bounds[0]
    for op in (*ops, END):
        if op not in spans:
            continue
        start, end = (max(time, reached) for time in spans[op])  # Ops of two threads may overlap.
        before_us = host_us(reached, start)
        # No profile shows a wait for gloo, but the thread wakes up as the transfer ends.
        woke_up = _count(transfer_ends, start - _WAKE_UP_US, start + _WAKE_UP_US)
        if op in waiting or (woke_up and before_us > _SHORTEST_WAIT_US):
            before_us = max(before_us - transfers.overlap_us(reached, start), 0.0)
        labels = _count(edges, reached, start) / 2
        loading_us, optimizer_us = (each.overlap_us(reached, start) for each in labelled)
        gap = Gap(before_us, labels, host_us(start, end), loading_us, optimizer_us)
        gap = gaps[op] = gap._replace(python_calls=_count(step.python_calls, reached, start))
        if _count(sync_ends, reached, start):
            sync = step.syncs[bisect_left(sync_ends, start) - 1]
            gaps[op] = gap._replace(sync=sync.scope, after_sync_us=host_us(sync.end_us, start))
        reached = end
    return gaps


def union_us(intervals: Iterable[Interval]) -> float:
    """The time that at least one of the intervals covers."""
    return _Intervals(intervals).overlap_us(float("-inf"), float("inf"))


def _count(times: Sequence[float], after: float, before: float) -> int:
    return max(bisect_left(times, before) - bisect_right(times, after), 0)


class _Intervals:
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

    def overlap_us(self, start: float, end: float) -> float:
        return self._until(end) - self._until(start)

    def _until(self, time: float) -> float:
        begun = bisect_right(self._starts, time)
        return self._totals[begun] - max(self._ends[begun - 1] - time, 0.0) if begun else 0.0
