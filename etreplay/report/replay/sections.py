"""The tables and lists of a result's report."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from etreplay.analysis.breakdown.bandwidth import throughput
from etreplay.analysis.breakdown.differences import OpGroup, costliest, differences
from etreplay.analysis.breakdown.original import skipped_shares
from etreplay.analysis.breakdown.parts import leading_rank
from etreplay.analysis.stats import median_of_known
from etreplay.report import units
from etreplay.report.document import Listing, Table, first_lines, part_note
from etreplay.report.explanation import rank_name
from etreplay.results.model import CollectiveRow, KernelRow, Result, lost_ops, site_texts

_PHASES = ("data", "forward", "backward", "optimizer")
_LEAST_DIFFERENCE, _LEAST_DIFFERENCE_US = 0.01, 1.0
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
_NAME_WIDTH = 70


def costliest_table(result: Result, limit: int) -> Table:
    groups = costliest(result)
    totals: dict[str, float] = defaultdict(float)
    for group in groups:
        totals[_replay_clock(group)] += _cost(group)
    shown = groups[:limit]
    time = units.durations(value for group in shown for value in (group.replay_us, group.original_us))
    rows = [
        [
            group.name,
            group.clock if len(totals) > 1 else "",
            f"{group.calls:,}",
            time(group.replay_us),
            units.percent(_cost(group) / totals[_replay_clock(group)]) if _cost(group) else units.MISSING,
            time(group.original_us),
        ]
        for group in shown
    ]
    headers = ["Operator", "Clock", "Calls", "Replay", "Share", "Original"]
    note = _mean_note(result)
    if len(totals) > 1:
        note = f"Shares are of the time on the same clock. {note}"
    return Table("Costliest operators" + _title_suffix(groups), headers, rows, 2, note.strip())


def line_table(result: Result, limit: int) -> Table:
    groups = costliest(result, "source")
    if any(group.clock != "host" for group in groups):  # Beside a GPU's kernels, the host's times overlap.
        groups = [group for group in groups if group.clock != "host"]
    time = units.durations(value for group in groups for value in (group.replay_us, group.original_us))
    total_us = sum(map(_cost, groups)) or 1.0
    rows = [
        [
            each.name,
            f"{each.calls:,}",
            time(each.replay_us),
            time(each.original_us),
            units.percent(_cost(each) / total_us),
        ]
        for each in groups[:limit]
    ]
    note = (
        f"Op time, backward included. Shares are of the ops that have a line. {part_note(limit, len(groups))}"
    )
    return Table("By source line", ["Line", "Calls", "Replay", "Original", "Share"], rows, 1, note.strip())


def difference_table(result: Result, by: str, limit: int) -> Table:
    title, subject = _DIFFERENCE_TITLES[by]
    groups = _notable(differences(result, by))[:limit]
    if by == "op":
        return _against_original(title, subject, groups, "", site_texts(result))
    return _against_original(title, subject, groups, _mean_note(result))


def phase_table(result: Result) -> Table:
    groups = differences(result, "phase") or costliest(result, "phase")
    groups.sort(key=lambda group: (_PHASES.index(group.name) if group.name in _PHASES else 3, group.clock))
    several = len({group.name for group in groups}) > 1
    title = "Op time by phase" + _title_suffix(groups)
    note = f"Ops are timed one by one, which takes longer than in a step. {_mean_note(result)}"
    return _against_original(title, "Phase", groups if several else [], note.strip())


def host_table(result: Result, limit: int) -> Table:
    """Differences in launch time on a GPU, where the other tables hold kernel time."""
    on_gpu = any(op.clock == op.original_clock == "device" for op in result.ops)
    groups = _notable(differences(result, "operator", host=True))[:limit] if on_gpu else []
    return _against_original("Differences in host time", "Operator", groups, _mean_note(result))


def critical_path_table(result: Result, limit: int) -> Table:
    rank = leading_rank(result)
    times: dict[str, list[float]] = defaultdict(list)
    for op in result.ops:
        if op.critical and op.rank == rank and op.original_us:
            times[op.name].append(op.original_us)
    ranked = sorted(times.items(), key=lambda item: -sum(item[1]))[:limit]
    time = units.durations(sum(calls) for _, calls in ranked)
    rows = [[name, f"{len(us):,}", time(sum(us))] for name, us in ranked]
    note = "The ops that the end of the original's step waited for." + _rank_note(result, rank)
    return Table("On the critical path", ["Operator", "Calls", "Original"], rows, 1, note)


def throughput_table(result: Result, limit: int) -> Table:
    found = throughput(result)
    rows = [
        [
            row.name,
            row.shapes,
            f"{row.calls:,}",
            units.rate(row.flops_per_s, "FLOP"),
            units.rate(row.original_flops_per_s, "FLOP"),
            units.rate(row.bytes_per_s, "B"),
            units.rate(row.original_bytes_per_s, "B"),
        ]
        for row in found[:limit]
    ]
    headers = [
        "Operator",
        "Shapes",
        "Calls",
        "Replay FLOP/s",
        "Original FLOP/s",
        "Replay B/s",
        "Original B/s",
    ]
    return Table("Achieved throughput", headers, rows, 2, part_note(limit, len(found)))


def collective_table(result: Result, limit: int) -> Table:
    groups: dict[tuple[str, int, int], list[CollectiveRow]] = defaultdict(list)
    for row in result.collectives:
        groups[row.kind, len(row.group), row.bytes].append(row)
    ranked = sorted(groups.values(), key=lambda rows: -sum(row.replay_us or row.bytes / 1e6 for row in rows))
    headers = ["Collective", "Ranks", "Size", "Calls", "Replay", "Exposed", "Replay alg", "Replay bus"]
    headers += ["Original", "Original alg", "Original bus", "Custom"]
    note = ""
    if any(row.replay_us or row.original_us for row in result.collectives):
        note += "Median latencies over the calls of all ranks; algorithm and bus bandwidths in GB/s. "
    if any(row.original_us for row in result.collectives):
        note += "The original's latency includes waiting for late ranks. "
    note += part_note(limit, len(ranked))
    cells = [_collective_cells(rows) for rows in ranked[:limit]]
    return Table("Collectives", headers, cells, 1, note.strip())


def rank_table(result: Result, limit: int) -> Table:
    medians = result.step.rank_median_ms or []
    exposed: dict[int, float] = defaultdict(float)
    for row in result.collectives:
        if row.exposed_us is not None:
            exposed[row.rank] += row.exposed_us
    ops = Counter(op.rank for op in result.ops)
    late = result.timeline.late_rank if result.timeline else None
    ranked = sorted(enumerate(medians), key=lambda item: (item[0] != late, exposed.get(item[0], 0.0)))[:limit]
    rows = [
        [rank_name(rank, late), f"{ops[rank]:,}", units.step_time(ms), units.duration(exposed.get(rank))]
        for rank, ms in ranked
    ]
    note = f"The rank that waits least is the one that the others wait for. {part_note(limit, len(medians))}"
    return Table("Ranks in the replay", ["Rank", "Ops", "Ops alone", "Exposed communication"], rows, 1, note)


def listings(result: Result, limit: int) -> list[Listing]:
    """Lists of where the replay departs from the recording: mismatches, skips, substitutions, breaks."""
    coverage, with_rank = result.coverage, result.trace.world_size > 1
    sites, first_rank = site_texts(result), result.ops[0].rank if result.ops else 0

    def place(rank: int, node: int | None) -> str:
        return place_of(rank, node, with_rank) + sites.get((rank, node), "")

    timed = ((op.rank, op.node, op.name, op.original_us, op.original_clock) for op in result.ops)
    skipped = cause_lines(
        ((s.name, s.reason, 1, place(s.rank, s.node)) for s in lost_ops(result)),
        skipped_shares(coverage.skipped, timed),
    )
    substituted = cause_lines((s.name, f"ran as {s.by}", 1, "") for s in coverage.substitutions)
    broken = cause_lines(
        (b["name"], b["reason"], 1, f"node {b['node']}{sites.get((first_rank, b['node']), '')}")
        for b in result.plan.get("breaks", ())
    )
    mismatches = [
        f"{m.name} ({place(m.rank, m.node) or 'whole step'}): {m.what} was {m.recorded}, "
        f"replayed as {m.replayed}"
        for m in (result.verification.mismatches if result.verification else ())
    ]
    return [
        Listing("Mismatches", first_lines(mismatches, limit), "bad"),
        Listing("Did not run", first_lines(skipped, limit), "warning"),
        Listing("Substituted", first_lines(substituted, limit)),
        Listing("Breaks", first_lines(broken, limit)),
    ]


def _notable(groups: list[OpGroup]) -> list[OpGroup]:
    """Without those that agree, which would fill the table of a replay that matches."""
    return [
        group
        for group in groups
        if abs(group.delta_us) >= max(_LEAST_DIFFERENCE_US, _LEAST_DIFFERENCE * (group.original_us or 0.0))
    ]


def _against_original(
    title: str,
    subject: str,
    groups: list[OpGroup],
    note: str,
    sites: Mapping[tuple[int, int | None], str] = {},
) -> Table:
    time = units.durations(value for group in groups for value in (group.replay_us, group.original_us))
    clocks = {group.clock for group in groups}
    with_rank = any(group.rank for group in groups)
    rows = []
    for group in groups:
        paired = group.replay_us is not None and group.original_us is not None
        rows.append(
            [
                group.name,
                group.shapes,
                ""
                if group.node is None
                else place_of(group.rank or 0, group.node, with_rank)
                + sites.get((group.rank or 0, group.node), ""),
                group.clock if len(clocks) > 1 else "",
                f"{group.calls:,}" if group.node is None else "",
                time(group.replay_us),
                time(group.original_us),
                time(group.delta_us if paired else None, signed=True),
                units.change(group.delta_us / group.original_us if paired and group.original_us else None),
            ]
        )
    if len(clocks) == 1 and clocks != {"host"}:
        note = f"{_CLOCK_NOTES.get(clocks.pop(), '')} {note}".strip()
    headers = [subject, "Shapes", "Where", "Clock", "Calls", "Replay", "Original", "Difference", "Change"]
    return Table(title, headers, rows, 4, note)


def _collective_cells(rows: list[CollectiveRow]) -> list[str]:
    def median_of(name: str) -> float | None:
        return median_of_known(getattr(row, name) for row in rows)

    def bandwidth(name: str) -> str:
        return units.MISSING if (value := median_of(name)) is None else units.figure(value)

    first = rows[0]
    wrong = any(row.custom_matches is False for row in rows)
    return [
        first.kind,
        f"{len(first.group):,}",
        units.size(first.bytes),
        f"{len(rows):,}",
        units.duration(median_of("replay_us")),
        units.duration(median_of("exposed_us")),
        bandwidth("algbw_gbps"),
        bandwidth("busbw_gbps"),
        units.duration(median_of("original_us")),
        bandwidth("original_algbw_gbps"),
        bandwidth("original_busbw_gbps"),
        units.duration(median_of("custom_us")) + (" WRONG VALUES" if wrong else ""),
    ]


def cause_lines(
    entries: Iterable[tuple[str, str, int, str]], shares: Mapping[tuple[str, str], float] = {}
) -> list[str]:
    """From (op name, cause, count, place), a line for each name and cause, by share and then count."""
    counts: Counter[tuple[str, str]] = Counter()
    first_places: dict[tuple[str, str], str] = {}
    for name, cause, count, place in entries:
        counts[name, cause] += count
        first_places.setdefault((name, cause), place)
    lines = []
    for (name, cause), count in sorted(counts.most_common(), key=lambda item: -shares.get(item[0], 0.0)):
        ops = units.counted(count, "op")
        if share := shares.get((name, cause)):
            ops += f", {units.percent(share)} of the op time"
        if place := first_places[name, cause]:
            ops += f", first at {place}" if count > 1 else f", at {place}"
        lines.append(f"{name} ({ops}): {cause}")
    return lines


def place_of(rank: int, node: int | None, with_rank: bool) -> str:
    parts = [f"rank {rank}"] if with_rank else []
    if node is not None:
        parts.append(f"node {node}")
    return " ".join(parts)


def _title_suffix(groups: list[OpGroup]) -> str:
    return ", in the original" if all(group.replay_us is None for group in groups) else ""


def _cost(group: OpGroup) -> float:
    return (group.original_us if group.replay_us is None else group.replay_us) or 0.0


def _replay_clock(group: OpGroup) -> str:
    """The first clock of a label such as "host against device"."""
    return group.clock.split()[0]


def _mean_note(result: Result) -> str:
    several = bool(result.ops) and result.ops[0].rank != result.ops[-1].rank
    return "Times are the mean over ranks; calls are counted on all of them." if several else ""


def _rank_note(result: Result, rank: int) -> str:
    return f" Rank {rank}." if result.step.rank_median_ms else ""


def kernel_table(title: str, kernels: Sequence[KernelRow], limit: int, total_us: float) -> Table:
    """The kernels of the rank where they took longest. Shares are of `total_us`."""
    by_rank = {kernel.rank: 0.0 for kernel in kernels}
    for kernel in kernels:
        by_rank[kernel.rank] += kernel.original_us
    rank = max(by_rank, key=by_rank.__getitem__, default=0)
    own = [kernel for kernel in kernels if kernel.rank == rank]
    time = units.durations(kernel.original_us for kernel in own)
    rows = [
        [
            kernel.name,
            kernel.launched_by or "no operator",
            f"{kernel.count:,}",
            time(kernel.original_us),
            units.percent(min(kernel.original_us / total_us, 1.0) if total_us else None),
            units.rate(kernel.flops_per_s, "FLOP"),
            units.rate(kernel.bytes_per_s, "B"),
        ]
        for kernel in own[:limit]
    ]
    note = part_note(limit, len(own)) + (f" Rank {rank}." if len(by_rank) > 1 else "")
    headers = ["Kernel", "Launched by", "Calls", "Original", "Share", "Achieved", "Traffic"]
    return Table(title, headers, rows, 2, note.strip(), width=_NAME_WIDTH)
