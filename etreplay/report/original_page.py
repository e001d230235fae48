"""The page of a trace that was not replayed: what `inspect` found, or only what its timeline shows."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from etreplay.analysis.breakdown.modules import folded_name, without_numbers
from etreplay.report.charts.parts import ranks_chart, steps_chart
from etreplay.report.charts.roofline import inspection_rooflines
from etreplay.report.charts.timeline import shown_ranks, timeline_chart
from etreplay.report.document import Document, Table, part_note
from etreplay.report.explanation import explanation_document
from etreplay.report.inspection import inspection_document, leading_inspected
from etreplay.report.page import Page
from etreplay.report.units import durations, percent
from etreplay.results.explanation import Activity, Explanation, JobFindings, SpanRow, leading
from etreplay.results.inspection import Inspection

_ROWS = 20
# The chapter for each of the document's sections. The others stay on the first screen.
_CHAPTERS = {
    "Ranks": ("Where each rank's step went, in the original", "Ranks", "Collectives"),
    "Coverage": ("Obstacles", "Kernels that would not run", "Substitutions"),
    "Kernels": ("Costliest operators", "Costliest kernels", "Op mix"),
}


def inspection_page(inspection: Inspection) -> Page:
    activities, shown = (
        [rank.activity for rank in inspection.ranks if rank.activity],
        leading_inspected(inspection),
    )
    page = _page(inspection_document(inspection), inspection, activities, shown.activity)
    page.chapters["Kernels"][:0] = inspection_rooflines(shown)
    return page


def explanation_page(found: Explanation) -> Page:
    return _page(explanation_document(found), found, found.activities, leading(found))


def _page(
    document: Document, findings: JobFindings, activities: list[Activity], shown: Activity | None
) -> Page:
    tables = {
        name: [each for each in document.sections if each.title in own] for name, own in _CHAPTERS.items()
    }
    rest = [each for each in document.sections if not any(each in own for own in tables.values())]
    rows = (
        [row for row in findings.spans.rows() if row.rank == shown.rank] if findings.spans and shown else []
    )
    work = [row for row in rows if row.kind == ("kernel" if shown and shown.on_gpu else "op")]
    paths = sorted(dict.fromkeys(row.module for row in work), key=without_numbers)
    modules = {kind: folded_name(list(own)) for kind, own in groupby(paths, without_numbers)}
    return Page(
        replace(document, sections=rest),
        [steps_chart(shown, {})],
        {
            "Ranks": [ranks_chart(activities, findings.late_rank), *tables["Ranks"]],
            "Timeline": [timeline_chart(findings, {}, shown_ranks(findings, []))],
            "Time": [
                _by_place(work, lambda row: modules[without_numbers(row.module)], "Module"),
                _by_place(work, lambda row: row.source, "Source line"),
            ],
            "Kernels": [*tables["Kernels"]],
            "Coverage": [*tables["Coverage"]],
        },
    )


def _by_place(work: list[SpanRow], place_of: Callable[[SpanRow], str], title: str) -> Table:
    times_us: dict[str, list[float]] = defaultdict(list)
    for row in work:
        times_us[place_of(row)].append(row.end_us - row.start_us)
    total_us = sum(map(sum, times_us.values())) or 1.0
    ranked = sorted(
        ((place, own) for place, own in times_us.items() if place), key=lambda item: -sum(item[1])
    )
    time = durations(sum(own) for _, own in ranked)
    rows = [
        [place, f"{len(own):,}", time(sum(own)), percent(sum(own) / total_us)]
        for place, own in ranked[:_ROWS]
    ]
    return Table(
        f"By {title.lower()}", [title, "Calls", "Original", "Share"], rows, 1, part_note(_ROWS, len(ranked))
    )
