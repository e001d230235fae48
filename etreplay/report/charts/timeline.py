"""One timeline for the original and its replays: threads and streams, under their phases and modules."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache

from etreplay.analysis.breakdown.lanes import Side, lanes
from etreplay.core.intervals import Intervals
from etreplay.report.charts.model import Bar, Lane, Lanes
from etreplay.report.explanation import rank_name
from etreplay.results.explanation import JobFindings, SpanRow
from etreplay.results.model import OpRow, Result

MOST_RANKS = 8
ALL_RANKS = "all ranks"

_FIELDS = "Op", "Shapes", "Module", "Line", "Phase", "Kernels"
_MODULE, _PHASE = _FIELDS.index("Module"), _FIELDS.index("Phase")
_MODULE_ROWS, _MOST_DEPTH = 3, 8
_GROUPS = {
    "transfer": "communication",
    "collective": "communication",
    "waiting": "waiting",
    "blocked": "waiting",
    "loading": "loading",
    "unseen": "unknown",
    "unknown": "unknown",
    "profiler": "the profiler's overhead",
}
_ORIGINAL = "The original is as it was profiled."
_REPLAY = "A replay is its ops, timed one by one, and what was held, so its length is not that at the top."


def timeline_chart(findings: JobFindings | None, replays: Mapping[str, Result], ranks: list[int]) -> Lanes:
    """The view of all ranks has the replays of only the first."""
    recorded = _recorded_lanes(findings.spans.rows()) if findings and findings.spans else {}
    late, found = findings.late_rank if findings else None, list[Lane]()
    for rank in sorted(ranks):
        sides = {"original": recorded.get(rank) or _op_lanes(replays, rank, "original")}
        sides |= {title: _op_lanes({title: each}, rank, "replay") for title, each in replays.items()}
        view, is_job = f"rank {rank_name(rank, late)}", len(ranks) > 1
        for title, own in ((title, own) for title, own in sides.items() if own):
            overview = (ALL_RANKS,) * (is_job and (title == "original" or rank == ranks[0]))
            heading, *bands = _bands(f"{title}, {view}" if is_job else title, own)
            for lane in (heading, *own):
                lane.views = (*overview, view)
            for lane in bands:
                lane.views = (view,)
            found += [heading, *bands, *own]
    has_replay = any(lane.title.startswith(tuple(replays)) for lane in found)
    return Lanes("Timeline", found, _FIELDS, note=f"{_ORIGINAL} {_REPLAY * has_replay}", is_timeline=True)


def shown_ranks(findings: JobFindings | None, ranks: list[int]) -> list[int]:
    """A page has the ops of only these."""
    drawn = list(dict.fromkeys(findings.spans.rank)) if findings and findings.spans else []
    return drawn or list(dict.fromkeys(ranks))[:MOST_RANKS]


def group_of(op: OpRow) -> str:
    return op.phase if op.kind == "compute" else "communication"


def _recorded_lanes(rows: list[SpanRow]) -> dict[int, list[Lane]]:
    by_lane: dict[tuple[int, str], list[SpanRow]] = defaultdict(list)
    for row in rows:
        by_lane[row.rank, row.lane].append(row)
    found = defaultdict(list)
    for rank, title in sorted(
        by_lane, key=lambda key: (not key[1].startswith("thread"), len(key[1]), key[1])
    ):
        own = sorted(by_lane[rank, title], key=lambda row: (row.start_us, -row.end_us))
        bars = [
            Bar(row.start_us, row.end_us, _GROUPS.get(row.kind, row.phase), row.name, row[6:])
            for row in own
            if row.kind != "critical"
        ]
        found[rank].append(Lane(title, bars, critical=[row[1:3] for row in own if row.kind == "critical"]))
    return found


def _op_lanes(results: Mapping[str, Result], rank: int, side: Side) -> list[Lane]:
    """From the first result's rows. One that has no spans of its original still has those."""
    found = []
    for title, spans in lanes(next(iter(results.values())), rank, side).items() if results else ():
        bars = [
            Bar(
                round(start_us, 2),
                round(end_us, 2),
                "held" if side == "replay" and op.held_us else group_of(op),
                op.name,
                (op.name, op.shapes, op.module or "", op.source or "", op.phase),
            )
            for op, _, start_us, end_us in spans
        ]
        critical = Intervals(span[2:] for span in spans if side == "original" and span.op.critical)
        found.append(Lane(title, bars, critical=list(critical)))
    return found


def _bands(title: str, own: list[Lane]) -> list[Lane]:
    """The phases and modules of the lane that computes most: on a GPU, a stream."""

    def computing(lane: Lane) -> list[Bar]:
        return [bar for bar in lane.bars if bar.group == bar.details[_PHASE] or bar.group == "held"]

    on_gpu = [lane for lane in own if lane.title.startswith(("stream", "device"))]
    bars = max(map(computing, on_gpu or own), key=lambda bars: sum(bar.end - bar.start for bar in bars))
    found = [Lane(title, _joined(bars, lambda bar: bar.details[_PHASE]), "heading")]
    for depth in range(_MOST_DEPTH):
        level = _joined(bars, lambda bar, depth=depth: _holders(bar.details[_MODULE]).get(depth, ""))  # type: ignore[misc]
        # A level with one name for all, such as a wrapper around the model, tells nothing apart.
        if len({bar.name for bar in level}) > 1:
            found.append(Lane("modules" * (len(found) == 1), level, "band"))
        if not level or len(found) > _MODULE_ROWS:
            break
    return found


@lru_cache(maxsize=4096)
def _holders(module: str) -> dict[int, str]:
    """By depth. "blocks.3.mlp.up" lies in "blocks.3", "blocks.3.mlp" and itself."""
    names = re.split(r"\.(?!\d+(?:\.|$))", module, maxsplit=_MOST_DEPTH) if module else []
    return {depth: ".".join(names[: depth + 1]) for depth in range(len(names))}


def _joined(bars: list[Bar], name_of: Callable[[Bar], str]) -> list[Bar]:
    """Neighbours that have one name and one phase become one bar."""
    runs: list[list[Bar]] = []
    last = None
    for bar in bars:
        if (key := (name_of(bar), bar.details[_PHASE]))[0]:
            runs.append([bar]) if key != last else runs[-1].append(bar)
            last = key
    return [Bar(run[0].start, run[-1].end, run[0].details[_PHASE], name_of(run[0])) for run in runs]
