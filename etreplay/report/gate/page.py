"""The page of a gate's outcome."""

from etreplay.analysis.gate.by_time import Comparison
from etreplay.report.charts.model import Bar, Chart, Lane, Lanes
from etreplay.report.gate.causes import PART_TITLES
from etreplay.report.gate.suite import Outcome, outcome_documents, pairs_of
from etreplay.report.page import Page
from etreplay.report.units import change, durations

_CHARTED_RESULTS = 40


def outcome_page(outcome: Outcome) -> Page:
    first, *others = outcome_documents(outcome)
    timed = [pair for pair in pairs_of(outcome) if isinstance(pair, Comparison)][:_CHARTED_RESULTS]
    charts: list[Chart] = [_changes_chart(timed)] if timed else []
    if any(each.title == "Parts of the change" for each in first.sections):
        charts.append(_parts_chart(timed[0]))
    return Page(first, charts, {"Results that need a look": [*others]})


def _changes_chart(results: list[Comparison]) -> Lanes:
    lanes = [
        Lane(each.name, [Bar(*each.interval, each.time_verdict, change(each.change))], estimate=each.change)
        for each in results
    ]
    threshold = results[0].gate.threshold
    title = "Change in step time, with its interval and the threshold"
    return Lanes(title, lanes, unit="share", rules=[-threshold, threshold])


def _parts_chart(comparison: Comparison) -> Lanes:
    time, lanes = durations(part.critical_us for part in comparison.parts.values()), []
    for name, part in comparison.parts.items():
        if time(abs(time_us := part.critical_us)) != time(0.0):
            group, details = "slower" if time_us > 0 else "faster", (time(part.total_us, signed=True),)
            bar = Bar(min(time_us, 0.0), max(time_us, 0.0), group, time(time_us, signed=True), details)
            lanes.append(Lane(PART_TITLES[name], [bar]))
    return Lanes("What each part added to the step", lanes, ["With what other work hid"])
