"""Where one rank's step went, and what bounds it."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter

from etreplay.core.intervals import Intervals
from etreplay.core.recorded import LATENCY_US, describe_site
from etreplay.results.explanation import Activity, Bound, PathParts
from etreplay.timeline.model import Kind, Rank, Span, Step, Timeline
from etreplay.timeline.schedule import Piece, critical_path

# The part of a step that each kind of span counts for. Where a GPU has several at once, the first counts.
PARTS: dict[Kind, str] = {
    "kernel": "compute",
    "transfer": "transfer",
    "collective": "collective",
    "waiting": "waiting",
    "unseen": "unknown",
    "unknown": "unknown",
    "op": "compute",
    "call": "compute",
    "host": "host",
    "loading": "loading",
    "profiler": "profiler",
}
COMMUNICATION_PARTS = ("transfer", "collective", "waiting")
_ON_GPU: tuple[Kind, ...] = ("kernel", "transfer", "collective", "waiting", "unseen", "unknown")
_UNTOLD_SHARE = 0.05  # If more of the communication is with ranks that have no file, it cannot be divided.

Parts = dict[str, float]  # Microseconds, by the names in PARTS and "latency". One that is absent reads as 0.


class Account:
    """One rank's steps, each divided into parts."""

    def __init__(self, timeline: Timeline, rank: Rank) -> None:
        self.timeline, self.rank, self.profile = timeline, rank, rank.profile
        self.loop = rank.profile.find_loop()
        self.periods_us = [step.period_us for step in rank.steps]
        self.typical = [(rank.steps[at], weight) for at, weight in self.loop.typical(self.periods_us)]
        self._on_gpu = [span for span in rank.spans if span.lane[:1] == "s" and span.kind in _ON_GPU]
        self._paths: dict[tuple[Step, bool], list[Piece]] = {}

    def path(self, step: Step, across_ranks: bool) -> list[Piece]:
        key = step, across_ranks and len(self.timeline.ranks) > 1
        if key not in self._paths:
            self._paths[key] = list(critical_path(self.timeline, *key))
        return self._paths[key]

    @cached_property
    def _layers(self) -> list[Intervals]:
        """When the GPU had work of the first kind, of the first two, and so on."""
        layers: list[Intervals] = []
        times: list[tuple[float, float]] = []
        for kind in _ON_GPU:
            own = [(span.start_us, span.end_us) for span in self._on_gpu if span.kind == kind]
            times += own
            layers.append(Intervals(times) if own or not layers else layers[-1])
        return layers

    def parts_us(self, step: Step) -> Parts:
        """What the GPU did, and whenever it did nothing, what this rank's critical path shows."""
        parts: Parts = defaultdict(float)
        covered_us = 0.0
        for kind, layer in zip(_ON_GPU, self._layers, strict=True):
            time_us = layer.overlap_us(step.start.end_us, step.end.end_us)
            parts[PARTS[kind]] += time_us - covered_us
            covered_us = time_us
        for piece, time_us in self._idle(step):
            parts[_part(piece)] += time_us
        return parts

    def own_work(self, step: Step) -> Iterator[tuple[Span, float]]:
        """The rank's kernels, and the host's work that they did not hide, each with its time in the step."""
        start_us, end_us = step.start.end_us, step.end.end_us
        for span in self._on_gpu:
            if span.kind == "kernel" and start_us <= span.start_us < end_us:
                yield span, span.length_us
        for piece, time_us in self._idle(step):
            if _part(piece) in ("compute", "host", "loading"):
                yield piece.span, time_us

    def _idle(self, step: Step) -> Iterator[tuple[Piece, float]]:
        busy = self._layers[-1]
        for piece in self.path(step, across_ranks=False):
            if piece.is_gap or piece.span.lane[:1] != "s":
                yield piece, piece.end_us - piece.start_us - busy.overlap_us(piece.start_us, piece.end_us)

    def activity(self) -> Activity:
        parts: Parts = defaultdict(float)
        for step, weight in self.typical:
            for name, time_us in self.parts_us(step).items():
                parts[name] += weight * time_us
        found = Activity(self.profile.events.on_gpu, self.loop.period(self.periods_us) / 1e3)
        found.rank, found.periods_ms = self.profile.rank, [_ms(self.periods_us[at]) for at in self.loop.steps]
        for name in ("compute", "unknown", "host", "loading", "latency", "profiler"):
            setattr(found, f"{name}_ms", _ms(parts[name]))
        found.idle_ms = found.host_ms + found.loading_ms + found.latency_ms + found.profiler_ms
        found.communication_ms = _ms(sum(parts[name] for name in COMMUNICATION_PARTS))
        if parts["collective"] <= _UNTOLD_SHARE * found.communication_ms * 1e3:
            found.transfer_ms, found.waiting_ms = (
                _ms(parts["transfer"] + parts["collective"]),
                _ms(parts["waiting"]),
            )
        found.overlapped_ms = _ms(self._overlapped_us())
        if self.loop.variation and self.loop.variation.period:
            found.cycle_steps, found.cycle_updates = (
                len(self.loop.places),
                sum(bool(each.updates) for each in self.loop.contents),
            )
        found.critical = self._path_parts()
        found.bound = _bound(found.critical)
        if longest := self._longest_host_work():
            found.longest_host_work = self._describe(longest.span)
            found.longest_host_ms = _ms(longest.end_us - longest.start_us)
        return found

    def _overlapped_us(self) -> float:
        spans = self.rank.spans
        sending = [
            (each.start_us, each.end_us) for each in spans if PARTS.get(each.kind) in COMMUNICATION_PARTS
        ]
        if not sending:
            return 0.0
        computing = [(each.start_us, each.end_us) for each in spans if PARTS.get(each.kind) == "compute"]
        signed = (1, Intervals(sending)), (1, Intervals(computing)), (-1, Intervals(sending + computing))
        return sum(
            sign * weight * times.overlap_us(step.start.end_us, step.end.end_us)
            for step, weight in self.typical
            for sign, times in signed
        )

    def _path_parts(self) -> PathParts:
        parts = PathParts()
        for step, weight in self.typical:
            for piece in self.path(step, across_ranks=True):
                name = f"{self._path_part(piece)}_ms"
                setattr(parts, name, getattr(parts, name) + weight * (piece.end_us - piece.start_us) / 1e3)
        return parts

    def _path_part(self, piece: Piece) -> str:
        span, part = piece.span, _part(piece)
        if part == "latency" or (span.kind == "unseen" and not piece.is_gap):
            return "other_kernels"
        if part != "compute" or span.kind == "call":
            return "communication" if part in COMMUNICATION_PARTS else _ON_PATH[part]
        known = self.timeline.ranks[span.rank].profile.is_memory_bound
        names = [span.name] if span.kind == "kernel" else span.place.within
        is_memory_bound = next((known[name] for name in names if name in known), None)
        return "other_kernels" if is_memory_bound is None else "memory" if is_memory_bound else "compute"

    def _longest_host_work(self) -> Piece | None:
        pieces = (piece for step, _ in self.typical for piece in self.path(step, across_ranks=False))
        on_host = (piece for piece in pieces if _part(piece) in ("host", "loading") and piece.span.place.op)
        return max(on_host, key=attrgetter("length_us"), default=None)

    def _describe(self, span: Span) -> str:
        place, site = span.place, self.profile.site(span.place)
        node = f", node {place.node}" if place.node else ""
        return f"{place.relation} {place.op}{node}{describe_site(site.module_path, site.source)}"


_ON_PATH = {
    "compute": "host",
    "host": "host",
    "loading": "host",
    "unknown": "unknown",
    "profiler": "profiler",
}


def _part(piece: Piece) -> str:
    if not piece.is_gap:
        return PARTS[piece.span.kind]
    return "latency" if piece.length_us <= LATENCY_US else "unknown"


def _bound(path: PathParts) -> Bound | None:
    """The profiler's stalls are not the job's, so they bound nothing."""
    kernels_ms = path.compute_ms + path.memory_ms + path.other_kernels_ms
    kernels: Bound = "memory" if path.memory_ms > path.compute_ms + path.other_kernels_ms else "compute"
    times: dict[Bound | None, float] = {kernels: kernels_ms, "communication": path.communication_ms}
    times |= {"host": path.host_ms, None: path.unknown_ms}
    return max(times, key=times.__getitem__)


def _ms(time_us: float) -> float:
    return max(round(time_us, 3), 0.0) / 1e3
