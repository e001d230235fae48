"""What a report says of steps that differ, and of a step that generates tokens."""

from etreplay.core.text import first_few
from etreplay.report import units
from etreplay.report.document import Table, part_note
from etreplay.results.model import Result


def kinds_table(result: Result, limit: int) -> Table:
    kinds = sorted(result.kinds, key=lambda kind: (-(kind.replay_ms or 0.0) * len(kind.steps), -kind.flops))
    time = units.durations(ms and ms * 1e3 for kind in kinds for ms in (kind.replay_ms, kind.original_ms))
    rows = [
        [
            first_few(list(map(str, kind.steps)), 4),
            f"{kind.ops:,}",
            units.flop_count(kind.flops) if kind.flops else units.MISSING,
            *(time(ms and ms * 1e3) for ms in (kind.replay_ms, kind.original_ms)),
            units.size(kind.peak_bytes),
        ]
        for kind in kinds[:limit]
    ]
    headers = ["Steps", "Ops", "Arithmetic", "Replay", "Original", "Memory"]
    note = f"{part_note(limit, len(kinds))} Elsewhere, times are for the mean step, and counts for all steps."
    return Table("Kinds of step", headers, rows, 1, note.strip())


def generation_facts(result: Result) -> list[tuple[str, str]]:
    if not (found := result.generation):
        return []
    further = f"Next {found.tokens - 1:.3g}, each"
    parts = (
        ("First token", found.first_ms, found.original_first_ms),
        (further, found.next_ms, found.original_next_ms),
    )
    return [
        (f"  {label}", _beside_original(replay_ms, original_ms)) for label, replay_ms, original_ms in parts
    ]


def _beside_original(replay_ms: float | None, original_ms: float | None) -> str:
    texts = [units.step_time(replay_ms)] if replay_ms else []
    return "; ".join(texts + [f"{units.step_time(original_ms)} in the original"] * bool(original_ms))
