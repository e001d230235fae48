"""The gaps between a profiled step's ops, measured in one way for the original and for its replay."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from math import inf
from operator import add, itemgetter
from typing import NamedTuple

from etreplay.core.intervals import Interval, Intervals
from etreplay.timeline.waits import Scope, Sync, find_syncs, full_queue_waits, is_blocking_copy
from etreplay.trace.events import Events, ProfiledStep, last_end_us
from etreplay.trace.model import LOADING_LABEL

END = -1  # In place of an op's id, for the gap after the last one.

_OPTIMIZER_LABEL = "Optimizer."
_WAKE_UP_US = 1000.0  # A thread that waited for a transfer goes on within this time of its end.
_SHORTEST_WAIT_US = 200.0
_MOST_TRACING_US = 2.0  # For a Python call. Calls that lie further apart did work of their own.


class Wait(NamedTuple):
    """A call in which the host waits for the GPU, placed among the step's ops."""

    scope: Scope
    after_us: float  # The host's work between it and the next op.
    op: int | None = None  # That whose launch it waited for.
    steps_back: int = 0  # How many steps earlier that was.
    inside: int | None = None  # The op that made it, if any did.


class Gap(NamedTuple):
    """The host's time up to the end of one op, without its waits. It holds the profiler's cost for ops."""

    before_us: float  # Since the previous op ended.
    labels: float  # How many calls the profiler noted in that time, such as autograd's.
    op_us: float  # Inside the op itself.
    loading_us: float = 0.0  # The part of `before_us` inside a DataLoader.
    optimizer_us: float = 0.0  # The part inside an optimizer's `step` or `zero_grad`.
    waits: tuple[Wait, ...] = ()  # Those for the GPU, in the gap and in the op.
    runtime_us: float = 0.0  # What else the host did: calls into CUDA that did not block, and tracing Python.
    # These two span the gap and the op. The second leaves out a full queue, and what is no part of the step.
    cuda_us: float = 0.0  # In calls into CUDA that did not block.
    elapsed_us: float = 0.0


class HostWaits:
    """What of a profile's host time is not the host's work, on the threads that ran the step's ops."""

    def __init__(self, events: Events) -> None:
        threads = {call.thread for call in events.calls if call.node}
        runtime = [call for call in events.runtime if call.thread in threads] or events.runtime
        threads = {call.thread for call in runtime}
        self.syncs = [sync for sync in find_syncs(events) if sync.thread in threads]
        self.launches_us = [call.start_us for call in events.launches]
        on_gloo = [call for call in runtime if call.kernels and call.kernels[0].stream is None]
        self.transfers = [(call.start_us, last_end_us(call.kernels)) for call in on_gloo]
        self.in_runtime = [call[1:3] for call in runtime] + [sync[:2] for sync in self.syncs]
        blocked = [sync[:2] for sync in self.syncs] + [
            call[1:3] for call in runtime if is_blocking_copy(call)
        ]
        self.queued = [(since_us, call.end_us) for call, since_us in full_queue_waits(events, -inf)]
        self.blocked = Intervals([*blocked, *self.queued])
        self.launching = [
            call
            for call in events.runtime
            if call.is_lost or (call.kernels and call.kernels[0].stream is not None)
        ]
        labelled = [step for step in events.steps if step.number is not None]
        # A wait between two steps, as for an inference's result, holds the later one back just the same.
        ends_before_us = [-inf, *(step.end_us for step in labelled)]
        self._since_us = {
            step.start_us: end_us for step, end_us in zip(labelled, ends_before_us, strict=False)
        }

    def syncs_within(self, bounds: Interval, without_recorders: bool = False) -> list[Sync]:
        """An earlier release's recorder waited for the device before each step, and at its end."""
        since_us = min(self._since_us.get(bounds[0], inf), bounds[0])
        syncs = [each for each in self.syncs if since_us < each.start_us <= bounds[1]]
        if without_recorders:
            syncs = [each for each in syncs if each.scope != "device" or each.end_us > bounds[0]]
            syncs = syncs[:-1] if syncs and syncs[-1].scope == "device" else syncs
        return [each._replace(end_us=max(each.end_us, bounds[0])) for each in syncs]


def measure_gaps(
    step: ProfiledStep,
    host: HostWaits,
    syncs: Sequence[Sync],
    ops: Mapping[int, Interval],
    bounds: Interval,
    waiting: Collection[int],
    left_out: Sequence[Interval] = (),
) -> dict[int, Gap]:
    """A gap for each of `ops`, which are in order, and for END. Those in `waiting` wait for a collective."""
    edges = sorted([*step.starts_us, *step.ends_us])
    labelled = [Intervals(step.calls_named(prefix)) for prefix in (LOADING_LABEL, _OPTIMIZER_LABEL)]
    time, transfers = _StepTime(step, host, bounds, left_out), Intervals(host.transfers)
    transfer_ends = sorted(end for _, end in host.transfers)
    sync_ends = [sync.end_us for sync in syncs]
    gaps, reached = {}, bounds[0]
    awaited, next_sync = _Awaited(host.launches_us, ops, bounds), bisect_left(sync_ends, bounds[0])
    for op, interval in (*ops.items(), (END, (bounds[1], bounds[1]))):
        start, end = (max(edge, reached) for edge in interval)  # Ops of two threads may overlap.
        before_us, tracing_us = time.work_us(reached, start), time.tracing_us(reached, start)
        # No profile shows a wait for gloo, but the thread wakes up as the transfer ends.
        woke_up = _count(transfer_ends, start - _WAKE_UP_US, start + _WAKE_UP_US)
        if op in waiting or (woke_up and before_us > _SHORTEST_WAIT_US):
            before_us = max(before_us - transfers.overlap_us(reached, start), 0.0)
        untraced_share = 1 - tracing_us / (start - reached) if tracing_us else 1.0
        loading_us, optimizer_us = (each.overlap_us(reached, start) * untraced_share for each in labelled)
        first, next_sync = next_sync, bisect_right(sync_ends, end)
        waits = tuple(
            Wait(
                sync.scope,
                time.work_us(min(sync.end_us, start), start),
                *awaited.by(sync),
                op if sync.end_us > start else None,
            )
            for sync in syncs[first:next_sync]
        )
        gaps[op] = Gap(
            before_us,
            labels=_count(edges, reached, start) / 2,
            op_us=time.work_us(start, end),
            loading_us=loading_us,
            optimizer_us=optimizer_us,
            waits=waits,
            runtime_us=time.cuda_us(reached, start) + tracing_us,
            cuda_us=time.cuda_us(reached, end),
            elapsed_us=time.elapsed_us(reached, end),
        )
        reached = end
    return gaps


