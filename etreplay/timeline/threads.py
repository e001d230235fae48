"""One rank's host threads as spans: their waits, and their work, cut wherever something depends on it."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from math import inf
from operator import itemgetter
from typing import NamedTuple

from etreplay.core.intervals import Interval
from etreplay.timeline.model import Kind, Place, Span
from etreplay.timeline.places import Places, is_fused_code, may_block
from etreplay.timeline.streams import Work
from etreplay.trace.events import LONG_CALL_US, Events, HostCall, RuntimeCall
from etreplay.trace.model import EVALUATE_LABEL, OPTIMIZER_LABEL, STEP_LABEL

_WAKE_UP_US = 1000.0  # A thread that waited for another goes on within this time.
_LATE_SHARE = 0.05  # On a busy machine it may take longer, by up to this share of its wait.


class Blocked(NamedTuple):
    start_us: float
    end_us: float
    name: str
    awaited: Callable[[], list[Span]]  # Another thread's spans exist only once all are cut.


class Thread:
    """Add `cuts_us` and `blocked`, then call `cut`. `reached` then has the span that ends at each cut."""

    def __init__(self, id: int, calls: list[HostCall], runtime: list[RuntimeCall]) -> None:
        self.id, self.calls, self.runtime, self.places = id, calls, runtime, Places(calls)
        self.cuts_us: set[float] = set()
        self.blocked: list[Blocked] = []
        self.start: Blocked | None = None  # What it waited for before it was first seen.
        self.reached: dict[float, Span] = {}
        self.spans: list[Span] = []
        self.waits: list[tuple[Span, Blocked]] = []
        self.runs_backward = any(call.name.startswith(EVALUATE_LABEL) for call in calls)
        self.launches = any(call.kernels for call in runtime)
        labels = (call for call in calls if call.name.startswith(STEP_LABEL))
        others_us = [time for call in runtime for time in (call.start_us, call.end_us)]
        others_us += [time for call in labels for time in (call.start_us, call.end_us)]
        self.edges_us = sorted([*self.places.edges_us, *others_us])  # The moments at which it was seen.

    def wait(self, start_us: float, end_us: float, name: str, works: list[Work]) -> None:
        """It may have been blocked from `start_us` to `end_us`, and was until the work had ended."""
        if spans := [work.last for work in works]:
            ended_us = max(span.end_us for span in spans)
            self.blocked.append(Blocked(start_us, min(max(ended_us, start_us), end_us), name, lambda: spans))

    def gaps(self) -> Iterator[Interval]:
        """The stretches in which it may have waited for another thread."""
        runtime_ends_us = {call.start_us: call.end_us for call in self.runtime}
        for start_us, end_us in zip(self.edges_us, self.edges_us[1:], strict=False):
            if end_us - start_us >= LONG_CALL_US and runtime_ends_us.get(start_us, start_us) <= start_us:
                call, place = self.places.at(start_us, inf)
                if may_block(call) and place.phase != "data":
                    yield start_us, end_us

    def cut(self, rank: int, events: Events) -> None:
        stalls = self._stalls(events.stalls)
        self.cuts_us.update(
            self._own_cuts_us(events.on_gpu), *stalls, (each.start_us for each in self.blocked)
        )
        step_ends_us = [*(step.end_us for step in events.steps), inf]
        lane, cuts_us, blocked = (
            f"thread {self.id}",
            sorted(self.cuts_us),
            sorted(self.blocked, key=itemgetter(0, 1)),
        )
        now_us, waits = cuts_us[0], 0

        def add(kind: Kind | None, name: str, end_us: float) -> Span:
            middle_us = (now_us + end_us) / 2
            call, place = self.places.at(middle_us, step_ends_us[bisect_left(step_ends_us, middle_us)])
            if stalls and not kind and any(start < middle_us < end for start, end in stalls):
                kind = "profiler"
            span = Span(kind or _kind(call, place, events.on_gpu), name, rank, lane, now_us, end_us, place)
            span.name = name or (call.name if call else "")
            if self.spans:
                span.after.append((self.spans[-1], "order"))
            self.spans.append(span)
            return span

        first = add("mark", "", now_us)
        self.waits += [(first, self.start)] if self.start else []
        for cut_us in cuts_us:
            if cut_us > now_us:
                add(None, "", cut_us)
                now_us = cut_us
            # A cut within a wait stands for the work before that.
            self.reached[cut_us] = self.spans[-1] if cut_us == now_us else self.waits[-1][0].after[0][0]
            while waits < len(blocked) and blocked[waits].start_us <= cut_us:
                wait, waits = blocked[waits], waits + 1
                self.waits.append((add("blocked", wait.name, max(wait.end_us, now_us)), wait))
                now_us = self.spans[-1].end_us

    def _own_cuts_us(self, on_gpu: bool) -> Iterator[float]:
        """Short stretches of one kind of work make one span. Beside a GPU, ops are the host's work too."""
        yield from self.edges_us[:1] + self.edges_us[-1:]
        before = False, False
        for start_us, end_us, _, place in self.places.stretches():
            work = place.phase == "data", not on_gpu and place.op != ""
            if end_us - start_us >= LONG_CALL_US:
                yield from (start_us, end_us)
            elif work != before:
                yield start_us
            before = work

    def _stalls(self, stalls: list[Interval]) -> list[Interval]:
        """Those that held up one of this thread's calls. The profiler has a thread of its own too."""
        before = ((bisect_right(self.runtime, start, key=itemgetter(1)), start, end) for start, end in stalls)
        return [(start, end) for at, start, end in before if at and self.runtime[at - 1].end_us >= end]


