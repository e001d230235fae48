"""A result's ops laid out in time, for its charts."""

from collections import defaultdict
from typing import Literal, NamedTuple

from etreplay.results.model import CollectiveRow, OpRow, Result

Side = Literal["original", "replay"]

COMMUNICATION = "communication"


class Span(NamedTuple):
    op: OpRow
    lane: str  # "host", "device", "stream N" or COMMUNICATION
    start_us: float
    end_us: float


def _work_times(result: Result, rank: int, side: Side) -> list[tuple[OpRow, float]]:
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
            own_us = op.held_us if side == "replay" and op.held_us else own_us
            times.append((op, latency.get(op.node, own_us or 0.0)))
    return times


def _spans(result: Result, rank: int, side: Side) -> list[Span]:
    """A span for each op that took time. Where start times are unknown, each follows the one before it."""
    free_at: dict[str, float] = {}
    spans, clock_us = [], 0.0
    for op, time_us in _work_times(result, rank, side):
        if time_us <= 0:
            continue
        lane = _lane(op, side)
        start_us = op.replay_start_us if side == "replay" else op.original_start_us
        start_us = max(clock_us if start_us is None else start_us, free_at.get(lane, 0.0))
        spans.append(Span(op, lane, start_us, start_us + time_us))
        if lane != COMMUNICATION:  # Collectives can be in flight together; ops of one lane cannot.
            clock_us = free_at[lane] = start_us + time_us
    return spans


def lanes(result: Result, rank: int, side: Side) -> dict[str, list[Span]]:
    """The rows of a timeline chart, with communication last."""
    found: dict[str, list[Span]] = defaultdict(list)
    for span in sorted(_spans(result, rank, side), key=lambda span: span.lane == COMMUNICATION):
        found[span.lane].append(span)
    return found


def critical_ops(result: Result, rank: int) -> list[OpRow]:
    """Those on the original's critical path. Without its timeline, all that took time: they ran in turn."""
    ops = [op for op in result.ops if op.rank == rank]
    if any(op.critical is not None for op in ops):
        return [op for op in ops if op.critical]
    return [op for op in ops if op.replay_us]


def _time_us(row: OpRow | CollectiveRow, side: Side) -> float | None:
    return row.replay_us if side == "replay" else row.original_us


def _lane(op: OpRow, side: Side) -> str:
    if op.kind == "collective":
        return COMMUNICATION
    if (op.clock if side == "replay" and not op.held_us else op.original_clock) == "host":
        return "host"
    return "device" if op.stream is None else f"stream {op.stream}"
