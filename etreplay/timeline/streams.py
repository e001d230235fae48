"""One rank's kernels, copies and transfers as spans, in the order of their streams."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from operator import attrgetter

from etreplay.core.intervals import Intervals
from etreplay.core.recorded import JITTER_US, LATENCY_US, Kernel, KernelKey, is_transfer
from etreplay.timeline.meetings import Met
from etreplay.timeline.model import NOWHERE, Kind, Place, Span
from etreplay.timeline.waits import Sync, is_blocking_copy
from etreplay.trace.events import Events, RuntimeCall

LOST, _LEFTOVER = "lost kernels", "work from before the profile"
_LEFTOVER_US = 1000.0  # A first kernel that starts this late was behind work from before the profile.
_LEFTOVER_SHARE = 0.05  # Unless the profile's own kernels fill more of that time.


@dataclass(slots=True, eq=False)
class Work:
    """A kernel and its spans. A transfer that meets other ranks has three: it comes, waits and transfers."""

    kernel: Kernel
    launch: RuntimeCall | None
    launched_us: float
    first: Span
    last: Span
    previous: "Work | None" = None  # On its stream.


class Streams:
    """`met` has the transfers that met other ranks."""

    def __init__(self, rank: int, events: Events, syncs: Sequence[Sync], met: Mapping[Kernel, Met]) -> None:
        self._rank, self._met = rank, met
        self.spans: list[Span] = []
        self.unseen_until_us = -inf  # The GPU was busy with work from before the profile.
        self.lanes: dict[str, list[Work]] = {}
        self.by_key: dict[KernelKey, Work] = {}
        queued: dict[str, list[tuple[Kernel, RuntimeCall | None]]] = defaultdict(list)
        for call in events.runtime:
            for kernel in call.kernels:
                queued[_lane(kernel, call)].append((kernel, call))
        for kernel in events.unlaunched:
            queued[_lane(kernel, None)].append((kernel, None))
        for own in queued.values():
            own.sort(key=lambda pair: pair[0].start_us)
        sending = [(k.start_us, k.end_us) for own in queued.values() for k, _ in own if is_transfer(k.name)]
        self._transfers = Intervals(sending) if sending else None
        _add_lost(queued, events, syncs)
        for lane, own in queued.items():
            self.lanes[lane] = self._lay_out(lane, own, events)
        self._launched = {lane: _latest_by_launch(own) for lane, own in self.lanes.items() if lane[0] == "s"}
        self._by_end = sorted((each for lane in self._launched for each in self.lanes[lane]), key=_end_us)

    def launched_before(self, time_us: float) -> list[Work]:
        """The last such work of each of the GPU's streams."""
        found = ((bisect_left(times_us, time_us), own) for times_us, own in self._launched.values())
        return [own[count - 1] for count, own in found if count]

    def ended_last(self, time_us: float, launched_before_us: float) -> Work | None:
        if time_us < self.unseen_until_us - JITTER_US:  # It was one of the kernels that the profile lacks.
            moment = Span("mark", _LEFTOVER, self._rank, "", time_us, time_us, is_leftover=True)
            self.spans.append(moment)
            return Work(Kernel(_LEFTOVER, time_us, 0.0, None), None, -inf, moment, moment)
        ended = range(bisect_right(self._by_end, time_us + JITTER_US, key=_end_us))
        earlier = (self._by_end[at] for at in reversed(ended))
        return next((each for each in earlier if each.launched_us < launched_before_us), None)

    def _lay_out(
        self, lane: str, queued: list[tuple[Kernel, RuntimeCall | None]], events: Events
    ) -> list[Work]:
        works: list[Work] = []
        if leftover := _unseen_leftover(*queued[0], events):
            works.append(self._add("unseen", leftover, None, -inf, lane, None))
            self.unseen_until_us = max(self.unseen_until_us, leftover.end_us)
        for kernel, call in queued:
            previous, launched_us = works[-1] if works else None, call.start_us if call else kernel.start_us
            if call is None:
                launched_us = -inf if kernel in events.leftovers else launched_us
                if previous and kernel.start_us > _end_us(previous) + LATENCY_US:  # Nothing shows why.
                    idle = Kernel("", _end_us(previous), kernel.start_us - _end_us(previous), kernel.stream)
                    previous = self._add("unknown", idle, None, launched_us, lane, previous)
            elif unseen := _unseen_in_graph(kernel, call, previous):
                works.append(previous := self._add("unseen", unseen, call, launched_us, lane, previous))
            kind: Kind = "unknown" if kernel.name == LOST else "kernel"
            works.append(self._add(kind, kernel, call, launched_us, lane, previous))
            self.by_key[kernel.key] = works[-1]
        return works

    def _add(
        self,
        kind: Kind,
        kernel: Kernel,
        call: RuntimeCall | None,
        launched_us: float,
        lane: str,
        previous: Work | None,
    ) -> Work:
        # A kernel may overlap the one before it, as a graph's branches do. Only the rest of it adds time.
        start_us = max(kernel.start_us, previous.last.end_us) if previous else kernel.start_us
        first = last = Span(kind, kernel.name, self._rank, lane, start_us, max(kernel.end_us, start_us))
        first.is_leftover = launched_us == -inf
        self.spans.append(first)
        if previous:
            is_graph = call is previous.launch and call is not None
            is_busy = self._transfers and self._transfers.overlap_us(start_us - 1, start_us)
            first.after.append((previous.last, "graph" if is_graph else "busy order" if is_busy else "order"))
        if kernel in self._met:
            met_us, end_us, is_whole = self._met[kernel]
            end_us = max(end_us, start_us)
            met_us = min(max(met_us, start_us), end_us)
            waiting = Span(
                "waiting", kernel.name, self._rank, lane, start_us, met_us, NOWHERE, [(first, "order")]
            )
            kind = "transfer" if is_whole else "collective"
            last = Span(kind, kernel.name, self._rank, lane, met_us, end_us, NOWHERE, [(waiting, "wait")])
            first.kind, first.end_us = "mark", start_us
            self.spans += [waiting, last]
        elif is_transfer(kernel.name):
            first.kind = "collective"
        first.launch = last.launch = call
        return Work(kernel, call, launched_us, first, last, previous)