def in_a_row(steps: Sequence[dict[int, Gap]]) -> dict[int, Gap]:
    """The gaps of several steps as those of one. What follows a step's last op goes to the next one."""
    ops, joined = [[op for op in own if op != END] for own in steps], dict[int, Gap]()

    def placed(wait: Wait, step: int) -> Wait:
        """An earlier step's event is taken to be as many ops from that step's end."""
        if not wait.steps_back or wait.op not in ops[step]:
            return wait
        rounds, earlier = divmod(step - wait.steps_back, len(steps))
        from_end = min(len(ops[step]) - ops[step].index(wait.op), len(ops[earlier]))
        return wait._replace(op=ops[earlier][-from_end], steps_back=-rounds)

    for step, gaps in enumerate(steps):
        for op, gap in gaps.items():
            joined[op] = gap = (
                gap._replace(waits=tuple(placed(wait, step) for wait in gap.waits)) if gap.waits else gap
            )
            if op != END and (tail := joined.pop(END, None)):
                waits = tuple(wait._replace(after_us=wait.after_us + gap.before_us) for wait in tail.waits)
                joined[op] = Gap(*map(add, tail._replace(waits=waits), gap))
    return joined


class _StepTime:
    """What the host's time between two moments of a profiled step went to. `Gap` explains the kinds."""

    def __init__(
        self, step: ProfiledStep, host: HostWaits, bounds: Interval, left_out: Sequence[Interval]
    ) -> None:
        self._blocked, self._queued = host.blocked, Intervals(host.queued)
        self._in_runtime = Intervals(host.in_runtime)
        self._in_runtime_or_left_out = Intervals([*host.in_runtime, *left_out])
        self._no_work = Intervals([*step.untraced, *host.in_runtime, *left_out])
        self._python_calls, self._python_call_us = step.python_calls, _tracing_us(step.python_calls, bounds)

    def work_us(self, start: float, end: float) -> float:
        return max(end - start - self._no_work.overlap_us(start, end) - self.tracing_us(start, end), 0.0)

    def tracing_us(self, start: float, end: float) -> float:
        return min(self._python_call_us * _count(self._python_calls, start, end), end - start)

    def cuda_us(self, start: float, end: float) -> float:
        return max(self._in_runtime.overlap_us(start, end) - self._blocked.overlap_us(start, end), 0.0)

    def elapsed_us(self, start: float, end: float) -> float:
        left_out_us = self._in_runtime_or_left_out.overlap_us(start, end) - self._in_runtime.overlap_us(
            start, end
        )
        return end - start - left_out_us - self._queued.overlap_us(start, end)


def _tracing_us(python_calls: Sequence[float], bounds: Interval) -> float:
    """What `with_stack` added to each call in Python. Many do next to nothing, so their distances show it.

    A profile's first step pays more, since each function is looked up when it is first seen.
    """
    first, end = bisect_left(python_calls, bounds[0]), bisect_right(python_calls, bounds[1])
    distances_us = sorted(later - earlier for earlier, later in pairwise(python_calls[first:end])) or [0.0]
    is_first_step = first < (end - first) / 2
    return min(distances_us[len(distances_us) // (2 if is_first_step else 4)], _MOST_TRACING_US)


class _Awaited:
    """Finds the op that a sync waited for. Earlier steps are taken to have made this one's launches."""

    def __init__(self, launches_us: list[float], ops: Mapping[int, Interval], bounds: Interval) -> None:
        self._first = bisect_left(launches_us, bounds[0])
        self._launches_us = launches_us[self._first : bisect_right(launches_us, bounds[1])]
        self._starts = sorted((start, op) for op, (start, _) in ops.items()) if self._launches_us else []

    def by(self, sync: Sync) -> tuple[int | None, int]:
        """The op, and how many steps back it ran."""
        if sync.launch is None or not self._starts:
            return None, 0
        steps, position = divmod(sync.launch - self._first, len(self._launches_us))
        begun = bisect_right(self._starts, self._launches_us[position], key=itemgetter(0))
        return self._starts[max(begun - 1, 0)][1], max(-steps, 0)


def _count(times: Sequence[float], after: float, before: float) -> int:
    return max(bisect_left(times, before) - bisect_right(times, after), 0)
