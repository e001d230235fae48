"""The report of an operator benchmark (`etreplay ops`), whose results have a CallRow per distinct call."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from etreplay.operators import traits
from etreplay.report import units
from etreplay.report.document import Document, Listing, Section, Table, Tone, first_lines, part_note
from etreplay.results.model import CallRow, Result, Settings

_DEFAULT_ROWS = 20
_ARGUMENTS_WIDTH = 60
_LISTED = 10


def calls_document(results: Sequence[Result]) -> Document:
    """The report on one benchmark, given a result for each mode. The first one decides the order of rows."""
    first = results[0]
    top, coverage = first.settings.get("top"), first.coverage
    timed = [row for row in _rows(first) if row.call_us is not None]
    # A call that could not be timed here may still have been the original's costliest.
    shown = (_rows(first) if _by_original(first) else timed)[: top or _DEFAULT_ROWS]
    distinct = first.plan.get("distinct_calls", len(first.ops))
    steps = f" {len(first.trace.steps)} steps" if first.trace.steps else ""
    headline = (
        f"{first.trace.name}: {units.counted(distinct, 'distinct call')}, "
        f"{units.step_time(first.step.median_ms)} in all{steps} (count times cost)"
    )
    facts = [
        ("Coverage", f"{coverage.replayed:,} of {units.counted(coverage.ops, 'op')} timed"),
        ("Method", _method(first.settings)),
    ]
    sections: list[Section] = [_costliest(first, shown, distinct)]
    if len(results) > 1:
        sections.append(_side_by_side(results, shown))
    sections += [
        _with_backward(timed, len(shown) if top else _LISTED),
        _substituted(first),
        _skipped(results),
    ]
    tone: Tone = "warning" if any(result.coverage.skipped for result in results) else "neutral"
    warnings = list(dict.fromkeys(notice for result in results for notice in result.warnings))
    return Document(headline, _subject(results), tone, facts, sections, warnings)


def mode_of(result: Result) -> str:
    return result.settings.get("mode", "eager")


def _subject(results: Sequence[Result]) -> str:
    environment = results[0].environment
    text = ", ".join(map(mode_of, results))
    if "device" in environment:
        text += f" on {environment['device']}"
    if "threads" in environment:
        text += f", {units.counted(environment['threads'], 'thread')}"
    if "torch" in environment:
        text += f", torch {environment['torch']}"
    return text


def _method(settings: Settings) -> str:
    parts = []
    if "timing" in settings:
        parts.append(settings["timing"])
    if "cache" in settings:
        parts.append(f"{settings['cache']} cache")
    if "iters" in settings:
        repeats = settings.get("repeats", 1)
        processes = f" in each of {repeats} processes" if repeats > 1 else ""
        parts.append(f"median of {settings['iters']}{processes}")
    return ", ".join(parts)


def _rows(result: Result) -> list[CallRow]:
    return cast(list[CallRow], result.ops)


def _by_original(result: Result) -> bool:
    return result.settings.get("rank_by") == "original"


def _labels(row: CallRow) -> list[str]:
    return [row.name, row.phase, row.arguments]


def _costliest(result: Result, shown: list[CallRow], distinct: int) -> Table:
    step_us = (result.step.median_ms or 0.0) * 1e3
    rows = [
        [
            *_labels(row),
            row.nvtx or "",
            f"{row.node}",
            f"{row.count:,}",
            units.duration(row.call_us),
            units.duration(row.kernel_us),
            units.duration(row.original_us and row.original_us / row.count),
            units.duration(row.original_us if _by_original(result) else None),
            units.duration(row.replay_us),
            units.percent(min((row.replay_us or 0.0) / step_us, 1.0) if step_us else None),
            units.rate(row.flops_per_s, "FLOP"),
            units.rate(row.bytes_per_s, "B"),
            units.size(row.peak_bytes),
        ]
        for row in shown
    ]
    headers = ["op", "phase", "arguments", "NVTX range", "node", "count", "each", "kernels", "original"]
    headers += ["original total", "total", "share", "compute", "traffic", "peak memory"]
    note = part_note(len(shown), distinct)
    if note and not result.settings.get("top"):
        note += " --top N shows more; --csv and --json hold all."
    title = f"Costliest calls{' in the original' if _by_original(result) else ''} ({mode_of(result)})"
    return Table(title, headers, rows, 4, note, width=_ARGUMENTS_WIDTH)


def _side_by_side(results: Sequence[Result], shown: list[CallRow]) -> Table:
    tables = [{row.node: row.call_us for row in _rows(result)} for result in results[1:]]
    headers = ["op", "phase", "arguments", mode_of(results[0])]
    for result in results[1:]:
        headers += [mode_of(result), "speed-up"]
    rows = []
    for row in shown:
        rows.append([*_labels(row), units.duration(row.call_us)])
        for call_us in (table.get(row.node) for table in tables):
            ratio = f"{row.call_us / call_us:.2f}x" if call_us and row.call_us else units.MISSING
            rows[-1] += [units.duration(call_us), ratio]
    return Table("Each call, by mode", headers, rows, 3, width=_ARGUMENTS_WIDTH)


def _with_backward(timed: list[CallRow], limit: int) -> Table:
    paired = [row for row in timed if row.backward_us is not None]
    paired.sort(key=lambda row: -(row.replay_us or 0.0) - (row.backward_us or 0.0))
    order = {row.node: position for position, row in enumerate(timed)}
    rows = []
    for row in paired[:limit]:
        costliest_first = sorted(row.backward, key=lambda each: order.get(each.node, len(order)))
        names = list(dict.fromkeys(each.name.removeprefix(traits.ATEN) for each in costliest_first))
        rows.append(
            [
                row.name,
                row.arguments,
                ", ".join(first_lines(names, 3)),
                f"{row.count:,}",
                units.duration(row.call_us),
                units.duration((row.backward_us or 0.0) / row.count),
                units.duration((row.replay_us or 0.0) + (row.backward_us or 0.0)),
            ]
        )
    headers = ["op", "arguments", "its backward", "count", "forward", "backward", "total"]
    return Table(
        "Forward with its backward",
        headers,
        rows,
        3,
        part_note(len(rows), len(paired)),
        width=_ARGUMENTS_WIDTH,
    )


def _substituted(result: Result) -> Listing:
    counts = Counter((each.name, each.by) for each in result.coverage.substitutions)
    lines = [f"{name} ({count:,}x) by {by}" for (name, by), count in counts.most_common()]
    return Listing("Substituted", first_lines(lines, _LISTED))


def _skipped(results: Sequence[Result]) -> Listing:
    counts: Counter[tuple[str, str]] = Counter()
    for result in results:
        counts |= Counter((skip.name, skip.reason) for skip in result.coverage.skipped)
    lines = [f"{name} ({count:,}x): {reason}" for (name, reason), count in counts.most_common()]
    return Listing("Skipped", first_lines(lines, 2 * _LISTED), "warning")
