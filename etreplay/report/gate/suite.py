"""The reports on a gate's outcome: one pair of results, or a suite of them."""

from collections.abc import Sequence

from etreplay.analysis.gate.by_time import Comparison
from etreplay.analysis.gate.by_work import FIGURE_TITLES
from etreplay.analysis.gate.suite import Pair, Suite
from etreplay.analysis.stats import threshold_text
from etreplay.core.notice import Notice
from etreplay.report.document import Document, Listing, Section, Table, first_lines, part_note
from etreplay.report.gate.by_time import comparison_document, interval_text
from etreplay.report.gate.by_work import figure_change, figure_heading, work_document
from etreplay.report.gate.verdicts import TONES, setting_text, verdict_label
from etreplay.report.units import change, counted, step_time

Outcome = Pair | Suite

_SUITE_ROWS = 100
_DETAILED_RESULTS = 5


def pairs_of(outcome: Outcome) -> Sequence[Pair]:
    return outcome.results if isinstance(outcome, Suite) else [outcome]


def pair_document(pair: Pair) -> Document:
    return comparison_document(pair) if isinstance(pair, Comparison) else work_document(pair)


def outcome_documents(outcome: Outcome) -> list[Document]:
    """The reports to show: one for a pair, or a suite's overview and the results that need a look."""
    if not isinstance(outcome, Suite):
        return [pair_document(outcome)]
    notable = [result for result in outcome.results if result.verdict != "unchanged"][:_DETAILED_RESULTS]
    return [_suite_document(outcome, notable), *map(pair_document, notable)]


def _suite_document(suite: Suite, notable: list[Pair]) -> Document:
    verdicts, first = [result.verdict for result in suite.results], suite.results[0]
    tally = [f"{verdicts.count(verdict):,} {verdict}" for verdict in dict.fromkeys(verdicts)]
    if suite.failures:
        tally.append(f"{len(suite.failures):,} missing")
    rows = [
        [
            result.name,
            ", ".join([result.verdict, *dict.fromkeys(failure.code for failure in result.failures)]),
            *_figures(result).values(),
        ]
        for result in suite.results[:_SUITE_ROWS]
    ]
    headers = ["Result", "Verdict", *_figures(first)]
    brief = [result for result in suite.results if not any(result is other for other in notable)]
    differences = dict.fromkeys(
        f"{row.name}: {setting_text(row.base)} to {setting_text(row.new)}"
        for result in brief
        for row in result.differences
    )
    unseen = [line for result in brief if not isinstance(result, Comparison) for line in result.unseen]
    sections: list[Section] = [
        Table("Results", headers, rows, 2, part_note(_SUITE_ROWS, len(suite.results))),
        Listing("Fails the gate", first_lines([failure.message for failure in suite.failures], 20), "bad"),
        Listing("Differences in set-up", first_lines(list(differences), 20)),
        Listing("This gate cannot see", [] if notable else first_lines(list(dict.fromkeys(unseen)), 6)),
    ]
    warnings = [Notice(w.code, f"{result.name}: {w.message}") for result in brief for w in result.warnings]
    method = "intervals are widened for the suite's size" if first.by == "time" else "judged by work"
    subject = f"threshold {threshold_text(first.gate.threshold)}; {method}"
    results = counted(len(verdicts) + len(suite.failures), "result")
    headline = f"{verdict_label(suite.verdict)}: a suite of {results} ({', '.join(tally)})"
    return Document(headline, subject, TONES[suite.verdict], [], sections, [*suite.warnings, *warnings])


def _figures(pair: Pair) -> dict[str, str]:
    """Its cells in a suite's table, by their headers."""
    if not isinstance(pair, Comparison):
        return {
            figure_heading(name): figure_change(pair.work[name]) if name in pair.work else "-"
            for name in FIGURE_TITLES
        }
    return {
        "Base": step_time(pair.base.step_ms),
        "New": step_time(pair.new.step_ms),
        "Change": change(pair.change),
        "Interval": interval_text(pair),
        "Memory": change(pair.memory_change),
        "Work": "" if not pair.work else "the same" if pair.same_work else "changed",
    }
