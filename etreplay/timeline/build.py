"""From the ranks' profiles to a Timeline."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import inf
from statistics import fmean

from etreplay.core.collector import long_lived
from etreplay.core.errors import checked
from etreplay.core.recorded import JITTER_US, LATENCY_US, Kernel
from etreplay.timeline.meetings import Met, find_meetings, meeting_times
from etreplay.timeline.model import LatencyKey, Place, Rank, RankProfile, Span, Step, Timeline, is_queued
from etreplay.timeline.stream_waits import add_stream_waits
from etreplay.timeline.streams import Streams, Work, place_work, waiting_span
from etreplay.timeline.threads import Thread, find_threads, link_threads, wait_for_gloo
from etreplay.timeline.waits import Sync, find_syncs, full_queue_waits, is_blocking_copy
from etreplay.trace.events import RuntimeCall
from etreplay.trace.model import STEP_LABEL

_QUEUE_DEPTH = 1024


@long_lived()
def build_timeline(profiles: Sequence[RankProfile]) -> Timeline:
    """Each profile must have a step."""
    meetings, offsets_us = find_meetings(profiles)
    met, ranks, streams = meeting_times(meetings, offsets_us), {}, {}
    for profile in profiles:
        builder = _RankBuilder(profile, met[profile.rank])
        ranks[profile.rank], streams[profile.rank] = builder.build(offsets_us[profile.rank]), builder.streams
    spans = [span for rank in ranks.values() for span in rank.spans]
    for meeting in meetings:
        works = [streams[rank].by_key[kernel.key] for rank, kernel in meeting.members]
        if works := [work for work in works if work.first is not work.last]:
            last = max((work.first for work in works), key=lambda span: span.end_us)
            spans.append(Span("mark", last.name, last.rank, "", last.end_us, last.end_us))
            spans[-1].after += [(work.first, "last rank") for work in works]
            for work in works:
                waiting_span(work).after.append((spans[-1], "last rank"))
    return checked(Timeline(ranks, _in_order(spans), _latencies_us(spans)))


class _RankBuilder:
    def __init__(self, profile: RankProfile, met: dict[Kernel, Met]) -> None:
        self._profile, self._events = profile, profile.events
        self._syncs = find_syncs(self._events)
        self.streams = Streams(profile.rank, self._events, self._syncs, met)
        self._threads = find_threads(self._events)
        self._main = next(iter(self._threads.values()))
        self._issues: list[tuple[Span, Thread, float]] = []  # Each span waits for a thread to reach a time.
        self._spans: list[Span] = []

    def build(self, offset_us: float) -> Rank:
        works = [work for lane in self.streams.lanes.values() for work in lane]
        launched = sorted((work for work in works if work.launch), key=lambda work: work.launched_us)
        self._add_launches(launched)
        add_stream_waits(launched, self.streams, self._events, self._threads)
        self._add_host_waits(launched)
        steps = [
            Step(number, self._mark(start_us), self._mark(end_us), start_us, end_us)
            for number, start_us, end_us in self._events.steps
        ]
        for thread in self._threads.values():
            thread.cut(self._profile.rank, self._events)
        for span, thread, time_us in self._issues:
            span.after.append((thread.reached[time_us], "launch"))
        for span, wait in (each for thread in self._threads.values() for each in thread.waits):
            span.after += [(each, "wait") for each in wait.awaited()]
        spans = [
            *self._spans,
            *self.streams.spans,
            *(s for each in self._threads.values() for s in each.spans),
        ]
        for span in spans if offset_us else ():
            span.start_us, span.end_us = span.start_us + offset_us, span.end_us + offset_us
        kernels = {key: work.last for key, work in self.streams.by_key.items()}
        return Rank(self._profile, spans, steps, offset_us, kernels)

    def _issue(self, span: Span, thread: Thread, time_us: float) -> None:
        thread.cuts_us.add(time_us)
        self._issues.append((span, thread, time_us))

    def _mark(self, time_us: float) -> Span:
        """The moment at which the host has come to this time, and the GPU has finished all from before."""
        spans = [work.last for work in self.streams.launched_before(time_us)]
        reached_us = max([time_us, *(span.end_us for span in spans)])
        self._spans.append(mark := Span("mark", "", self._profile.rank, "", reached_us, reached_us))
        mark.after += [(span, "wait") for span in spans]
        self._issue(mark, self._main, time_us)
        return mark

    def _add_launches(self, works: list[Work]) -> None:
        for work in works:
            call, first, previous = work.launch, work.first, work.previous
            assert call is not None
            thread = self._threads[call.thread]
            place_work(work, _place_of(call, thread))
            if work.kernel.stream is None and first.start_us > call.end_us:
                first = self._wake_gloo(work, call.end_us)
            elif previous and previous.launch is call:
                # A graph's kernels start while it is still being launched. One may have had to wait for that.
                is_late = first.start_us - previous.last.end_us > LATENCY_US
                if previous.first.start_us >= call.end_us or not (is_late or first.start_us >= call.end_us):
                    continue
            self._issue(first, thread, max(min(call.end_us, first.start_us), call.start_us))

    def _wake_gloo(self, work: Work, called_us: float) -> Span:
        """The time that a worker takes to start a transfer is the host's."""
        first = work.first
        start_us = max(called_us, work.previous.last.end_us) if work.previous else called_us
        waking = Span(
            "host", first.name, first.rank, first.lane, start_us, first.start_us, first.place, first.after
        )
        first.after = [(waking, "order")]
        self._spans.append(waking)
        return waking

    def _add_host_waits(self, works: list[Work]) -> None:
        threads, streams = self._threads, self.streams
        for sync in (each for each in self._syncs if each.thread in threads):
            threads[sync.thread].wait(sync.start_us, sync.end_us, f"{sync.scope} sync", self._awaited(sync))
        self._add_queue_waits()
        for work in works:
            if (copying := work.launch) and is_blocking_copy(copying):
                started_us = min(max(work.first.start_us, copying.start_us), copying.end_us)
                ahead = [work.previous, streams.ended_last(started_us, copying.start_us)]
                threads[copying.thread].wait(copying.start_us, started_us, "copy", list(filter(None, ahead)))
                threads[copying.thread].wait(started_us, copying.end_us, "copy", [work])
        link_threads(self._main, [each for each in threads.values() if each is not self._main])
        for thread in threads.values():
            own = [w for w in works if w.kernel.stream is None and w.launch and w.launch.thread == thread.id]
            wait_for_gloo(thread, own)

    def _add_queue_waits(self) -> None:
        threads, streams, name = self._threads, self.streams, "full launch queue"
        for call, since_us in full_queue_waits(self._events, streams.unseen_until_us):
            freed = streams.ended_last(call.end_us - JITTER_US, call.start_us)
            if freed and call.thread in threads:
                threads[call.thread].wait(since_us, call.end_us, name, [freed])
        # The queue may fill only once the GPU is slower, or the host faster.
        for lane in streams.lanes.values():
            for queued, work in zip(lane, lane[_QUEUE_DEPTH:], strict=False):
                launch = work.launch
                if launch and len(launch.kernels) == 1 and queued.last.end_us <= launch.start_us:
                    threads[launch.thread].wait(launch.start_us, launch.start_us, name, [queued])

    def _awaited(self, sync: Sync) -> list[Work]:
        if sync.scope == "device":
            ahead = self.streams.launched_before(sync.start_us)
            # With several GPUs it waits only for one.
            return [work for work in ahead if work.last.end_us <= sync.end_us + LATENCY_US] or ahead
        return list(filter(None, [self.streams.ended_last(sync.end_us, sync.start_us)]))


