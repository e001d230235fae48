"""The report on a replay: one screen that answers first, and the full one, which begins the same way."""

from etreplay.analysis.bounds import StepParts, step_parts
from etreplay.report import sections
from etreplay.report.advice import ANY_TRACE, next_command
from etreplay.report.breakdown import time_table
from etreplay.report.calls import calls_document
from etreplay.report.document import Document, Listing, Section, Table, tidied
from etreplay.report.facts import Facts, all_facts, main_facts
from etreplay.report.headline import headline, subject, tone
from etreplay.report.kernels import kernel_table
from etreplay.report.memory import largest_table
from etreplay.report.modules import model_calls_table, module_table
from etreplay.results.collector import collector_paused
from etreplay.results.model import Result, is_operator_benchmark

_ROWS, _WIDTH = 10, 70
_BRIEF_PARTS, _BRIEF_LINES, _BRIEF_WIDTH = 6, 3, 36


@collector_paused()
def brief_document(result: Result, trace: str | None = ANY_TRACE) -> Document:
    """`trace` names it in the next command. With None, as in a notebook, no command is suggested."""
    if is_operator_benchmark(result):
        return calls_document([result])
    parts = step_parts(result)
    listed = [each for each in sections.listings(result, _BRIEF_LINES) if each.tone != "neutral"]
    advice = Listing("Next (--verbose shows the rest)", [next_command(result, parts, trace)] if trace else [])
    time = (
        time_table(result, parts, _BRIEF_PARTS, _BRIEF_WIDTH)
        if parts
        else sections.costliest_table(result, _BRIEF_PARTS)
    )
    return _document(result, main_facts(result, parts), [time, *listed, advice])


@collector_paused()
def full_document(result: Result, trace: str = ANY_TRACE) -> Document:
    if is_operator_benchmark(result):
        return calls_document([result])
    parts = step_parts(result)
    every = [section for chapter in chapters(result, parts, trace).values() for section in chapter]
    return _document(result, all_facts(result, parts), every)


def summary_document(result: Result, parts: StepParts | None) -> Document:
    """What stands above the chapters."""
    return _document(result, all_facts(result, parts), [])


def chapters(result: Result, parts: StepParts | None, trace: str) -> dict[str, list[Section]]:
    """By title, in the order of the brief report and then the rest. Some may be empty."""
    has_op_times = parts is not None and bool(parts.ops)
    found: dict[str, list[Section]] = {
        "Time": [
            *([time_table(result, parts, _ROWS + 2, _WIDTH)] if parts else []),
            *([] if has_op_times else [sections.costliest_table(result, _ROWS)]),
            module_table(result, 3 * _ROWS),
            model_calls_table(result, 4 * _ROWS),
        ],
        "Coverage": [*sections.listings(result, 4 * _ROWS), _skipped_kernels(result, 4 * _ROWS)],
        "Next": [Listing("Next", [next_command(result, parts, trace)])],
        "Against the original": [
            sections.phase_table(result),
            sections.difference_table(result, "shape", _ROWS),
            sections.difference_table(result, "annotation", _ROWS),
            sections.difference_table(result, "op", _ROWS),
            sections.host_table(result, _ROWS),
        ],
        "Throughput": [sections.throughput_table(result, _ROWS), sections.critical_path_table(result, _ROWS)],
        "Communication": [
            sections.collective_table(result, 4 * _ROWS),
            sections.rank_table(result, 4 * _ROWS),
            sections.waiting_table(result, 2 * _ROWS),
        ],
        "Memory": [largest_table(result, _ROWS)],
    }
    return {title: tidied(chapter) for title, chapter in found.items()}


def _skipped_kernels(result: Result, limit: int) -> Table:
    on_gpu = [op for op in result.ops if op.original_clock == "device"]
    rank_us = sum(op.original_us or 0.0 for op in on_gpu) / (len({op.rank for op in on_gpu}) or 1)
    return kernel_table("Kernels that did not run", result.coverage.skipped_kernels, limit, rank_us)


def _document(result: Result, facts: Facts, body: list[Section]) -> Document:
    return Document(headline(result), subject(result), tone(result), facts, body, result.warnings)
