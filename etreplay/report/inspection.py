"""What `etreplay inspect` shows."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from etreplay.core.recorded import describe_site
from etreplay.core.text import steps_text
from etreplay.report.document import Document, Listing, Section, Table, Tone, first_lines, part_note
from etreplay.report.explanation import (
    activity_facts,
    describe_bound,
    describe_host_work,
    describe_late_rank,
    describe_what_if,
    ranks_table,
    savings_table,
)
from etreplay.report.replay.facts import describe_original, origin_words
from etreplay.report.replay.memory import describe_peak
from etreplay.report.replay.sections import cause_lines, kernel_table, place_of
from etreplay.report.units import counted, durations, percent, rate, size, step_time
from etreplay.results.inspection import Inspection, OpCost, RankInspection
from etreplay.results.model import KernelRow, Memory

_MIX_ROWS = 12
_COST_ROWS = 8
_RANK_ROWS = 16
_TEXT_WIDTH = 60


def inspection_document(inspection: Inspection) -> Document:
    ranks = inspection.ranks
    shown, shares = leading_inspected(inspection), defaultdict[tuple[str, str], float](float)
    for each in (each for rank in ranks for each in rank.obstacles):
        shares[each.name, each.reason] += (each.share or 0.0) / len(ranks)
    substituted = cause_lines(
        (s.name, f"will run as {s.by}", s.count, "") for r in ranks for s in r.substitutions
    )
    obstacles = cause_lines(
        (
            (
                o.name,
                o.reason,
                o.count,
                place_of(rank.rank, o.node, with_rank=len(ranks) > 1) + describe_site(o.module, o.source),
            )
            for rank in ranks
            for o in rank.obstacles
        ),
        shares,
    )
    sections: list[Section] = [
        *([] if inspection.what_if else [savings_table(inspection)]),
        ranks_table([rank.activity for rank in ranks if rank.activity], inspection.late_rank, _RANK_ROWS),
        _rank_table(ranks),
        _cost_table(shown, with_rank=len(ranks) > 1)
        if shown.op_costs
        else _mix_table("Op mix", "Operator", (rank.op_mix for rank in ranks)),
        kernel_table("Costliest kernels", shown.kernels, _COST_ROWS, _total_us(shown.kernels)),
        _mix_table("Collectives", "Kind", (rank.collective_mix for rank in ranks)),
        Listing("Substitutions", first_lines(substituted, _MIX_ROWS)),
        Listing("Obstacles", obstacles, "warning"),  # All of them, so that one round of fixes is enough.
        kernel_table(
            "Kernels that would not run", shown.skipped_kernels, _COST_ROWS, _total_us(shown.kernels)
        ),
        Listing("Problems", inspection.problems, "bad"),
    ]
    kind = "a Kineto profile" if inspection.schema == "kineto" else f"schema {inspection.schema}"
    parts = [*([kind] if inspection.schema else []), *origin_words(inspection)]
    if inspection.world_size > 1:
        parts.append(f"{len(ranks):,} of {inspection.world_size:,} ranks")
    headline, tone = _headline(inspection)
    return Document(
        headline, ", ".join(parts), tone, _facts(inspection, shown), sections, inspection.warnings
    )


def leading_inspected(inspection: Inspection) -> RankInspection:
    """The late rank, or else that with the longest step."""
    return max(
        inspection.ranks,
        key=lambda each: (each.rank == inspection.late_rank, each.original.step_ms or 0),
        default=RankInspection(0),
    )


def _headline(inspection: Inspection) -> tuple[str, Tone]:
    ops = sum(rank.ops for rank in inspection.ranks)
    blocked = sum(obstacle.count for rank in inspection.ranks for obstacle in rank.obstacles)
    if inspection.problems:
        problems = counted(len(inspection.problems), "problem")
        return f"{inspection.name} cannot be replayed as it is: {problems}", "bad"
    if blocked:
        text = f"{inspection.name}: {blocked:,} of {counted(ops, 'op')} would be skipped"
        if skipped_us := sum(_total_us(rank.skipped_kernels) for rank in inspection.ranks):
            share = skipped_us / sum(_total_us(rank.kernels) for rank in inspection.ranks)
            text += f", with {percent(min(share, 1))} of the GPU's work"
        return text, "warning"
    if not ops:
        return f"{inspection.name} has no op to replay", "warning"
    return f"{inspection.name}: nothing stands in the way of replaying its {counted(ops, 'op')}", "good"


def _facts(inspection: Inspection, shown: RankInspection) -> list[tuple[str, str]]:
    if not (ranks := inspection.ranks):
        return []
    fullest = max(ranks, key=lambda rank: rank.estimated_peak_bytes or 0)
    is_lower_bound = fullest.lower_bound and not inspection.inferred_dataflow
    memory = Memory(None, fullest.estimated_peak_bytes, fullest.input_bytes, is_lower_bound)
    contents = [
        counted(sum(rank.nodes for rank in ranks), "node"),
        f"{counted(sum(rank.ops for rank in ranks), 'op')} to replay",
        counted(sum(rank.collectives for rank in ranks), "collective"),
    ]
    devices = sorted(
        {device for rank in ranks for device in rank.devices}, key=lambda name: (len(name), name)
    )
    return [
        ("Contents", ", ".join(contents)),
        ("Steps", _steps(ranks[0])),
        ("Devices", ", ".join(first_lines(devices, _RANK_ROWS))),
        ("Peak memory", describe_peak(memory, fullest.original, len(ranks) > 1)),
        ("Original", describe_original(shown.original)),
        *_timeline_facts(inspection, shown),
    ]


def _timeline_facts(inspection: Inspection, rank: RankInspection) -> list[tuple[str, str]]:
    if not (activity := rank.activity):
        return []
    bound = describe_bound(activity).replace(":", "-bound:", bool(activity.bound))
    if longest := describe_host_work(activity):
        bound += f"; {longest}"
    elif activity.bound == "host":
        observed = rank.original.op_source == "kineto+observer"
        bound += f"; the {'trace observer' if observed else 'profiler'} adds to that"
    return [
        *activity_facts(activity, inspection, f"Rank {rank.rank}'s" if len(inspection.ranks) > 1 else ""),
        ("Bound", bound),
        ("Late rank", describe_late_rank(inspection)),
        ("What if", describe_what_if(inspection.what_if) if inspection.what_if else ""),
    ]


def _total_us(rows: Iterable[KernelRow | OpCost]) -> float:
    return sum(row.original_us for row in rows)


def _cost_table(rank: RankInspection, with_rank: bool) -> Table:
    shown, total_us = rank.op_costs[:_COST_ROWS], _total_us(rank.op_costs)
    time = durations(cost.original_us for cost in shown)
    rows = [
        [
            cost.name,
            cost.shapes,
            f"{cost.count:,}",
            time(cost.original_us),
            percent(cost.original_us / total_us),
            rate(cost.flops_per_s, "FLOP"),
            rate(cost.bytes_per_s, "B"),
        ]
        for cost in shown
    ]
    note = part_note(len(shown), len(rank.op_costs)) + (f" Rank {rank.rank}." if with_rank else "")
    headers = ["Operator", "Shapes", "Calls", "Original", "Share", "Achieved", "Traffic"]
    return Table("Costliest operators", headers, rows, 2, note.strip(), width=_TEXT_WIDTH)


def _steps(rank: RankInspection) -> str:
    if not rank.steps:
        return "none marked"
    numbers = ", ".join(first_lines([str(step) for step in rank.steps], 10))
    text = f"{len(rank.steps):,}, numbered {numbers}"
    if rank.chosen:
        text += f"; they differ, so {steps_text(rank.chosen)} are chosen, and the counts are of all those"
    elif len(rank.steps) > 1 and rank.step is not None:
        text += f"; step {rank.step} is chosen, and --step picks another"
    return text


def _rank_table(ranks: list[RankInspection]) -> Table:
    rows = [
        [
            str(rank.rank),
            f"{rank.nodes:,}",
            f"{rank.ops:,}",
            f"{rank.collectives:,}",
            f"{sum(obstacle.count for obstacle in rank.obstacles):,}",
            size(rank.estimated_peak_bytes),
            step_time(rank.original.step_ms),
            percent(rank.original.linked),
        ]
        for rank in ranks[:_RANK_ROWS]
        if len(ranks) > 1
    ]
    headers = ["Rank", "Nodes", "Ops", "Collectives", "Skipped", "Peak memory", "Original", "Linked"]
    return Table("Ranks", headers, rows, 1, part_note(_RANK_ROWS, len(ranks)))


def _mix_table(title: str, subject: str, mixes: Iterable[dict[str, int]]) -> Table:
    mix: Counter[str] = Counter()
    for part in mixes:
        mix.update(part)
    total = mix.total() or 1
    rows = [[name, f"{count:,}", percent(count / total)] for name, count in mix.most_common(_MIX_ROWS)]
    return Table(title, [subject, "Calls", "Share of calls"], rows, 1, part_note(_MIX_ROWS, len(mix)))