def _kind(innermost: HostCall | None, place: Place, on_gpu: bool) -> Kind:
    if place.phase == "data":
        return "loading"
    if on_gpu or innermost is None:
        return "host"
    if innermost.is_op:
        return "op" if innermost.end_us - innermost.start_us >= LONG_CALL_US else "call"
    return "op" if is_fused_code(innermost) else "host"


def find_threads(events: Events) -> dict[int, Thread]:
    """The main thread comes first. One that only asks the GPU, as NCCL's watchdog does, is left out."""
    calls, runtime = defaultdict(list), defaultdict(list)
    for call in events.calls:
        calls[call.thread].append(call)
    for each in events.runtime:
        runtime[each.thread].append(each)
    working = calls.keys() | {each.thread for each in events.runtime if each.kernels or each.is_lost}
    threads = [Thread(id, calls[id], runtime[id]) for id in sorted(working or {0})]
    labels = Counter(
        call.thread for call in events.calls if call.name.startswith((STEP_LABEL, OPTIMIZER_LABEL))
    )
    main = max(
        threads, key=lambda each: (labels[each.id], not each.runs_backward, each.launches, len(each.edges_us))
    )
    return {main.id: main} | {each.id: each for each in threads}


def link_threads(main: Thread, others: list[Thread]) -> None:
    """No profile shows a thread waiting for another, so it is told from their taking turns.

    Another thread waits for the main one whenever that does anything while it does nothing. The main thread
    waits for autograd's, and for one that launches kernels if it goes on just after that one.
    """
    main_gaps = list(main.gaps()) if others else []
    for other in others:
        if other.edges_us and (start := _turn(main, -inf, other.edges_us[0], inf)):
            other.start = start
            other.cuts_us.add(start.end_us)
        other.blocked += filter(None, (_turn(main, *gap, inf) for gap in other.gaps()))
        if other.runs_backward or other.launches:
            within_us = inf if other.runs_backward else _WAKE_UP_US
            main.blocked += filter(None, (_turn(other, *gap, within_us) for gap in main_gaps))


def _turn(other: Thread, start_us: float, end_us: float, within_us: float) -> Blocked | None:
    """A wait for the last that the other thread did in a gap, if that was near enough to the gap's end."""
    seen = bisect_left(other.edges_us, end_us)
    if not seen or (last_us := other.edges_us[seen - 1]) <= start_us or end_us - last_us >= within_us:
        return None
    other.cuts_us.add(last_us)
    return Blocked(start_us, last_us, "another thread", lambda: [other.reached[last_us]])


def wait_for_gloo(thread: Thread, transfers: list[Work]) -> None:
    """A thread waits for a transfer if it goes on as that ends, or has done nothing since it called it.

    It has waited at the latest when the optimizer starts, which shows only if the network gets slower.
    """
    gaps = list(thread.gaps()) if transfers else []
    ends_us = [end_us for _, end_us in gaps]
    updates_us = [call.start_us for call in thread.calls if call.name.startswith(OPTIMIZER_LABEL)]
    for work in transfers:
        ended_us, name = work.kernel.end_us, work.kernel.name
        holding = bisect_left(ends_us, ended_us)
        if work.kernel.thread in (thread.id, None):  # The label of a send ends as the wait for it does.
            since_us = min([ended_us, *(start_us for start_us, _ in gaps[holding : holding + 1])])
            thread.wait(since_us, ended_us, name, [work])
            continue
        # A worker closes its label only after it has woken the caller.
        near = [
            gap
            for gap in gaps[bisect_right(ends_us, work.last.start_us) : holding + 1]
            if work.launched_us < gap[0] < ended_us and ended_us - gap[1] <= _slack_us(*gap)
        ]
        start_us, end_us = max(near, key=lambda gap: gap[1] - gap[0], default=(inf, inf))
        if near and (end_us - ended_us < _slack_us(start_us, end_us) or _follows(thread, work, start_us)):
            work.last.end_us = min(work.last.end_us, end_us)
            thread.wait(start_us, end_us, name, [work])
        elif (later := bisect_left(updates_us, ended_us)) < len(updates_us):
            thread.wait(updates_us[later], updates_us[later], name, [work])


def _slack_us(start_us: float, end_us: float) -> float:
    return max(_WAKE_UP_US, _LATE_SHARE * (end_us - start_us))


def _follows(thread: Thread, work: Work, time_us: float) -> bool:
    begun = bisect_right(thread.calls, time_us, key=itemgetter(1))
    return not begun or thread.calls[begun - 1].start_us <= work.kernel.start_us
