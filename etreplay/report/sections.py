"""The tables and lists of a result's report."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

from etreplay.analysis.bandwidth import throughput
from etreplay.analysis.differences import OpGroup, costliest, differences
from etreplay.analysis.timeline import Side, critical_path, original_waiting, slowest_rank, time_split
from etreplay.report.document import Listing, Table, first_lines, part_note
from etreplay.report.units import (
    MISSING,
    change,
    counted,
    duration,
    durations,
    figure,
    percent,
    rate,
    size,
    step_time,
)
from etreplay.results.model import CollectiveRow, Result

_PHASES = ("data", "forward", "backward", "optimizer")
_CLOCK_NOTES = {
    "device": "Times are kernel time.",
    "host against device": "The replay's CPU time against the original's kernel time: the hardware differs.",
    "device against host": "The replay's kernel time against the original's CPU time: the hardware differs.",
}
_DIFFERENCE_TITLES = {
    "shape": ("Largest differences from the original", "Operator"),
    "annotation": ("Differences by annotation", "Annotation"),
    "op": ("Differences by single op", "Op"),
}


def costliest_table(result: Result, limit: int) -> Table:
    groups = costliest(result)
    totals: dict[str, float] = defaultdict(float)
    for group in groups:
        totals[_own_clock(group)] += _cost(group)
    shown = groups[:limit]
    time = durations(value for group in shown for value in (group.replay_us, group.original_us))
    rows = [
        [
            group.name,
            group.clock if len(totals) > 1 else "",
            f"{group.calls:,}",
            time(group.replay_us),
            percent(_cost(group) / totals[_own_clock(group)]) if _cost(group) else MISSING,
            time(group.original_us),
        ]
        for group in shown
    ]
    headers = ["Operator", "Clock", "Calls", "Replay", "Share", "Original"]
    note = "Shares are of the time on the same clock. " * (len(totals) > 1) + _per_rank(result)
    return Table("Costliest operators" + _whose(groups), headers, rows, 2, note.strip())


def difference_table(result: Result, by: str, limit: int) -> Table:
    title, subject = _DIFFERENCE_TITLES[by]
    groups = differences(result, by)[:limit]
    return _against_original(title, subject, groups, _per_rank(result) if by != "op" else "")


def phase_table(result: Result) -> Table:
    groups = differences(result, "phase") or costliest(result, "phase")
    groups.sort(key=lambda group: (_PHASES.index(group.name) if group.name in _PHASES else 3, group.clock))
    several = len({group.name for group in groups}) > 1
    return _against_original(
        "Op time by phase" + _whose(groups), "Phase", groups if several else [], _per_rank(result)
    )


def host_table(result: Result, limit: int) -> Table:
    """On a GPU the other tables hold kernel time, so launching gets one of its own."""
    on_gpu = any(op.clock == op.original_clock == "device" for op in result.ops)
    groups = differences(result, "operator", host=True)[:limit] if on_gpu else []
    return _against_original("Differences in host time", "Operator", groups, _per_rank(result))


def split_table(result: Result) -> Table:
    rank = slowest_rank(result)
    sides: list[tuple[str, Side]] = [("Replay", "replay"), ("Profiled original", "original")]
    splits = [(label, split) for label, side in sides if (split := time_split(result, rank, side))]
    time = durations(split.step_us for _, split in splits)
    communicates = any(split.exposed_us or split.overlapped_us for _, split in splits)
    rows = [
        [
            label,
            time(split.step_us),
            time(split.compute_us),
            time(split.exposed_us if communicates else None),
            time(split.overlapped_us if communicates else None),
            time(split.idle_us),
        ]
        for label, split in splits
    ]
    headers = ["", "Step", "Compute", "Exposed communication", "Overlapped communication", "Idle"]
    note = "Idle is the part of the step in which no op ran." + _of_rank(result, rank)
    return Table("Where the step goes", headers, rows, 1, note)


def critical_path_table(result: Result, limit: int) -> Table:
    rank = slowest_rank(result)
    path = critical_path(result, rank) if any(op.after for op in result.ops) else None
    times: dict[str, list[float]] = defaultdict(list)
    for op, time_us in zip(path.ops, path.times_us, strict=True) if path else ():
        times[op.name].append(time_us)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))[:limit]
    time = durations(sum(calls) for _, calls in ranked)
    length_us = path.length_us if path else 0.0
    rows = [[name, f"{len(us):,}", time(sum(us)), percent(sum(us) / length_us)] for name, us in ranked]
    note = "The longest chain of ops that depend on each other." + _of_rank(result, rank)
    return Table("On the critical path", ["Operator", "Calls", "Replay", "Share"], rows, 1, note)


def throughput_table(result: Result, limit: int) -> Table:
    found = throughput(result)
    rows = [
        [
            row.name,
            row.shapes,
            f"{row.calls:,}",
            rate(row.flops_per_s, "FLOP"),
            rate(row.original_flops_per_s, "FLOP"),
            rate(row.bytes_per_s, "B"),
            rate(row.original_bytes_per_s, "B"),
        ]
        for row in found[:limit]
    ]
    headers = ["Operator", "Shapes", "Calls", "Arithmetic", "Original", "Traffic", "Original"]
    return Table("Achieved throughput", headers, rows, 2, part_note(limit, len(found)))


def collective_table(result: Result, limit: int) -> Table:
    groups: dict[tuple[str, int, int], list[CollectiveRow]] = defaultdict(list)
    for row in result.collectives:
        groups[row.kind, len(row.group), row.bytes].append(row)
    ranked = sorted(groups.values(), key=lambda rows: -sum(row.replay_us or row.bytes / 1e6 for row in rows))
    headers = ["Collective", "Ranks", "Size", "Calls", "Latency", "Exposed", "Alg GB/s", "Bus GB/s"]
    headers += ["Original", "Orig. alg", "Orig. bus", "Custom"]
    note = ""
    if any(row.replay_us or row.original_us for row in result.collectives):
        note += "Medians over the calls of all ranks; bandwidths in GB/s. "
    if any(row.original_us for row in result.collectives):
        note += "The original's latency includes waiting for late ranks. "
    note += part_note(limit, len(ranked))
    return Table(
        "Collectives", headers, [_collective_cells(rows) for rows in ranked[:limit]], 1, note.strip()
    )


def rank_table(result: Result, limit: int) -> Table:
    medians = result.step.rank_median_ms or []
    exposed: dict[int, float] = defaultdict(float)
    for row in result.collectives:
        if row.exposed_us is not None:
            exposed[row.rank] += row.exposed_us
    ops = Counter(op.rank for op in result.ops)
    ranked = sorted(enumerate(medians), key=lambda item: -item[1])[:limit]
    rows = [[str(rank), f"{ops[rank]:,}", step_time(ms), duration(exposed.get(rank))] for rank, ms in ranked]
    note = f"The rank that waits least is the one that the others wait for. {part_note(limit, len(medians))}"
    return Table("Ranks, slowest first", ["Rank", "Ops", "Step", "Exposed communication"], rows, 1, note)


def waiting_table(result: Result, limit: int) -> Table:
    ranks = original_waiting(result)
    time = durations(own.total_us for own in ranks)
    rows = [
        [str(own.rank), f"{own.came_last:,} of {own.calls:,}", time(own.total_us), time(own.waited_us)]
        for own in ranks[:limit]
    ]
    note = "Waiting is the time beyond a call's shortest on any rank. Who waits least holds the others up. "
    headers = ["Rank", "Came last", "In collectives", "Waiting"]
    return Table(
        "Late ranks, in the original", headers, rows, 1, (note + part_note(limit, len(ranks))).strip()
    )


def listings(result: Result, limit: int) -> list[Listing]:
    """Everything in which the replay is not the recording."""
    coverage, many = result.coverage, result.trace.world_size > 1
    skipped = _by_cause((s.name, s.reason, _place(s.rank, s.node, many)) for s in coverage.skipped)
    substituted = _by_cause((s.name, f"ran as {s.by}", "") for s in coverage.substitutions)
    broken = _by_cause((b["name"], b["reason"], f"node {b['node']}") for b in result.plan.get("breaks", ()))
    mismatches = [
        f"{m.name} ({_place(m.rank, m.node, many) or 'whole step'}): {m.what} was {m.recorded}, "
        f"replayed as {m.replayed}"
        for m in (result.verification.mismatches if result.verification else ())
    ]
    return [
        Listing("Mismatches", first_lines(mismatches, limit), "bad"),
        Listing("Skipped", first_lines(skipped, max(limit, 20)), "doubtful"),
        Listing("Substituted", first_lines(substituted, limit)),
        Listing("Breaks", first_lines(broken, limit)),
    ]


def _against_original(title: str, subject: str, groups: list[OpGroup], note: str) -> Table:
    time = durations(value for group in groups for value in (group.replay_us, group.original_us))
    clocks = {group.clock for group in groups}
    many = any(group.rank for group in groups)
    rows = []
    for group in groups:
        paired = group.replay_us is not None and group.original_us is not None
        rows.append(
            [
                group.name,
                group.shapes,
                "" if group.node is None else _place(group.rank or 0, group.node, many),
                group.clock if len(clocks) > 1 else "",
                f"{group.calls:,}" if group.node is None else "",
                time(group.replay_us),
                time(group.original_us),
                time(group.delta_us if paired else None, signed=True),
                change(group.delta_us / group.original_us if paired and group.original_us else None),
            ]
        )
    if len(clocks) == 1 and clocks != {"host"}:
        note = f"{_CLOCK_NOTES.get(clocks.pop(), '')} {note}".strip()
    headers = [subject, "Shapes", "Where", "Clock", "Calls", "Replay", "Original", "Difference", "Change"]
    return Table(title, headers, rows, 4, note)


def _collective_cells(rows: list[CollectiveRow]) -> list[str]:
    def middle(name: str) -> float | None:
        known = [value for row in rows if (value := getattr(row, name)) is not None]
        return median(known) if known else None

    def bandwidth(name: str) -> str:
        return MISSING if (value := middle(name)) is None else figure(value)

    first = rows[0]
    wrong = any(row.custom_matches is False for row in rows)
    return [
        first.kind,
        f"{len(first.group):,}",
        size(first.bytes),
        f"{len(rows):,}",
        duration(middle("replay_us")),
        duration(middle("exposed_us")),
        bandwidth("algbw_gbps"),
        bandwidth("busbw_gbps"),
        duration(middle("original_us")),
        bandwidth("original_algbw_gbps"),
        bandwidth("original_busbw_gbps"),
        duration(middle("custom_us")) + (" WRONG VALUES" if wrong else ""),
    ]


def _by_cause(ops: Iterable[tuple[str, str, str]]) -> list[str]:
    """A line for each name and cause, the commonest first."""
    places: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, cause, place in ops:
        places[name, cause].append(place)
    ranked = sorted(places.items(), key=lambda item: -len(item[1]))
    return [cause_line(name, len(found), found[0], cause) for (name, cause), found in ranked]


def cause_line(name: str, count: int, first_place: str, cause: str) -> str:
    where = f", {'first ' * (count > 1)}at {first_place}" if first_place else ""
    return f"{name} ({counted(count, 'op')}{where}): {cause}"


def _place(rank: int, node: int | None, with_rank: bool) -> str:
    return " ".join([f"rank {rank}"] * with_rank + [f"node {node}"] * (node is not None))


def _whose(groups: list[OpGroup]) -> str:
    return ", in the original" if all(group.replay_us is None for group in groups) else ""


def _cost(group: OpGroup) -> float:
    return (group.original_us if group.replay_us is None else group.replay_us) or 0.0


def _own_clock(group: OpGroup) -> str:
    return group.clock.split()[0]


def _per_rank(result: Result) -> str:
    several = bool(result.ops) and result.ops[0].rank != result.ops[-1].rank
    return "Times are the mean over ranks; calls are counted on all of them." if several else ""


def _of_rank(result: Result, rank: int) -> str:
    return f" Rank {rank}, the slowest." if result.step.rank_median_ms else ""
