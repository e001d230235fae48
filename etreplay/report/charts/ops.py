"""A result's ops: against the original, by the memory alive after each, and all in one table."""

from collections.abc import Collection
from math import ceil

from etreplay.analysis.breakdown.differences import differences
from etreplay.report.charts.model import Axis, Grid, Line, Point, Points
from etreplay.report.charts.timeline import group_of
from etreplay.report.units import size
from etreplay.results.model import OpRow, Result, copies

_MOST_COLUMNS = 1500


def scatter_chart(result: Result) -> Points:
    groups = [each for each in differences(result, "shape") if each.replay_us and each.original_us]
    longest_us, count = max((each.original_us or 0.0 for each in groups), default=1.0), copies(result)
    points = []
    for each in groups:
        original_us, replay_us = each.original_us or 0.0, each.replay_us or 0.0
        times_us = (time_us * count / each.calls for time_us in (original_us, replay_us))
        details = each.shapes, f"{each.calls:,}"
        points.append(
            Point(next(times_us), next(times_us), "op", each.name, details, original_us / longest_us)
        )
    return Points(
        "Each operator and shape, replay against original",
        points,
        Axis("A call in the original", "us"),
        Axis("In the replay", "us"),
        ("Shapes", "Calls"),
        "Those above the line are slower in the replay. A larger dot took longer in all.",
        [Line(1.0, 1, "the same")],
    )


def memory_chart(result: Result, rank: int) -> Points:
    ops = [op for op in result.ops if op.rank == rank and op.live_bytes]
    stride, points = ceil(len(ops) / _MOST_COLUMNS) or 1, []
    for first in range(0, len(ops), stride):
        op = max(ops[first : first + stride], key=lambda op: op.live_bytes or 0)
        details = op.shapes, op.module or "", op.source or "", str(op.node)
        points.append(Point(first, op.live_bytes or 0, group_of(op), op.name, details))
    peak = max(ops, key=lambda op: op.live_bytes or 0, default=None)
    where = f"rank {rank}, " * (result.trace.world_size > 1)
    return Points(
        "Tensor memory over the step",
        points,
        Axis("Op", "count"),
        Axis("Alive after it", "bytes"),
        ("Shapes", "Module", "Line", "Node"),
        f"The most is {size(peak.live_bytes)}, after {peak.name} ({where}node {peak.node})." if peak else "",
        is_filled=True,
    )


def ops_grid(result: Result, ranks: Collection[int]) -> Grid:
    ops = [op for op in result.ops if op.rank in ranks]
    texts = {
        "Operator": [op.name for op in ops],
        "Shapes": [op.shapes for op in ops],
        "Phase": [op.phase for op in ops],
        "Module": [op.module or "" for op in ops],
        "Source": [op.source or "" for op in ops],
        "Scope": [" / ".join(op.scope) for op in ops],
        "Status": ["held" if op.held_us else op.status for op in ops],
        "Clock": [str(op.clock if op.replay_us else op.original_clock) for op in ops],
    }
    grid = Grid("All ops", texts, {"Rank": [op.rank for op in ops]} if len(ranks) > 1 else {})
    grid.numbers |= {
        "Node": [op.node for op in ops],
        "Replay µs": [op.replay_us for op in ops],
        "Original µs": [op.original_us for op in ops],
        "Difference µs": list(map(_difference_us, ops)) if any(op.replay_us for op in ops) else [],
    }
    if len(ops) < len(result.ops):
        grid.note = f"Those of the timeline's {len(ranks)} ranks. The result's JSON and its CSV have all."
    return grid


def _difference_us(op: OpRow) -> float | None:
    if op.original_us is None or (op.replay_us is None and op.status != "skipped"):
        return None
    return (op.replay_us or 0.0) - op.original_us
