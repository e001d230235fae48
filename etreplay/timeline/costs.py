"""One rank's step as costs: each call's time, and how much of that was on the critical path."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf

from etreplay.core.recorded import LATENCY_US
from etreplay.results.costs import LOADING, Cost, CostKind
from etreplay.timeline.activity import Account
from etreplay.timeline.model import NOWHERE, Place, Span, Step
from etreplay.trace.events import HostCall
from etreplay.trace.model import BACKWARD_LABELS, OPTIMIZER_LABEL, STEP_LABEL
from etreplay.trace.steps import outermost_ops

BETWEEN_KERNELS = "the moments between kernels"
_UNKNOWN, _PROFILER, _COMPILED = "time that the profile lacks", "the profiler's own work", "compiled code"
_ON_STREAM: dict[str, CostKind] = {
    "kernel": "op",
    "transfer": "transfer",
    "collective": "transfer",
    "waiting": "waiting",
}


@dataclass(slots=True)
class _Sum:
    kind: CostKind
    name: str
    call: HostCall | None = None  # The op that it lies in or before.
    place: Place = NOWHERE  # That of its longest span.
    longest_us: float = -1.0
    total_us: float = 0.0
    critical_us: float = 0.0
    kernels: list[Span] = field(default_factory=list)
    is_fused: bool = False


class StepCosts:
    def __init__(self, account: Account) -> None:
        self._account, self._offset_us = account, account.rank.offset_us
        self._ops: dict[int, list[HostCall]] = defaultdict(list)  # By thread.
        for call in outermost_ops(account.profile.events.calls):
            self._ops[call.thread].append(call)
        self._starts_us = {thread: [op.start_us for op in own] for thread, own in self._ops.items()}
        spans = (
            span for span in account.rank.spans if span.lane and span.kind != "mark" and not span.is_leftover
        )
        self._spans = sorted(spans, key=self._issued_us)
        self._sums: dict[Hashable, _Sum] = {}

    def of(self, step: Step) -> list[Cost]:
        self._sums = {}
        first, end = (bisect_left(self._spans, us, key=self._issued_us) for us in step[3:])
        for span in self._spans[first:end]:
            for own, time_us in self._spread(span, span.start_us, span.end_us, step):
                own.total_us += time_us
                if time_us > own.longest_us:
                    own.place, own.longest_us = span.place, time_us
                if span.kind == "kernel":
                    own.kernels.append(span)
        for piece in self._account.path(step, across_ranks=False):
            if piece.is_gap:
                name = BETWEEN_KERNELS if piece.length_us <= LATENCY_US else _UNKNOWN
                parts = [(self._sum(name, "other", name), piece.length_us)]
            else:
                parts = list(self._spread(*piece[:3], step))
            for own, time_us in parts:
                own.critical_us += time_us
        return [self._cost(own) for own in self._sums.values()]

    def _issued_us(self, span: Span) -> float:
        """On the rank's own clock. A host span's middle lies clear of the steps' bounds."""
        return span.launch.start_us if span.launch else (span.start_us + span.end_us) / 2 - self._offset_us

    def _sum(self, key: Hashable, kind: CostKind, name: str, call: HostCall | None = None) -> _Sum:
        if (own := self._sums.get((kind, key))) is None:
            own = self._sums[kind, key] = _Sum(kind, name, call)
        return own

    def _spread(self, span: Span, start_us: float, end_us: float, step: Step) -> Iterator[tuple[_Sum, float]]:
        """The sums that this stretch of the span counts for, each with its part."""
        time_us = end_us - start_us
        if span.kind in ("unseen", "unknown", "profiler") or span.is_leftover:
            name = _PROFILER if span.kind == "profiler" else _UNKNOWN
            yield self._sum(name, "other", name), time_us
        elif span.kind == "loading":
            yield self._sum(LOADING, "loading", LOADING), time_us
        elif span.kind in _ON_STREAM:
            yield self._launched(span), time_us
        elif not span.lane.startswith("thread"):  # One of gloo's threads wakes up.
            yield self._sum(span.name, "host", f"before {span.name}"), time_us
        elif span.kind != "blocked":
            yield from self._on_host(span, start_us - self._offset_us, end_us - self._offset_us, step)
        elif span.name.endswith("sync"):
            call = self._op_at(_thread_of(span), span.start_us - self._offset_us)
            yield self._sum(call or span, "sync", call.name if call else span.name, call), time_us

    def _launched(self, span: Span) -> _Sum:
        kind, launch = _ON_STREAM[span.kind], span.launch
        if kind == "waiting":
            return self._sum(kind, kind, "waiting for other ranks")
        call = self._op_at(launch.thread, launch.start_us) if launch else None
        # A graph's kernels are those of many ops.
        call = None if launch and "Graph" in launch.name else call
        own = self._sum(call or span, kind, call.name if call else span.name, call)
        own.is_fused = call is None and span.name.startswith("triton_")
        return own

    def _op_at(self, thread: int, time_us: float) -> HostCall | None:
        begun = bisect_right(self._starts_us.get(thread, ()), time_us)
        return call if begun and time_us < (call := self._ops[thread][begun - 1]).end_us else None

    def _on_host(
        self, span: Span, start_us: float, end_us: float, step: Step
    ) -> Iterator[tuple[_Sum, float]]:
        """A span may hold several short ops, and the gaps between them."""
        thread, on_gpu = _thread_of(span), self._account.profile.events.on_gpu
        ops, at = self._ops[thread], max(bisect_right(self._starts_us.get(thread, ()), start_us) - 1, 0)
        while start_us < end_us:
            op = ops[at] if at < len(ops) else None
            if op and op.end_us <= start_us:
                at += 1
                continue
            if op and op.start_us <= start_us:
                until_us = op.end_us
                own = (
                    self._sum(op, "host", f"inside {op.name}", op)
                    if on_gpu
                    else self._sum(op, "op", op.name, op)
                )
            else:
                until_us, op = (
                    op.start_us if op else inf,
                    op if op and op.start_us < step.host_end_us else None,
                )
                if span.kind == "op":
                    (own := self._sum(("before", op), "op", _COMPILED)).is_fused = True
                else:
                    own = self._sum(
                        ("before", op), "host", f"before {op.name}" if op else "after the last op", op
                    )
            yield own, min(until_us, end_us) - start_us
            start_us = until_us

    def _cost(self, own: _Sum) -> Cost:
        if own.kind in ("loading", "waiting", "other"):
            return Cost(own.kind, own.name, max(own.total_us, own.critical_us), own.critical_us)
        call, place = own.call, own.place
        site = self._account.profile.site(place._replace(node=call.node) if call else place)
        is_inside = call is not None and call.name in place.within
        labels = place.within[: place.within.index(call.name)] if call and is_inside else place.within
        chains = zip(*[span.place.within for span in own.kernels] or [place.within], strict=False)
        around = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, chains)]
        inner = [name for name in around[len(labels) + 1 :] if name.count("::") == 1]
        return Cost(
            own.kind,
            own.name,
            own.total_us,
            own.critical_us,
            call.shapes if call else "",
            " / ".join(label for label in labels if _is_users(label)) if own.kind != "host" else "",
            site.module_path or "",
            site.source or "",
            place.phase if own.kind != "host" else "",
            inner[-1] if inner and own.kind == "op" else "",
            tuple(span.name for span in sorted(own.kernels, key=lambda span: -span.length_us)),
            own.is_fused,
        )


def _thread_of(span: Span) -> int:
    return int(span.lane.removeprefix("thread "))


def _is_users(label: str) -> bool:
    is_autograds = label.startswith(BACKWARD_LABELS) or "Backward" in label or "autograd::" in label
    return not (is_autograds or label.startswith((STEP_LABEL, OPTIMIZER_LABEL, "##", "triton_")))
