"""Kernels and ops by the rates that they achieved. The roof is the best that was seen."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from etreplay.report.charts.model import Axis, Line, Point, Points
from etreplay.report.units import duration, rate
from etreplay.results.inspection import RankInspection
from etreplay.results.model import KernelRow, OpRow, Result

_FIELDS = "Shapes, or launched by", "Calls", "Time", "Traffic"
_LEAST_SHARE = 0.005  # Of the time. A shorter one may be faster only because its data lay in a cache.


class _Rates(NamedTuple):
    side: str
    name: str
    about: str
    calls: int
    time_us: float
    flops_per_s: float | None
    bytes_per_s: float | None


def result_rooflines(result: Result, rank: int) -> list[Points]:
    ops = [op for op in result.ops if op.rank == rank and op.kind == "compute" and not op.unknown_cost]
    original = _of_kernels(result.kernels) or _of_ops("original", [(op, op.original_us) for op in ops])
    return _charts([*original, *_of_ops("replay", [(op, op.replay_us) for op in ops])])


def inspection_rooflines(rank: RankInspection) -> list[Points]:
    ops = [
        _Rates(
            "original",
            each.name,
            each.shapes,
            each.count,
            each.original_us,
            each.flops_per_s,
            each.bytes_per_s,
        )
        for each in rank.op_costs
    ]
    return _charts(_of_kernels(rank.kernels) or ops)


def _of_kernels(rows: list[KernelRow]) -> list[_Rates]:
    return [
        _Rates(
            "original",
            row.name,
            row.launched_by,
            row.count,
            row.original_us,
            row.flops_per_s,
            row.bytes_per_s,
        )
        for row in rows
        if row.bytes_per_s
    ]


def _of_ops(side: str, timed: Iterable[tuple[OpRow, float | None]]) -> list[_Rates]:
    calls: dict[tuple[str, str], list[tuple[float, int, int]]] = defaultdict(list)
    for op, time_us in timed:
        if time_us and op.bytes:
            calls[op.name, op.shapes].append((time_us, op.flops or 0, op.bytes))
    totals = {key: list(map(sum, zip(*own, strict=True))) for key, own in calls.items()}
    return [
        _Rates(side, *key, len(calls[key]), time_us, flops / time_us * 1e6, nbytes / time_us * 1e6)
        for key, (time_us, flops, nbytes) in totals.items()
    ]


def _charts(found: list[_Rates]) -> list[Points]:
    """A roofline has no place for what does no counted arithmetic, so that gets a chart of its own."""
    found = [each for each in found if each.time_us > 0 and each.calls > 0]
    longest_us, total_us = (
        max((each.time_us for each in found), default=1.0),
        sum(each.time_us for each in found),
    )
    computing, moving = list[Point](), list[Point]()
    for side, name, about, calls, time_us, flops_per_s, bytes_per_s in found:
        details = about, f"{calls:,}", duration(time_us)
        if flops_per_s and bytes_per_s:
            place = flops_per_s / bytes_per_s, flops_per_s
            computing.append(
                Point(*place, side, name, (*details, rate(bytes_per_s, "B")), time_us / longest_us)
            )
        elif bytes_per_s:
            place = bytes_per_s * time_us / 1e6 / calls, bytes_per_s
            moving.append(Point(*place, side, name, details, time_us / longest_us))
    telling = [each for each in found if each.time_us >= _LEAST_SHARE * total_us] or found
    most_flops = max((each.flops_per_s or 0.0 for each in telling), default=0.0)
    most_bytes = max((each.bytes_per_s or 0.0 for each in telling), default=0.0)
    roof = [Line(most_flops, 0, rate(most_flops, "FLOP")), Line(most_bytes, 1, rate(most_bytes, "B"))]
    note = "A larger dot took longer. The lines are the best rates seen here; the device may do more."
    return [
        Points(
            "Roofline",
            computing,
            Axis("Arithmetic intensity", "FLOP/B"),
            Axis("Achieved", "FLOP/s"),
            _FIELDS,
            note,
            roof,
        ),
        Points(
            "Bandwidth of the rest",
            moving,
            Axis("Read and written in a call", "bytes"),
            Axis("Achieved", "B/s"),
            _FIELDS,
            "Copies, activations and others whose arithmetic is not counted.",
            [roof[1]._replace(power=0)],
        ),
    ]
