"""Steps as bars that are divided into their parts: the original's and the replay's, or those of all ranks."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from etreplay.analysis.breakdown.parts import StepParts
from etreplay.report.charts.model import Bar, Lane, Lanes
from etreplay.report.explanation import rank_name, visible_parts_ms
from etreplay.report.units import duration, percent
from etreplay.results.explanation import Activity

_FIELDS = "Time", "Share of the step"
_MANY_RANKS = 16
# By what bounds a replay's op, the part that it counts for, as the original's are named.
_GROUPS = {"host": "host work", "memory": "compute", "operators": "compute"}
_NAMES = {"compute": "compute-bound ops", "memory": "memory-bound ops", "held": "held, not measured"}


def steps_chart(activity: Activity | None, replays: Mapping[str, StepParts | None]) -> Lanes:
    lanes = [_original_lane("original, profiled", activity)] if activity else []
    for title, parts in replays.items():
        times_us = parts.by_bound() if parts else {}
        own = [
            (_GROUPS.get(each, each), _NAMES.get(each, _GROUPS.get(each, each)), us)
            for each, us in times_us.items()
        ]
        lanes += [_stacked(title, sorted(own, key=lambda part: part[0] != "compute"))] * bool(own)
    return Lanes("Where the step went", lanes, _FIELDS)


def ranks_chart(activities: Sequence[Activity], late_rank: int | None) -> Lanes:
    lanes = []
    for each in activities if len(activities) > 1 else ():
        lanes.append(lane := _original_lane(f"rank {rank_name(each.rank, late_rank)}", each))
        lane.style = (
            "marked" if each.rank == late_rank else "thin" if len(activities) > _MANY_RANKS else "plain"
        )
    note = "The others wait for a late rank, so all steps are about as long."
    return Lanes("Each rank's step, in the original", lanes, _FIELDS, note=note * (late_rank is not None))


def _original_lane(title: str, activity: Activity) -> Lane:
    return _stacked(title, [(name, name, ms * 1e3) for name, ms in visible_parts_ms(activity).items() if ms])


def _stacked(title: str, parts: list[tuple[str, str, float]]) -> Lane:
    ends_us = list(accumulate(us for *_, us in parts))
    return Lane(
        title,
        [
            Bar(end_us - us, end_us, group, name, (duration(us), percent(us / ends_us[-1])))
            for (group, name, us), end_us in zip(parts, ends_us, strict=True)
        ],
    )
