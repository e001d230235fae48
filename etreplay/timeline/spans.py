"""One step as rows to draw: the host's ops and waits, each stream's work, and the critical path."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from etreplay.core.intervals import Intervals
from etreplay.results.explanation import SpanRow, Spans
from etreplay.timeline.activity import Account
from etreplay.timeline.model import Place, Span, Step
from etreplay.timeline.places import Places
from etreplay.trace.events import HostCall

_MOST_RANKS, _ENOUGH_ROWS = 8, 100_000


def step_spans(accounts: Sequence[Account], first_rank: int) -> Spans:
    """A step of that rank, and what others did meanwhile: first those that its critical path visits."""
    by_rank = {each.profile.rank: each for each in accounts}
    steps = _shown_steps(first := by_rank[first_rank])
    path: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    visits_us: Counter[int] = Counter()
    for span, start_us, end_us, is_gap in (piece for step in steps for piece in first.path(step, True)):
        if span.lane and not is_gap:
            path[span.rank, _lane(span)].append((start_us, end_us))
            visits_us[span.rank] += round(end_us - start_us)
    rows: list[SpanRow] = []
    for rank in sorted(by_rank, key=lambda rank: (rank != first_rank, -visits_us[rank]))[:_MOST_RANKS]:
        if len(rows) < _ENOUGH_ROWS:
            window = _Window(by_rank[rank], steps[0].start.end_us, steps[-1].end.end_us)
            rows += window.rows()
            for lane in (lane for own, lane in path if own == rank):
                rows += (window.row(*each, lane, "critical") for each in Intervals(path[rank, lane]))
    return Spans.of(rows)


def _shown_steps(account: Account) -> list[Step]:
    """Those that a replay runs, or else a typical one."""
    at, count = account.profile.chosen_step, account.profile.chosen_count
    is_recorded = account.profile.unprofiled_ms is not None  # Then every step has the trace's ops.
    if at is None or (count == 1 and is_recorded and len(account.loop.places) == 1):
        return [account.typical[0][0]]
    return account.rank.steps[at : at + count]


def _lane(span: Span) -> str:
    return "gloo" if span.lane.startswith("gloo") else span.lane


class _Window:
    """One rank between two moments."""

    def __init__(self, account: Account, start_us: float, end_us: float) -> None:
        self._rank, self._profile, self._start_us, self._end_us = (
            account.rank,
            account.profile,
            start_us,
            end_us,
        )
        self._spans = [
            span
            for span in account.rank.spans
            if max(span.start_us, start_us) < min(span.end_us, end_us)
            and span.kind not in ("host", "call", "mark")
        ]
        # On the rank's own clock. A host that runs ahead launched the kernels long before.
        since_us = min(
            [start_us - self._rank.offset_us, *(span.launch.start_us for span in self._spans if span.launch)]
        )
        calls = defaultdict(list)
        for call in self._profile.events.calls:
            if since_us < call.end_us and call.start_us < end_us - self._rank.offset_us:
                calls[call.thread].append(call)
        self._ops = {thread: Places(own).ops for thread, own in calls.items()}
        self._starts_us = {thread: [op.start_us for op, _ in own] for thread, own in self._ops.items()}

    def rows(self) -> Iterator[SpanRow]:
        kernels: dict[HostCall | None, list[str]] = defaultdict(list)
        for launch in self._profile.events.launches:
            kernels[self._op_at(launch.thread, launch.start_us)] += (each.name for each in launch.kernels)
        for call, place in (each for own in self._ops.values() for each in own):
            start_us, end_us = call.start_us + self._rank.offset_us, call.end_us + self._rank.offset_us
            if end_us > self._start_us:
                launched = "; ".join(dict.fromkeys(kernels.get(call, ())))
                about = self._about(call, place)
                yield self.row(start_us, end_us, f"thread {call.thread}", "op", call.name, *about, launched)
        for span in self._spans:
            if span.kind != "op" or span.place.relation != "inside":  # Then it is compiled code.
                op = self._op_at(span.launch.thread, span.launch.start_us) if span.launch else None
                about = self._about(op, span.place)
                yield self.row(span.start_us, span.end_us, _lane(span), span.kind, span.title, *about)

    def row(self, start_us: float, end_us: float, *texts: str) -> SpanRow:
        start_us, end_us = max(start_us, self._start_us), min(end_us, self._end_us)
        times_us = round(start_us - self._start_us, 2), round(end_us - self._start_us, 2)
        return SpanRow(self._profile.rank, *times_us, *texts)

    def _op_at(self, thread: int, time_us: float) -> HostCall | None:
        begun = bisect_right(self._starts_us.get(thread, ()), time_us)
        return op if begun and time_us < (op := self._ops[thread][begun - 1][0]).end_us else None

    def _about(self, op: HostCall | None, place: Place) -> tuple[str, ...]:
        """The op, shapes, module, source and phase."""
        if place.relation != "inside":
            return "", "", "", "", place.phase
        site = self._profile.site(place._replace(node=op.node) if op else place)
        phase = self._profile.phases.get(op.node if op else place.node, place.phase)
        return place.op, op.shapes if op else "", site.module_path or "", site.source or "", phase
