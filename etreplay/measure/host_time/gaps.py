"""The gaps between a profiled step's ops, measured in one way for the original and for its replay."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from etreplay.core.intervals import Interval, Intervals
from etreplay.trace.profiled_step import ProfiledStep, Scope, Sync

END = -1  # In place of an op's id, for the gap after the last one.

_LOADING_LABEL, _OPTIMIZER_LABEL = "enumerate(DataLoader)", "Optimizer."
_WAKE_UP_US = 1000.0  # A thread that waited for a transfer goes on within this time of its end.
_SHORTEST_WAIT_US = 200.0


class Wait(NamedTuple):
    """A call in which the host waits for the GPU, placed among the step's ops."""

    scope: Scope
    after_us: float  # The host's work between it and the next op.
    op: int | None = None  # That whose launch it waited for.
    steps_back: int = 0  # How many steps earlier that was.
    inside: int | None = None  # The op that made it, if any did.


class Gap(NamedTuple):
    """The host's time up to the end of one op, without its waits. It includes the profiler's own cost."""

    before_us: float  # Since the previous op ended.
    labels: float  # How many calls the profiler noted in that time, such as autograd's.
    op_us: float  # Inside the op itself.
    loading_us: float = 0.0  # The part of `before_us` inside a DataLoader.
    optimizer_us: float = 0.0  # The part inside an optimizer's `step` or `zero_grad`.
    waits: tuple[Wait, ...] = ()  # Those for the GPU, in the gap and in the op.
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
    labelled = [Intervals(step.calls_named(prefix)) for prefix in (_LOADING_LABEL, _OPTIMIZER_LABEL)]
    not_host, transfers = Intervals([*step.other_work, *left_out]), Intervals(step.transfers)
    transfer_ends = sorted(end for _, end in step.transfers)
    sync_ends = [sync.end_us for sync in step.syncs]

    def host_us(start: float, end: float) -> float:
        return end - start - not_host.overlap_us(start, end)

    spans, gaps, reached = step.spans() | {END: (bounds[1], bounds[1])}, {}, bounds[0]
    awaited, next_sync = _Awaited(step, ops, spans, bounds), bisect_left(sync_ends, bounds[0])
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
        first, next_sync = next_sync, bisect_right(sync_ends, end)
        waits = tuple(
            Wait(
                sync.scope,
                host_us(min(sync.end_us, start), start),
                *awaited.by(sync),
                op if sync.end_us > start else None,
            )
            for sync in step.syncs[first:next_sync]
        )
        python_calls = _count(step.python_calls, reached, start)
        gaps[op] = Gap(before_us, labels, host_us(start, end), loading_us, optimizer_us, waits, python_calls)
        reached = end
    return gaps


class _Awaited:
    """Finds the op that a sync waited for. Earlier steps are taken to have made this one's launches."""

    def __init__(
        self, step: ProfiledStep, ops: Sequence[int], spans: dict[int, Interval], bounds: Interval
    ) -> None:
        self._first = bisect_left(step.launches_us, bounds[0])
        self._launches_us = step.launches_us[self._first : bisect_right(step.launches_us, bounds[1])]
        self._starts = sorted((spans[op][0], op) for op in ops if op in spans) if self._launches_us else []

    def by(self, sync: Sync) -> tuple[int | None, int]:
        """The op, and how many steps back it ran."""
        if sync.launch is None or not self._starts:
            return None, 0
        steps, position = divmod(sync.launch - self._first, len(self._launches_us))
        begun = bisect_right(self._starts, self._launches_us[position], key=itemgetter(0))
        return self._starts[max(begun - 1, 0)][1], max(-steps, 0)


def _count(times: Sequence[float], after: float, before: float) -> int:
    return max(bisect_left(times, before) - bisect_right(times, after), 0)
