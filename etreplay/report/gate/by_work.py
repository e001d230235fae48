"""The report of the gate by work, and the table of its figures that the gates by time show too."""

from collections.abc import Callable

from etreplay.analysis.diff.work import OLDER_TENSORS, Cause, Figure, FigureName
from etreplay.analysis.gate.by_work import FIGURE_TITLES, WorkComparison
from etreplay.analysis.stats import threshold_text
from etreplay.core.recorded import describe_site
from etreplay.report import units
from etreplay.report.document import Document, Listing, Section, Table
from etreplay.report.gate.verdicts import TONES, failure_phrases, setup_table, verdict_label

_CAUSE_ROWS, _LESSER_ROWS = 6, 3
_MEMORY_LABELS = {"kept": " (kept after each step)"}  # The other rows are what is alive at the peak.


def work_document(comparison: WorkComparison) -> Document:
    gate, figures, leading = comparison.gate, comparison.work, comparison.leading
    sections: list[Section] = []
    if leading:
        sections += [
            _cause_table("Operator", leading, comparison.ops, _CAUSE_ROWS),
            _cause_table("Module", leading, comparison.modules, _CAUSE_ROWS),
        ]
    sections.append(work_table(figures))
    sections += [
        _cause_table("Operator", name, figures[name].ops, _LESSER_ROWS) for name in comparison.risen[1:]
    ]
    sections += [
        Listing("Fails the gate", [failure.message for failure in comparison.failures], "bad"),
        setup_table(comparison.differences),
        Listing("This gate cannot see", comparison.unseen),
    ]
    subject = (
        f"judged by work, with no clock; threshold {threshold_text(gate.threshold)}, "
        f"for memory {threshold_text(gate.memory_threshold)}"
    )
    headline = f"{verdict_label(comparison.verdict)}: {comparison.name} {_finding(comparison)}"
    facts = [("Cause", _cause(comparison)), ("Batches", comparison.batches)]
    return Document(headline, subject, TONES[comparison.verdict], facts, sections, comparison.warnings)


def work_table(figures: dict[FigureName, Figure]) -> Table:
    with_rank = any(figure.rank for figure in figures.values())
    rows = [
        [
            figure_heading(name),
            str(figure.rank) if with_rank else "",
            _formatter(name)(figure.base),
            _formatter(name)(figure.new),
            "the same" if figure.base == figure.new else figure_change(figure),
        ]
        for name in FIGURE_TITLES
        if (figure := figures.get(name))
    ]
    note = "Each is that of the rank where it rose most." if with_rank else ""
    return Table("Work in one step", ["Figure", "Rank", "Base", "New", "Change"], rows, 1, note)


def figure_heading(name: FigureName) -> str:
    title = FIGURE_TITLES[name]
    return title[0].upper() + title[1:]  # `capitalize` would spoil "FLOPs".


def figure_change(figure: Figure) -> str:
    return "up from none" if figure.change is None else units.change(figure.change)


def _formatter(name: FigureName) -> Callable[[float], str]:
    return (
        units.flop_count
        if name == "flops"
        else units.byte_count
        if name.endswith("bytes")
        else "{:,.10g}".format
    )


def _finding(comparison: WorkComparison) -> str:
    figures, leading = comparison.work, comparison.leading
    named = comparison.risen or ([leading] if leading else [])
    changes = ", ".join(f"{FIGURE_TITLES[name]} {figure_change(figures[name])}" for name in named)
    if comparison.failures:
        return " and ".join(failure_phrases(comparison.failures)) + (
            f" ({changes})" if comparison.risen else ""
        )
    if comparison.verdict == "inconclusive":
        return "shows no rise, but not all of its work could be compared"
    if comparison.verdict == "improvement":
        return f"{'uses less memory' if leading == 'peak_bytes' else 'does less work'} ({changes})"
    if leading:
        return f"is within the thresholds ({changes})"
    return "is the same work" if comparison.same_work else "does as much work as before, with other ops"


def _cause(comparison: WorkComparison) -> str:
    if not (comparison.leading and comparison.ops) or comparison.verdict in ("unchanged", "inconclusive"):
        return ""
    first = comparison.ops[0]
    what = f"{first.name}{describe_site(first.module or None, first.source or None)}"
    if first.name == OLDER_TENSORS:
        return what
    if comparison.leading == "peak_bytes":
        return f"the result of {what}" + (", which now outlives the step" if first.status == "kept" else "")
    return f"{what}, {first.status}" + (f": {first.shapes}" if first.shapes else "")


def _cause_table(subject: str, name: FigureName, causes: list[Cause], limit: int) -> Table:
    show = _formatter(name)
    rows = [
        [
            cause.name
            + (_MEMORY_LABELS.get(cause.status, "") if name == "peak_bytes" else f" ({cause.status})"),
            "" if subject == "Module" else cause.module,
            cause.source,
            cause.shapes,
            "" if name in ("ops", "host_syncs", "peak_bytes") else _calls(cause),
            ("+" if cause.delta > 0 else "-") + show(abs(cause.delta)),
        ]
        for cause in causes[:limit]
    ]
    title = f"{'Modules' if subject == 'Module' else 'Ops'} behind the change in {FIGURE_TITLES[name]}"
    headers = [subject, "Module", "Source", "Input shapes", "Calls", "Difference"]
    return Table(title, headers, rows, 4, f"The first {limit}." if causes[limit:] else "")


def _calls(cause: Cause) -> str:
    counts = [f"{count:,}" for count in (cause.base_calls, cause.new_calls) if count]
    return " to ".join(dict.fromkeys(counts))
