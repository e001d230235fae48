"""What one rank's profile shows to have run, and when, in all of its steps. A timeline is built from it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import Literal, NamedTuple

from etreplay.core.intervals import Interval
from etreplay.core.recorded import Kernel

LONG_CALL_US = 25.0  # An op that is shorter spends most of its time on being called.
# With `rooted`, as for a broadcast, a rank may finish before another has begun.
ChannelKind = Literal["all", "rooted", "send", "recv"]


class HostCall(NamedTuple):
    """An op or a label. Of the calls inside an op, only the long ones are kept."""

    name: str
    start_us: float
    end_us: float
    thread: int
    is_op: bool
    node: int = 0  # Its id in the trace, if it has one.
    shapes: str = ""  # Those of an outermost op in this very call, which may not be the trace's.


class Channel(NamedTuple):
    """Whom a transfer is with. Ranks make the calls of one channel in the same order."""

    kind: ChannelKind
    group: str
    size: int | None = None
    peer: int | None = None  # A global rank.


class RuntimeCall(NamedTuple):
    """A call into CUDA or its like, or one that hands a collective to gloo."""

    name: str
    start_us: float
    end_us: float
    thread: int
    kernels: tuple[Kernel, ...] = ()  # In start order.
    node: int = 0  # The innermost around it.
    within: tuple[str, ...] = ()  # The calls around a launch, outermost first.
    channels: tuple[Channel, ...] = ()  # Several for a batch of sends and receives.
    is_lost: bool = False  # The profiler kept no record of what it launched.


class StepBounds(NamedTuple):
    """The host's part of a step."""

    number: int | None  # None without a label.
    start_us: float
    end_us: float


@dataclass
class Events:
    """Each list is in start order."""

    calls: list[HostCall] = field(default_factory=list)
    runtime: list[RuntimeCall] = field(default_factory=list)
    unlaunched: list[Kernel] = field(default_factory=list)  # The profile lacks their launches.
    stalls: list[Interval] = field(default_factory=list)  # The profiler's own work.
    steps: list[StepBounds] = field(default_factory=list)

    @cached_property
    def launches(self) -> list[RuntimeCall]:
        """The calls that put work on a GPU."""
        return [call for call in self.runtime if call.kernels and call.kernels[0].stream is not None]

    @property
    def on_gpu(self) -> bool:
        return bool(self.launches or self.unlaunched)

    @cached_property
    def leftovers(self) -> frozenset[Kernel]:
        """The kernels from before the profile: those without a launch that lead their stream."""
        first_us: dict[int | None, float] = {}
        for kernel in (
            (kernel for call in self.launches for kernel in call.kernels) if self.unlaunched else ()
        ):
            first_us.setdefault(kernel.stream, kernel.start_us)
        earliest_us = min(first_us.values(), default=-inf)
        return frozenset(
            each for each in self.unlaunched if each.start_us < first_us.get(each.stream, earliest_us)
        )

    def busy_until(self, time_us: float) -> float:
        """When the GPU had finished all that was launched before this time."""
        starts_us, done_us = self._backlog
        return done_us[bisect_left(starts_us, time_us)]

    @cached_property
    def _backlog(self) -> tuple[list[float], list[float]]:
        ends_us = (last_end_us(call.kernels) for call in self.launches)
        done_us = accumulate(ends_us, max, initial=last_end_us(self.leftovers))
        return [call.start_us for call in self.launches], list(done_us)


class ProfiledStep(NamedTuple):
    """One run of the traced step. The first four have an item for each call, at any depth."""

    nodes: Sequence[int]  # The id of the node that it belongs to, or 0.
    names: Sequence[str]
    starts_us: Sequence[float]
    ends_us: Sequence[float]
    untraced: Sequence[Interval] = ()  # Ops that the trace lacks.
    python_calls: Sequence[float] = ()  # When each began, in order, if the profiler noted them.

    def spans(self) -> dict[int, Interval]:
        """The start and end of each node's calls, by node id."""
        found: dict[int, Interval] = {}
        for node, start, end in zip(self.nodes, self.starts_us, self.ends_us, strict=True):
            first, last = found.get(node, (start, end))
            found[node] = min(first, start), max(last, end)
        return found

    def calls_named(self, prefix: str) -> list[Interval]:
        calls = zip(self.names, self.starts_us, self.ends_us, strict=True)
        return [(start, end) for name, start, end in calls if name.startswith(prefix)]


def last_end_us(kernels: Iterable[Kernel]) -> float:
    return max([kernel.start_us + kernel.duration_us for kernel in kernels], default=-inf)
