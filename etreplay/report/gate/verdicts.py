"""What the reports of both gates share: the verdict's word and colour, and the differences in set-up."""

from etreplay.analysis.gate.comparability import SetupDifference
from etreplay.core.notice import Notice
from etreplay.report.document import Table, Tone, part_note

TONES: dict[str, Tone] = {
    "regression": "bad",
    "inconclusive": "warning",
    "improvement": "good",
    "unchanged": "good",
}
_FAILURES = {
    "memory": "uses more memory",
    "more_work": "does more work",
    "more_host_work": "does more work on the host",
    "lost_coverage": "lost coverage",
    "salvaged": "rests on a salvaged trace",
    "mismatch": "failed verification",
}
_SETUP_ROWS = 30


def verdict_label(verdict: str) -> str:
    return verdict.capitalize() if TONES[verdict] == "good" else verdict.upper()


def failure_phrases(failures: list[Notice]) -> list[str]:
    return list(dict.fromkeys(_FAILURES.get(failure.code, failure.code) for failure in failures))


def setup_table(differences: list[SetupDifference]) -> Table:
    rows = [[row.name, setting_text(row.base), setting_text(row.new)] for row in differences[:_SETUP_ROWS]]
    return Table(
        "Differences in set-up", ["What", "Base", "New"], rows, 3, part_note(len(rows), len(differences))
    )


def setting_text(value: object) -> str:
    return "not set" if value is None else str(value)
