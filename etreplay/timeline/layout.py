"""A step laid out in time, and what follows from that.

That is one rank's critical path, and which ranks of the original job waited for which.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from etreplay.results.model import CollectiveRow, OpRow, Result

Side = Literal["original", "replay"]

COMMUNICATION = "communication"
# No rank can finish one of these before every rank has joined it.
_SYNCHRONIZING = frozenset({"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier"})


class Span(NamedTuple):
    op: OpRow
    lane: str  # "host", "device", "stream N" or COMMUNICATION
    start_us: float
    end_us: float


@dataclass(frozen=True)
class CriticalPath:
    """The longest chain of dependent ops: what the step would take with unlimited parallelism."""

    ops: list[OpRow]  # In order.
    times_us: list[float]
    work_us: float  # Of all the rank's ops, on the path or not.

    @property
    def length_us(self) -> float:
        return sum(self.times_us)


@dataclass
class Waiting:
    """One rank's time in collectives, and how much of it was spent waiting for other ranks."""

    rank: int
    calls: int = 0
    came_last: int = 0
    total_us: float = 0.0
    waited_us: float = 0.0


def slowest_rank(result: Result) -> int:
    ranks = sorted({op.rank for op in result.ops} | {row.rank for row in result.collectives})
    medians = result.step.rank_median_ms or []
    if not medians:
        return ranks[0] if ranks else 0
    position = medians.index(max(medians))
    return ranks[position] if len(ranks) == len(medians) else position


def work_times(result: Result, rank: int, side: Side) -> list[tuple[OpRow, float]]:
    """Each op with the time that its work takes.

    A collective takes its whole latency, not the moment of its launch. A wait takes none, or that latency
    would count twice. If ops were not timed, as in a compiled step, collectives alone would mislead.
    """
    if all(_time_us(op, side) is None for op in result.ops):
        return []
    latency: dict[int, float] = {}
    for row in result.collectives:
        time_us = _time_us(row, side)
        if row.rank == rank and time_us is not None:
            latency[row.node] = max(time_us, latency.get(row.node, 0.0))
    times = []
    for op in result.ops:
        if op.rank == rank:
            own_us = 0.0 if op.kind == "wait" else _time_us(op, side)
            times.append((op, latency.get(op.node, own_us or 0.0)))
    return times


def timeline(result: Result, rank: int, side: Side) -> list[Span]:
    """A span for each op that took time. Where start times are unknown, each follows the one before it."""
    free_at: dict[str, float] = {}
    spans, clock_us = [], 0.0
    for op, time_us in work_times(result, rank, side):
        if time_us <= 0:
            continue
        lane = _lane(op, side)
        start_us = op.replay_start_us if side == "replay" else op.original_start_us
        start_us = max(clock_us if start_us is None else start_us, free_at.get(lane, 0.0))
        spans.append(Span(op, lane, start_us, start_us + time_us))
        if lane != COMMUNICATION:  # Collectives can be in flight together; ops of one lane cannot.
            clock_us = free_at[lane] = start_us + time_us
    return spans


def lanes(result: Result, rank: int) -> dict[tuple[Side, str], list[Span]]:
    """The rows of a timeline chart: the original's lanes, then the replay's, each with communication last."""
    found: dict[tuple[Side, str], list[Span]] = defaultdict(list)
    for side in get_args(Side):
        for span in sorted(timeline(result, rank, side), key=lambda span: span.lane == COMMUNICATION):
            found[side, span.lane].append(span)
    return found


def critical_path(result: Result, rank: int, side: Side = "replay") -> CriticalPath | None:
    """One rank's critical path. Waiting for other ranks is part of each collective's latency."""
    work = work_times(result, rank, side)
    work_us = sum(time_us for _, time_us in work)
    if not work_us:
        return None
    position: dict[int, int] = {}
    finish_us: list[float] = []
    previous: list[int | None] = []
    for index, (op, time_us) in enumerate(work):  # Issue order is a topological order.
        earlier = (position[node] for node in op.after if node in position)
        latest = max(earlier, key=finish_us.__getitem__, default=None)
        previous.append(latest)
        finish_us.append(time_us + (0.0 if latest is None else finish_us[latest]))
        position[op.node] = index
    chain = []
    link: int | None = max(range(len(work)), key=finish_us.__getitem__)
    while link is not None:
        chain.append(work[link])
        link = previous[link]
    chain.reverse()
    return CriticalPath([op for op, _ in chain], [time_us for _, time_us in chain], work_us)


def original_waiting(result: Result) -> list[Waiting]:
    """How long each rank of the original waited for the others, the least waiting first.

    The ranks end a call at about the same time, so the one with the shortest call came last, and the others
    waited for the difference. That needs no common clock.
    """
    ranks: dict[int, Waiting] = {}
    for rows in _synchronizing_calls(result):
        times = {row.rank: row.original_us for row in rows if row.original_us is not None}
        if len(times) < max(len(rows[0].group), 2):
            continue
        shortest_us = min(times.values())
        for rank, time_us in times.items():
            own = ranks.setdefault(rank, Waiting(rank))
            own.calls += 1
            if time_us == shortest_us:
                own.came_last += 1
            own.total_us += time_us
            own.waited_us += time_us - shortest_us
    return sorted(ranks.values(), key=lambda own: own.waited_us)


def profiled_step_ms(result: Result) -> float | None:
    """The original step that the ops' original times are part of, if the replay covers all of it."""
    original = result.original
    if result.coverage.partial:
        return None
    return original.profiled_step_ms or (original.step_ms if original.source != "unprofiled" else None)


def _time_us(row: OpRow | CollectiveRow, side: Side) -> float | None:
    return row.replay_us if side == "replay" else row.original_us


def _lane(op: OpRow, side: Side) -> str:
    if op.kind == "collective":
        return COMMUNICATION
    if (op.clock if side == "replay" else op.original_clock) == "host":
        return "host"
    return "device" if op.stream is None else f"stream {op.stream}"


def _synchronizing_calls(result: Result) -> list[list[CollectiveRow]]:
    """Each call's rows, one for each rank that has it."""
    calls: dict[tuple, list[CollectiveRow]] = defaultdict(list)
    seen: Counter[tuple] = Counter()
    for row in result.collectives:
        if row.kind in _SYNCHRONIZING:
            key = (row.kind, *row.group)
            seen[row.rank, key] += 1
            calls[key, seen[row.rank, key]].append(row)
    return list(calls.values())