def _place_of(launch: RuntimeCall, thread: Thread) -> Place:
    place = thread.places.at(launch.start_us, inf)[1]
    within = tuple([name for name in launch.within if not name.startswith(STEP_LABEL)])
    op = place.op if place.relation == "inside" else ""
    return Place(within, op, launch.node or (place.node if op else 0), place.phase)


def _in_order(spans: list[Span]) -> list[Span]:
    """Each after those that it waited for. An inferred edge that would close a cycle is dropped."""
    ordered: list[Span] = []
    is_done: dict[Span, bool] = {}  # False while the spans before it are being visited.
    for root in sorted(spans, key=lambda span: span.end_us):
        stack = [root]
        while stack:
            span = stack[-1]
            state = is_done.get(span)
            if state is None:
                is_done[span] = False
                states = [is_done.get(earlier) for earlier, _ in span.after]
                if False in states:
                    span.after = [edge for edge in span.after if is_done.get(edge[0]) is not False]
                if None in states:
                    stack += [earlier for earlier, _ in span.after if earlier not in is_done]
                    continue
            if not state:
                is_done[span] = True
                ordered.append(span)
            stack.pop()
    return ordered


def _latencies_us(spans: list[Span]) -> dict[LatencyKey, float]:
    """The mean over the kernels that started promptly, by what each waited for last.

    What that was depends on the latencies in turn, so they are taken twice.
    """
    queued = [span for span in spans if span.after and is_queued(span)]
    latencies_us: dict[LatencyKey, float] = {}
    for _ in range(2):
        samples_us = defaultdict(list)
        for key, late_us in _lateness(queued, latencies_us):
            if late_us <= LATENCY_US:
                samples_us[key].append(late_us)
        latencies_us = {key: fmean(own) for key, own in samples_us.items()}
    return latencies_us


def _lateness(spans: list[Span], latencies_us: dict[LatencyKey, float]) -> Iterator[tuple[LatencyKey, float]]:
    for span in spans:
        rank, lane = span.rank, span.lane
        last, reason = max(
            span.after, key=lambda edge: edge[0].end_us + latencies_us.get((rank, lane, edge[1]), 0.0)
        )
        yield (rank, lane, reason), span.start_us - last.end_us
