"""The original's timeline as one Chrome trace, with all ranks on one clock and the critical path marked."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from etreplay.results.file import to_json
from etreplay.timeline.activity import Account
from etreplay.timeline.model import Place, Span
from etreplay.trace.model import STEP_LABEL

_STEPS, _PATH = "steps", "critical path"
_Event = dict[str, Any]


def perfetto_trace(accounts: Sequence[Account]) -> bytes:
    """The path is that which ends the slowest rank's steps."""
    slowest = max(accounts, key=lambda each: each.loop.period(each.periods_us))
    path = [piece for step in slowest.rank.steps for piece in slowest.path(step, True) if not piece.is_gap]
    origin_us = min(span.start_us for span in slowest.timeline.spans)
    critical, flows = {piece.span for piece in path}, count(1)
    writers = {each.profile.rank: _RankWriter(each, origin_us) for each in accounts}
    events = [event for writer in writers.values() for event in writer.work(critical, flows)]
    for span, start_us, end_us, _ in path:
        events.append(writers[span.rank].slice(_PATH, span.title, start_us, end_us, span.kind, span.place))
    events += [event for writer in writers.values() for event in writer.names()]
    # The first key keeps it from being taken for a profile of the job.
    return to_json({"written_by": "etreplay", "displayTimeUnit": "ms", "traceEvents": events}, indent=False)


class _RankWriter:
    def __init__(self, account: Account, origin_us: float) -> None:
        self._rank, self._profile, self._origin_us = account.rank, account.profile, origin_us
        self._tracks = {_STEPS: 1, _PATH: 2}

    def work(self, critical: set[Span], flows: Iterator[int]) -> Iterator[_Event]:
        events, offset_us = self._profile.events, self._rank.offset_us
        for position, step in enumerate(self._rank.steps):
            name = f"step {position if step.number is None else step.number}"
            yield self.slice(_STEPS, name, step.start.end_us, step.end.end_us, "step")
        for name, start_us, end_us, thread, _, node, _ in events.calls:
            if not name.startswith(STEP_LABEL):
                times = start_us + offset_us, end_us + offset_us
                yield self.slice(f"thread {thread}", name, *times, "host", Place(node=node))
        for call in (each for each in events.launches if each.end_us > each.start_us):
            yield self.slice(
                f"thread {call.thread}", call.name, call[1] + offset_us, call[2] + offset_us, "launch"
            )
        pending_us: list[float] = []  # Until when each track of gloo's sends and receives is taken.
        for span in sorted(self._rank.spans, key=lambda span: span.start_us):
            lane, is_host = span.lane, span.lane.startswith("thread")
            if span.end_us <= span.start_us or (is_host and span.kind not in ("blocked", "profiler")):
                continue
            if lane.startswith("gloo at"):
                free = next((at for at, us in enumerate(pending_us) if us <= span.start_us), len(pending_us))
                pending_us[free : free + 1], lane = [span.end_us], f"gloo sends and receives {free + 1}"
            track = f"{lane}, waits" if is_host else lane
            event = self.slice(track, span.title, span.start_us, span.end_us, span.kind, span.place)
            event["args"]["critical"] = span in critical
            yield event
        for call in events.launches:
            span, id = self._rank.kernels[call.kernels[0].key], next(flows)
            for phase, lane, at_us in (
                ("s", f"thread {call.thread}", call[1] + offset_us),
                ("f", span.lane, span.start_us),
            ):
                yield self._event(phase, lane, "launch", at_us) | {"cat": "launch", "id": id, "bp": "e"}

    def slice(
        self, lane: str, name: str, start_us: float, end_us: float, category: str, place: Place | None = None
    ) -> _Event:
        site = self._profile.site(place) if place else None
        about = {"op": place.op, "module": site.module_path, "source": site.source} if place and site else {}
        event = self._event("X", lane, name, start_us)
        duration_us = round(round(end_us - self._origin_us, 3) - event["ts"], 3)
        return event | {"dur": duration_us, "cat": category, "args": {k: v for k, v in about.items() if v}}

    def names(self) -> Iterator[_Event]:
        rank = self._profile.rank
        yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": f"rank {rank}"}}
        yield {"ph": "M", "pid": rank, "name": "process_sort_index", "args": {"sort_index": rank}}
        for lane, track in self._tracks.items():
            yield {"ph": "M", "pid": rank, "tid": track, "name": "thread_name", "args": {"name": lane}}

    def _event(self, phase: str, lane: str, name: str, at_us: float) -> _Event:
        track = self._tracks.setdefault(lane, len(self._tracks) + 1)
        at_us = round(at_us - self._origin_us, 3)
        return {"ph": phase, "name": name, "pid": self._profile.rank, "tid": track, "ts": at_us}
