"""The pages of a replay, and of several modes."""

from collections.abc import Sequence
from dataclasses import replace

from etreplay.analysis.breakdown.parts import leading_rank, step_parts
from etreplay.core.collector import collector_paused
from etreplay.report.calls import mode_of
from etreplay.report.charts.flame import flame_graph
from etreplay.report.charts.model import Lanes
from etreplay.report.charts.ops import memory_chart, ops_grid, scatter_chart
from etreplay.report.charts.parts import ranks_chart, steps_chart
from etreplay.report.charts.roofline import result_rooflines
from etreplay.report.charts.timeline import shown_ranks, timeline_chart
from etreplay.report.page import Block, Facts, Page
from etreplay.report.replay.facts import all_facts
from etreplay.report.replay.modes import modes_chart, modes_document
from etreplay.report.replay.summary import brief_document, chapters, full_document, summary_document
from etreplay.results.explanation import leading
from etreplay.results.model import Result, is_operator_benchmark


@collector_paused()
def result_page(result: Result, command: str = "") -> Page:
    """`command` is the one to try next."""
    if is_operator_benchmark(result):  # It has no step to draw.
        return Page(full_document(result))
    parts, rank, ranks = step_parts(result), leading_rank(result), _ranks(result)
    document, tables = summary_document(result, parts), chapters(result, parts, command)
    facts = [each for each in all_facts(result, parts) if each[1] and each not in document.facts]
    settings = {**result.environment, **result.settings, "digest": result.trace.digest}
    return Page(
        document,
        [steps_chart(leading(result.timeline), {"replay": parts})],
        {
            "Ranks": [_ranks_chart(result), *tables["Communication"]],
            "Timeline": [timeline_chart(result.timeline, {"replay": result}, ranks)],
            "Time": [
                flame_graph(result),
                *(each for each in tables["Time"] if each not in document.sections),
            ],
            "Coverage": [*tables["Coverage"]],
            "Kernels": [*result_rooflines(result, rank), *tables["Throughput"]],
            "Against the original": [scatter_chart(result), *tables["Against the original"]],
            "Memory": [memory_chart(result, rank), *tables["Memory"]],
            "All ops": [ops_grid(result, ranks)],
            "Details": [
                *tables["Next"],
                Facts("More figures", facts),
                Facts("Environment and settings", [(name, str(value)) for name, value in settings.items()]),
            ],
        },
    )


@collector_paused()
def modes_page(results: Sequence[Result], in_turns: bool = True) -> Page:
    by_mode, first = {mode_of(result): result for result in results}, results[0]
    warnings = list(dict.fromkeys(notice for result in results for notice in result.warnings))
    steps = steps_chart(leading(first.timeline), {mode: step_parts(each) for mode, each in by_mode.items()})
    found: dict[str, list[Block | None]] = {
        "Ranks": [_ranks_chart(first)],
        "Timeline": [timeline_chart(first.timeline, by_mode, _ranks(first))],
    }
    found |= {mode: [replace(brief_document(each), warnings=[])] for mode, each in by_mode.items()}
    return Page(
        replace(modes_document(results, in_turns), warnings=warnings), [modes_chart(results), steps], found
    )


def _ranks(result: Result) -> list[int]:
    return shown_ranks(result.timeline, [leading_rank(result), *(op.rank for op in result.ops)])


def _ranks_chart(result: Result) -> Lanes | None:
    return ranks_chart(result.timeline.activities, result.timeline.late_rank) if result.timeline else None