def waiting_span(work: Work) -> Span:
    return work.last.after[0][0]


def place_work(work: Work, place: Place) -> None:
    work.first.place = work.last.place = place
    if work.first is not work.last:
        waiting_span(work).place = place


def _end_us(work: Work) -> float:
    return work.last.end_us


def _lane(kernel: Kernel, call: RuntimeCall | None) -> str:
    if kernel.stream is not None:
        return f"stream {kernel.stream}"
    # gloo's sends and receives are shown on the caller's thread, and any number can be pending.
    is_worker = call is not None and kernel.thread not in (call.thread, None)
    return f"gloo {kernel.thread}" if is_worker else f"gloo at {kernel.start_us}"


def _latest_by_launch(works: list[Work]) -> tuple[list[float], list[Work]]:
    """The times of a stream's launches, each with the last work that had been launched by then."""
    times_us, latest, last = [], [], 0
    for launched_us, position in sorted((each.launched_us, at) for at, each in enumerate(works)):
        last = max(last, position)
        times_us.append(launched_us)
        latest.append(works[last])
    return times_us, latest


def _unseen_leftover(kernel: Kernel, call: RuntimeCall | None, events: Events) -> Kernel | None:
    """ROCm leaves out the kernels that were launched before the profile began, but not the wait for them."""
    if call is None or kernel.stream is None or kernel.name == LOST:
        return None
    since_us = call.start_us if is_blocking_copy(call) else call.end_us
    late_us = kernel.start_us - since_us
    # A large copy may first have had to set up its staging buffers.
    if late_us < max(_LEFTOVER_US, 10 * kernel.duration_us * is_blocking_copy(call)):
        return None
    kernels = (*events.unlaunched, *(each for launch in events.launches for each in launch.kernels))
    seen_us = sum(each.duration_us for each in kernels if each.start_us < kernel.start_us)
    return (
        Kernel(_LEFTOVER, since_us, late_us, kernel.stream) if seen_us < _LEFTOVER_SHARE * late_us else None
    )


def _unseen_in_graph(kernel: Kernel, call: RuntimeCall, previous: Work | None) -> Kernel | None:
    """Older profilers show only some of a graph's kernels. A queued graph does not pause, so the rest ran."""
    if not any(each and "Graph" in each.name for each in (call, previous and previous.launch)):
        return None
    since_us = max(call.end_us, _end_us(previous) if previous else -inf)
    if kernel.start_us - since_us <= LATENCY_US or kernel.held_by or kernel.name == LOST:
        return None
    if any(
        -JITTER_US <= kernel.start_us - other.end_us <= LATENCY_US
        for other in call.kernels
        if other is not kernel
    ):
        return None  # Another of its branches held it.
    return Kernel(
        "kernels of a graph that the profile lacks", since_us, kernel.start_us - since_us, kernel.stream
    )


def _add_lost(
    queued: dict[str, list[tuple[Kernel, RuntimeCall | None]]], events: Events, syncs: Sequence[Sync]
) -> None:
    """A lost kernel is taken to be on the stream of the launch before it, and to fill its free time."""
    launches = events.launches
    launched_us = [call.start_us for call in launches]
    whole_syncs = sorted((sync for sync in syncs if sync.scope != "event"), key=attrgetter("start_us"))
    lost = defaultdict(list)
    for call in (call for call in events.runtime if call.is_lost and launches):
        beside = launches[max(bisect_left(launched_us, call.start_us) - 1, 0)]
        lost[beside.kernels[0].stream].append(call)
    for stream, calls in lost.items():
        known, merged, at = queued[f"stream {stream}"], [], 0
        for call in calls:
            while at < len(known) and (known[at][1] or known[at][0]).start_us < call.start_us:
                merged.append(known[at])
                at += 1
            synced = bisect_left(whole_syncs, call.start_us, key=attrgetter("start_us"))
            limits_us = [kernel.start_us for kernel, _ in known[at : at + 1]]
            limits_us += [sync.end_us for sync in whole_syncs[synced : synced + 1]]
            start_us = max(call.end_us, merged[-1][0].end_us if merged else -inf)
            start_us = min(start_us, known[at][0].start_us) if at < len(known) else start_us
            merged.append(
                (Kernel(LOST, start_us, max(min(limits_us, default=0.0) - start_us, 0.0), stream), call)
            )
        known[:at] = merged
