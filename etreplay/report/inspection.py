"""What `etreplay inspect` shows."""

from collections import Counter
from collections.abc import Iterable

from etreplay.report.document import Document, Listing, Section, Table, Tone, first_lines, part_note
from etreplay.report.memory import describe_peak
from etreplay.report.sections import cause_lines, place_of
from etreplay.report.summary import describe_original
from etreplay.report.units import counted, percent, size, step_time
from etreplay.results.inspection import Inspection, RankInspection
from etreplay.results.model import Memory

_MIX_ROWS = 12
_RANK_ROWS = 16


def inspection_document(inspection: Inspection) -> Document:
    ranks = inspection.ranks
    substituted = cause_lines(
        (s.name, f"will run as {s.by}", s.count, "") for r in ranks for s in r.substitutions
    )
    obstacles = cause_lines(
        (o.name, o.reason, o.count, place_of(rank.rank, o.node, with_rank=len(ranks) > 1))
        for rank in ranks
        for o in rank.obstacles
    )
    sections: list[Section] = [
        _rank_table(ranks),
        _mix_table("Op mix", "Operator", (rank.op_mix for rank in ranks)),
        _mix_table("Collectives", "Kind", (rank.collective_mix for rank in ranks)),
        Listing("Substitutions", first_lines(substituted, _MIX_ROWS)),
        Listing("Obstacles", obstacles, "warning"),  # All of them, so that one round of fixes is enough.
        Listing("Problems", inspection.problems, "bad"),
    ]
    parts = []
    if inspection.schema:
        parts.append(f"schema {inspection.schema}")
    if inspection.world_size > 1:
        parts.append(f"{len(ranks):,} of {inspection.world_size:,} ranks")
    headline, tone = _headline(inspection)
    return Document(headline, ", ".join(parts), tone, _facts(ranks), sections, inspection.warnings)


def _headline(inspection: Inspection) -> tuple[str, Tone]:
    ops = sum(rank.ops for rank in inspection.ranks)
    blocked = sum(obstacle.count for rank in inspection.ranks for obstacle in rank.obstacles)
    if inspection.problems:
        problems = counted(len(inspection.problems), "problem")
        return f"{inspection.name} cannot be replayed as it is: {problems}", "bad"
    if blocked:
        return f"{inspection.name}: {blocked:,} of {counted(ops, 'op')} would be skipped", "warning"
    if not ops:
        return f"{inspection.name} has no op to replay", "warning"
    return f"{inspection.name}: nothing stands in the way of replaying its {counted(ops, 'op')}", "good"


def _facts(ranks: list[RankInspection]) -> list[tuple[str, str]]:
    if not ranks:
        return []
    fullest = max(ranks, key=lambda rank: rank.estimated_peak_bytes or 0)
    slowest = max(ranks, key=lambda rank: rank.original.step_ms or 0)
    memory = Memory(
        None, fullest.estimated_peak_bytes, fullest.input_bytes, fullest.original.peak_bytes is None
    )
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
        ("Memory", describe_peak(memory, fullest.original, len(ranks) > 1)),
        ("Original", describe_original(slowest.original)),
    ]


def _steps(rank: RankInspection) -> str:
    if not rank.steps:
        return "none marked"
    numbers = ", ".join(first_lines([str(step) for step in rank.steps], 10))
    text = f"{len(rank.steps):,}, numbered {numbers}"
    if len(rank.steps) > 1 and rank.step is not None:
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
    return Table(title, [subject, "Calls", "Share"], rows, 1, part_note(_MIX_ROWS, len(mix)))
