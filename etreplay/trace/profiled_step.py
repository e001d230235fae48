"""The host's side of one step in a profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from etreplay.core.intervals import Interval

Scope = Literal["device", "stream", "event"]


class Sync(NamedTuple):
    """A call in which the host waits for the GPU."""

    end_us: float
    scope: Scope
    launch: int | None = None  # The last one that it waited for, as a position in `ProfiledStep.launches_us`.


@dataclass(frozen=True)
class ProfiledStep:
    """The host's side of one profiled step. The first four have an item for each call, at any depth."""

    nodes: Sequence[int]  # The id of the node that it belongs to, or 0.
    names: Sequence[str]
    starts_us: Sequence[float]
    ends_us: Sequence[float]
    other_work: Sequence[Interval]  # Calls into the GPU's runtime, and ops that the trace lacks.
    syncs: Sequence[Sync]  # In order.
    transfers: Sequence[Interval]  # Collectives on gloo, from their call to their end.
    python_calls: Sequence[float] = ()  # When each began, in order, if the profiler noted them.
    launches_us: Sequence[float] = ()  # In order, from the first that a sync names.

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
