"""A job's profile as spans of work, each with the reasons why it could not start sooner."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from etreplay.core.errors import require
from etreplay.core.recorded import NO_SITE, CallSite, KernelKey
from etreplay.core.text import excerpt
from etreplay.core.variation import Variation
from etreplay.trace.events import Events, RuntimeCall
from etreplay.trace.loop import Loop, contents_of, find_loop

Kind = Literal[
    "host",  # Python, and beside a GPU the ops and their launches.
    "loading",  # Inside a DataLoader.
    "call",  # On a CPU, an op so short that its time is that of calling it.
    "op",  # On a CPU, any other.
    "kernel",  # Or a copy.
    "transfer",  # A collective, from the moment at which its last rank has come.
    "collective",  # One with ranks whose files are missing, so that it holds the waiting for them.
    "unseen",  # The GPU was busy with kernels that the profile lacks.
    "unknown",  # It may have been, as after a launch whose kernel was lost.
    "profiler",  # The profiler's own work.
    # The rest have no length of their own. They end when what they wait for has.
    "waiting",  # A collective, until its last rank has come.
    "blocked",  # A host thread.
    "mark",  # A moment, such as a step's end.
]
IDLE_KINDS = frozenset({"waiting", "blocked", "mark"})
COMMUNICATION_KINDS = frozenset({"transfer", "collective", "waiting"})
_TITLES = {"waiting": "waiting for other ranks", "profiler": "the profiler's overhead", "loading": "loading"}

# `order` is that of a thread or a stream. A GPU starts the next kernel sooner within one launch of a CUDA
# `graph`, and later while a transfer keeps it `busy`.
Reason = Literal["order", "graph", "busy order", "launch", "event", "wait", "last rank"]
LatencyKey = tuple[int, str, Reason]  # With a rank and a lane.


class Place(NamedTuple):
    """Where in the program a span lies. The host's time between ops is placed by the op beside it."""

    within: tuple[str, ...] = ()  # The labels and ops around it, outermost first.
    op: str = ""  # The outermost.
    node: int = 0
    phase: str = "forward"
    relation: Literal["inside", "before", "after"] = "inside"


NOWHERE = Place()


@dataclass(slots=True, eq=False)
class Span:
    kind: Kind
    name: str
    rank: int
    lane: str  # Such as "thread 7" or "stream 20". A mark has none.
    start_us: float  # As recorded, on the first rank's clock.
    end_us: float
    place: Place = NOWHERE
    after: "list[tuple[Span, Reason]]" = field(default_factory=list)
    is_leftover: bool = False  # It was launched before the profile began.
    launch: RuntimeCall | None = None

    @property
    def length_us(self) -> float:
        return 0.0 if self.kind in IDLE_KINDS else self.end_us - self.start_us

    @property
    def title(self) -> str:
        if self.kind == "blocked":
            return f"waiting: {self.name}"
        return _TITLES.get(self.kind, self.name or "host work")

    def __repr__(self) -> str:
        return f"{self.kind} {excerpt(self.name)} on rank {self.rank} {self.lane} at {self.start_us:.1f}"


class Step(NamedTuple):
    """It lasts from the end of all that the host launched before it to the end of all that it launched."""

    number: int | None
    start: Span
    end: Span
    host_start_us: float  # On its rank's own clock, like the next.
    host_end_us: float

    @property
    def period_us(self) -> float:
        return self.end.end_us - self.start.end_us


@dataclass
class RankProfile:
    """What a timeline needs of one rank. It is small enough to keep for every rank, as its trace is not."""

    rank: int
    world_size: int
    events: Events
    shows_device: bool = True  # False if its ops ran on a device whose kernels it lacks.
    sites: dict[int, CallSite] = field(default_factory=dict)  # By node id.
    phases: dict[int, str] = field(
        default_factory=dict
    )  # Likewise. A graph knows them better than the labels.
    unprofiled_ms: float | None = None  # The step's time without the profiler.
    # By name, whether a kernel, or on a CPU an op, is bound by memory. It takes shapes to tell.
    is_memory_bound: dict[str, bool] = field(default_factory=dict)
    chosen_us: float | None = None  # A moment in the host's part of the step that a replay runs.
    only_chosen: bool = False  # The user asked for that step, so no other stands for it.
    chosen_count: int = 1  # A replay runs so many in a row.
    variation: Variation | None = None  # As the recorder found it.

    @property
    def chosen_step(self) -> int | None:
        """Its position among the profile's."""
        steps, at_us = self.events.steps, self.chosen_us
        holding = (
            at for at, step in enumerate(steps) if at_us is not None and step.start_us <= at_us < step.end_us
        )
        return next(holding, None)

    def find_loop(self) -> Loop:
        if self.only_chosen and (chosen := self.chosen_step) is not None:
            return Loop([[chosen]], [contents_of(self.events, *self.events.steps[chosen][1:])])
        return find_loop(self.events, self.world_size, self.variation)

    def site(self, place: Place) -> CallSite:
        return self.sites.get(place.node, NO_SITE)


@dataclass
class Rank:
    profile: RankProfile
    spans: list[Span]
    steps: list[Step]
    offset_us: float  # What was added to the times of its own clock.
    kernels: dict[KernelKey, Span]  # A transfer's is without its waiting.


@dataclass
class Timeline:
    ranks: dict[int, Rank]
    spans: list[Span]  # Each after all that it waited for.
    # How long after that a kernel usually starts. No edge has a delay of its own.
    latency_us: dict[LatencyKey, float]

    @cached_property
    def positions(self) -> dict[Span, int]:
        return {span: position for position, span in enumerate(self.spans)}

    def delay_us(self, span: Span, reason: Reason) -> float:
        return self.latency_us.get((span.rank, span.lane, reason), 0.0) if is_queued(span) else 0.0

    def __str__(self) -> str:
        origin_us, lines = min((span.start_us for span in self.spans), default=0.0), []
        for position, span in enumerate(self.spans):
            where = f"rank {span.rank} {span.lane}".rstrip()
            times = f"{span.start_us - origin_us:.0f} to {span.end_us - origin_us:.0f}"
            after = ", ".join(f"{self.positions[earlier]} ({reason})" for earlier, reason in span.after)
            line = f"{position} {where}, {times}: {span.kind} {excerpt(span.name)}".rstrip()
            lines.append(f"{line}  # after {after}" if after else line)
        return "\n".join(lines)

    def check(self) -> None:
        """Raises InvariantError unless the spans' order agrees with their edges."""
        for position, span in enumerate(self.spans):
            require(span.start_us <= span.end_us, span, "it ends before it starts")
            forward = all(self.positions.get(earlier, position) < position for earlier, _ in span.after)
            require(forward, span, "an edge does not point forward")


def is_queued(span: Span) -> bool:
    """Whether it is the start of a GPU's work, which takes the hardware a moment."""
    return span.lane[:1] == "s" and span.kind in _QUEUED_KINDS


_QUEUED_KINDS = frozenset({"kernel", "collective", "mark"})
