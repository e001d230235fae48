"""The waits between one rank's streams, which a profile does not name.

One that delayed a kernel shows: the kernel started just as another ended. One that did not matters once the
lengths change, and is told from the calls. No edge is added that the recorded times contradict.
"""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from math import inf

from etreplay.core.recorded import JITTER_US, LATENCY_US, is_transfer
from etreplay.timeline.streams import Streams, Work
from etreplay.timeline.threads import Thread
from etreplay.trace.events import Events
from etreplay.trace.model import ACCUMULATES_GRADIENT, OPTIMIZER_LABEL


def add_stream_waits(
    works: Sequence[Work], streams: Streams, events: Events, threads: dict[int, Thread]
) -> None:
    """`works` are in the order of their launches."""
    if len(streams.lanes) < 2:
        return
    joins_us, updates_us = _joins_us(events, threads), _updates_us(events)
    latest: dict[int, Work] = {}  # By thread.
    pending: dict[str, deque[Work]] = defaultdict(
        deque
    )  # By lane, the transfers that nothing has waited for.
    for work in works:
        if work.kernel.stream is None or work.launch is None:
            continue
        thread = work.launch.thread
        before, latest[thread] = latest.get(thread), work
        since_us = before.launched_us if before else -inf
        awaited = list(_held_by(work, streams))
        if is_transfer(work.kernel.name):
            awaited += [before] if before else []  # That most likely made its input.
            pending[work.first.lane].append(work)
        elif _count(updates_us, since_us, work.launched_us):  # An optimizer needs all the gradients.
            awaited += streams.launched_before(work.launched_us)
        elif joins := _count(joins_us[thread], since_us, work.launched_us):
            # Transfers are mostly waited for in the order of their calls.
            awaited += [own[min(joins, len(own)) - 1] for own in pending.values() if own]
            ahead = streams.launched_before(work.launched_us)
            awaited += [other for other in ahead if not is_transfer(other.kernel.name)]
        for other in awaited:
            if other.last.lane != work.first.lane and other.last.end_us <= work.first.start_us + JITTER_US:
                work.first.after.append((other.last, "event"))
                own = pending[other.last.lane]
                while own and own[0].launched_us <= other.launched_us:
                    own.popleft()


def _held_by(work: Work, streams: Streams) -> Iterator[Work]:
    yield from (streams.by_key[key] for key in work.kernel.held_by if key in streams.by_key)
    previous = work.previous if work.previous and work.previous.launch is work.launch else None
    if work.launch and previous and work.first.start_us - previous.last.end_us > LATENCY_US:
        # Another branch of its graph held it.
        yield from filter(None, [streams.ended_last(work.first.start_us, work.launch.end_us)])


def _joins_us(events: Events, threads: dict[int, Thread]) -> dict[int, list[float]]:
    """By thread, when it made a stream wait for an event."""
    joins_us = defaultdict(list)
    for call in events.runtime:
        if call.name.endswith("StreamWaitEvent") and call.thread in threads:
            within = threads[call.thread].places.at(call.start_us, inf)[1].within
            if not (within and within[0].endswith(ACCUMULATES_GRADIENT)):  # There DDP's own streams wait.
                joins_us[call.thread].append(call.start_us)
    return joins_us


def _updates_us(events: Events) -> list[float]:
    return [call.start_us for call in events.calls if call.name.startswith(OPTIMIZER_LABEL)]


def _count(times_us: list[float], since_us: float, until_us: float) -> int:
    return bisect_left(times_us, until_us) - bisect_left(times_us, since_us)
