"""What the original's timeline shows, as it is saved with a result or an inspection."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import starmap
from typing import Literal, NamedTuple

Bound = Literal["compute", "memory", "communication", "host"]
MOST_ERROR = 0.01  # A timeline that gives the recorded step back less exactly predicts nothing.


@dataclass
class PathParts:
    """The critical path, which goes on at the last rank to come wherever this one waited."""

    compute_ms: float = 0.0  # Kernels that do much arithmetic for their bytes.
    memory_ms: float = 0.0  # Those that do little.
    other_kernels_ms: float = 0.0  # Those of which that is not known, and the moments between kernels.
    communication_ms: float = 0.0
    host_ms: float = 0.0  # With loading, and on a CPU with the ops that only cost their call.
    unknown_ms: float = 0.0
    profiler_ms: float = 0.0


@dataclass
class Activity:
    """Where one rank's profiled step went. Compute, communication, idle and unknown add up to it."""

    on_gpu: bool
    step_ms: float  # From one step's end to the next one's. It is the median, and over a cycle the mean.
    compute_ms: float = 0.0
    communication_ms: float = 0.0  # What no compute hid.
    idle_ms: float = 0.0  # On a CPU, the time between ops.
    unknown_ms: float = 0.0  # The profile lacks what ran then.
    overlapped_ms: float = 0.0  # Communication during compute.
    # The two parts of `communication_ms`. It takes all ranks' files to tell them apart.
    transfer_ms: float | None = None
    waiting_ms: float | None = None
    host_ms: float = 0.0  # This and the next three make `idle_ms`.
    loading_ms: float = 0.0  # Inside a DataLoader.
    latency_ms: float = 0.0  # The microseconds that the GPU takes to start each kernel.
    profiler_ms: float = 0.0  # The profiler stalled the host.
    bound: Bound | None = None  # `compute`, `memory`, `communication` or `host`, by the critical path.
    critical: PathParts = field(default_factory=PathParts)
    longest_host_work: str = ""  # The op, or the gap between two, that kept the host longest.
    longest_host_ms: float = 0.0
    rank: int = 0
    periods_ms: list[float] = field(default_factory=list)  # Of the steps that count, in order.
    cycle_steps: int | None = None  # The steps differ, and repeat after so many.
    cycle_updates: int | None = None  # How many steps of a cycle end in an optimizer's update.


@dataclass
class LateWork:
    """What the late rank did in a step for longer than the others."""

    what: str  # Such as "loading", "host work before aten::linear" or "aten::mm".
    phase: str | None  # None for work that is spread over the step.
    module: str | None
    source: str | None
    extra_ms: float


@dataclass
class Saving:
    """What would be gained if one part took no time at all."""

    name: str  # As `--what-if` takes it.
    saves_ms: float


@dataclass
class WhatIf:
    step_ms: float  # Without the profiler, if a recording tells.
    predicted_ms: float | None  # None if the timeline is too far off.
    factors: dict[str, float] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)
    network: str | None = None  # What `--network` was given.


@dataclass
class Spans:
    """One step of up to eight ranks, in columns. From `lane` on, each number is a position in `texts`."""

    texts: list[str] = field(default_factory=list)
    rank: list[int] = field(default_factory=list)
    start_us: list[float] = field(default_factory=list)  # From the start of the step, like the next.
    end_us: list[float] = field(default_factory=list)
    lane: list[int] = field(default_factory=list)  # A host thread or a stream.
    kind: list[int] = field(
        default_factory=list
    )  # With `critical`, it only marks a stretch of the critical path.
    name: list[int] = field(default_factory=list)
    op: list[int] = field(default_factory=list)  # The outermost op around it or its launch.
    shapes: list[int] = field(default_factory=list)
    module: list[int] = field(default_factory=list)
    source: list[int] = field(default_factory=list)
    phase: list[int] = field(default_factory=list)
    kernels: list[int] = field(default_factory=list)  # Those that an op launched.

    @classmethod
    def of(cls, rows: Sequence["SpanRow"]) -> "Spans":
        columns, texts = list(map(list, zip(*rows, strict=True))), dict[str, int]()
        positions = [[texts.setdefault(text, len(texts)) for text in column] for column in columns[3:]]
        return cls(list(texts), *columns[:3], *positions)

    def rows(self) -> list["SpanRow"]:
        columns = [getattr(self, name) for name in SpanRow._fields]
        texts = ([self.texts[at] for at in column] for column in columns[3:])
        return list(starmap(SpanRow, zip(*columns[:3], *texts, strict=True)))


class SpanRow(NamedTuple):
    rank: int
    start_us: float
    end_us: float
    lane: str
    kind: str
    name: str = ""
    op: str = ""
    shapes: str = ""
    module: str = ""
    source: str = ""
    phase: str = ""
    kernels: str = ""


@dataclass(kw_only=True)
class JobFindings:
    late_rank: int | None = None  # The one that the others wait for.
    late_by_ms: float | None = None  # How much more work of its own it has in a step.
    late_work: list[LateWork] = field(default_factory=list)
    savings: list[Saving] = field(default_factory=list)  # The largest first.
    what_if: WhatIf | None = None
    # The step that the timeline gives with the recorded lengths, over the recorded step, minus one.
    timeline_error: float | None = None
    spans: Spans | None = field(default=None, repr=False)  # What the page draws. `inspect` does not save it.


@dataclass
class Explanation(JobFindings):
    activities: list[Activity] = field(default_factory=list)  # One for each rank.


def leading(found: Explanation | None) -> Activity | None:
    """The rank that sets the pace. The others' steps are as long, since they wait for it."""
    if found is None:
        return None
    return max(found.activities, key=lambda each: (each.rank == found.late_rank, each.step_ms), default=None)
