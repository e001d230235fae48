"""The reports on a replay: one screen that answers first, and the full one."""

import math

from etreplay.analysis.breakdown.original import hardware_difference, is_other_mode, replay_ms, share_that_ran
from etreplay.analysis.breakdown.parts import StepParts, step_parts
from etreplay.core.collector import collector_paused
from etreplay.core.confidence import margin_of_steps
from etreplay.core.options import MODES
from etreplay.core.text import steps_text
from etreplay.core.trust import UNTRUSTED
from etreplay.report.calls import calls_document
from etreplay.report.document import Document, Listing, Section, Table, Tone, tidied
from etreplay.report.explanation import ranks_table, savings_table
from etreplay.report.replay import sections
from etreplay.report.replay.breakdown import time_table
from etreplay.report.replay.facts import Facts, all_facts, main_facts, origin_words
from etreplay.report.replay.memory import largest_table
from etreplay.report.replay.modules import model_calls_table, module_table
from etreplay.report.replay.sections import kernel_table
from etreplay.report.replay.steps import kinds_table
from etreplay.report.units import counted, percent, step_time, with_margin
from etreplay.results.explanation import leading
from etreplay.results.model import (
    HELD_BY_REQUEST,
    Result,
    held_ms,
    is_operator_benchmark,
    lost_ops,
)

_ROWS, _WIDTH = 10, 70
_BRIEF_PARTS, _BRIEF_LINES, _BRIEF_WIDTH = 6, 3, 36
_MIN_COVERAGE = 0.95  # If less of the work replays, its time cannot be compared with the original's.
_LEAST_COMPARED = 0.1  # Of the step. In a smaller rest, the errors of holding would show as its own.
_TOLERANCE = 0.05  # Times this close count as the same.


@collector_paused()
def brief_document(result: Result, command: str = "") -> Document:
    """`command` is the one to try next."""
    if is_operator_benchmark(result):
        return calls_document([result])
    parts = step_parts(result)
    listed = [each for each in sections.listings(result, _BRIEF_LINES) if each.tone != "neutral"]
    advice = Listing("Next (--verbose shows the rest)", [command] if command else [])
    time = (
        time_table(result, parts, _BRIEF_PARTS, _BRIEF_WIDTH)
        if parts
        else sections.costliest_table(result, _BRIEF_PARTS)
    )
    return _document(
        result, main_facts(result, parts), [kinds_table(result, _BRIEF_PARTS + 2), time, *listed, advice]
    )


@collector_paused()
def full_document(result: Result, command: str = "") -> Document:
    if is_operator_benchmark(result):
        return calls_document([result])
    parts = step_parts(result)
    every = [section for chapter in chapters(result, parts, command).values() for section in chapter]
    return _document(result, all_facts(result, parts), every).with_whole_texts()


def summary_document(result: Result, parts: StepParts | None) -> Document:
    """The first screen of a page."""
    time = (
        time_table(result, parts, _BRIEF_PARTS, _WIDTH)
        if parts
        else sections.costliest_table(result, _BRIEF_PARTS - 1)
    )
    return _document(
        result,
        main_facts(result, parts),
        [time, *([savings_table(result.timeline)] if result.timeline else [])],
    )


def chapters(result: Result, parts: StepParts | None, command: str = "") -> dict[str, list[Section]]:
    """The full report's sections by chapter, those of the brief report first. Some may be empty."""
    has_op_times = parts is not None and bool(parts.ops)
    found: dict[str, list[Section]] = {
        "Time": [
            kinds_table(result, 4 * _ROWS),
            *([time_table(result, parts, _ROWS + 2, _WIDTH)] if parts else []),
            *([] if has_op_times else [sections.costliest_table(result, _ROWS)]),
            *([savings_table(result.timeline)] if result.timeline else []),
            module_table(result, 3 * _ROWS),
            sections.line_table(result, 2 * _ROWS),
            model_calls_table(result, 4 * _ROWS),
        ],
        "Coverage": [*sections.listings(result, 4 * _ROWS), _skipped_kernels(result, 4 * _ROWS)],
        "Next": [Listing("Next", [command] if command else [])],
        "Against the original": [
            sections.phase_table(result),
            sections.difference_table(result, "shape", _ROWS),
            sections.difference_table(result, "annotation", _ROWS),
            sections.difference_table(result, "op", _ROWS),
            sections.host_table(result, _ROWS),
        ],
        "Throughput": [
            kernel_table(
                "Costliest kernels", result.kernels, _ROWS, sum(each.original_us for each in result.kernels)
            ),
            sections.throughput_table(result, _ROWS),
            sections.critical_path_table(result, _ROWS),
        ],
        "Communication": [
            sections.collective_table(result, 4 * _ROWS),
            sections.rank_table(result, 4 * _ROWS),
            *(
                [ranks_table(result.timeline.activities, result.timeline.late_rank, 4 * _ROWS)]
                if result.timeline
                else []
            ),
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


def headline(result: Result) -> str:
    name, coverage = result.trace.name, result.coverage
    if result.step.median_ms is None:
        text = f"{name}: {coverage.replayed:,} of {counted(coverage.ops, 'op')} can be replayed"
        text += " (dry run, nothing was timed)" if result.settings.get("dry_run") else " (not timed)"
    else:
        text = f"{name} replays in {step_time(replay_ms(result))}"
        text += " without host time" if result.original.no_host_time and not result.coverage.partial else ""
        text += f", {held_share(result)} of it held" if held_ms(result) else ""
        text += _against_original(result)
        dropped = sum(op.status == "skipped" and op.held_us is None for op in result.ops)
        skipped = min(dropped, len(lost_ops(result))) if held_ms(result) else len(lost_ops(result))
        text += f", with {counted(skipped, 'op')} skipped" if skipped else ""
    if untrusted := sum(skip.reason.startswith(UNTRUSTED) for skip in coverage.skipped):
        text += f"; {counted(untrusted, 'Triton kernel')} would need --trust-kernels"
    if result.verification and result.verification.mismatches:
        text += "; verification FAILED"
    return text


def subject(result: Result) -> str:
    settings, environment, trace = result.settings, result.environment, result.trace
    parts = [settings.get("mode"), environment.get("device") or settings.get("device")]
    if "threads" in environment:
        parts.append(counted(environment["threads"], "thread"))
    if environment.get("torch"):
        parts.append(f"torch {environment['torch']}")
    if settings.get("device") == "cuda" and not settings.get("dry_run"):
        parts.append("experimental")  # No test has run on a real GPU.
    if trace.world_size > 1:
        parts.append(
            f"job of {trace.world_size:,} ranks"
            + ", recorded under the fake process group" * trace.fake_ranks
        )
    if trace.step is not None:
        parts.append("the mean of " * bool(trace.steps) + steps_text(trace.steps or [trace.step]))
    parts += origin_words(trace)
    if settings.get("subgraph"):
        parts.append(f"only {settings['subgraph']}")
    if settings.get("rank") is not None:
        parts.append(f"rank {settings['rank']} alone")
    if settings.get("ops", "all") != "all":
        parts.append(f"only {settings['ops']} ops")
    if settings.get("skip"):
        parts.append(f"without {' or '.join(settings['skip'])}")
    if settings.get("network"):
        parts.append(f"network {settings['network']}")
    return ", ".join(part for part in parts if part)


def tone(result: Result) -> Tone:
    if result.verification and result.verification.mismatches:
        return "bad"
    if lost_ops(result):
        return "warning"
    own_ms, original_ms = _parts_that_ran(result)
    return "good" if own_ms and original_ms and abs(own_ms / original_ms - 1) <= _TOLERANCE else "neutral"


def _against_original(result: Result) -> str:
    own_ms, original_ms = replay_ms(result), result.original.step_ms
    if not own_ms or not original_ms or result.trace.fake_ranks:
        return ""
    if result.coverage.partial:
        return f" for the selected ops; the original took {step_time(original_ms)}"
    if is_other_mode(result):
        return f"; the original took {step_time(original_ms)} in {result.original.mode} mode"
    if result.settings.get("network") and held_ms(result):
        return f"; the original took {step_time(original_ms)}, not on that network"
    if (share := share_that_ran(result, with_held=True)) is None or share < _MIN_COVERAGE:
        amount = "an unknown part" if share is None else percent(share)
        comma = "," if held_ms(result) else ""
        return f"{comma} for {amount} of the work of the original, which took {step_time(original_ms)}"
    observed = " under the observer" if result.original.source == "kineto+observer" else ""
    observed = " with a wait" if result.original.waited else observed
    caveat = " on other hardware" if hardware_difference(result) else observed
    ours_ms, theirs_ms = _parts_that_ran(result)
    if not (ours_ms and theirs_ms):
        return f"; the original took {step_time(original_ms)}{caveat}"
    subject = "; the rest takes" if held_ms(result) else ","
    ratio = with_margin(
        ours_ms / theirs_ms, _margin_of_ratio(result, own_ms / ours_ms, original_ms / theirs_ms)
    )
    return f"{subject} {ratio} times the original's {step_time(theirs_ms)}{caveat}"


def _margin_of_ratio(result: Result, own_scale: float, original_scale: float) -> float | None:
    """A side's noise is that of its whole step. Its scale is that step over the part that is compared."""
    own = margin_of_steps((result.whole_step or result.step).samples_ms)
    original = margin_of_steps([result.original.samples_ms]) or 0.0
    return None if own is None else math.hypot(own * own_scale, original * original_scale)


def _parts_that_ran(result: Result) -> tuple[float | None, float | None]:
    """Of the replay and of the original. Held time is the same in both by construction."""
    own_ms, original_ms, held = replay_ms(result), result.original.step_ms, held_ms(result)
    if (
        not (own_ms and original_ms)
        or is_other_mode(result)
        or result.settings.get("network")
        or result.trace.fake_ranks
    ):
        return own_ms, None
    # Another mode changes how much of the held work the ops hide, so the original's share is not known.
    is_alike = result.coverage.replayed and result.settings.get("mode") == (result.original.mode or "eager")
    is_telling = not held or (is_alike and original_ms - held > _LEAST_COMPARED * original_ms)
    return own_ms - held, original_ms - held if is_telling else None


def held_share(result: Result) -> str:
    return percent(held_ms(result) / (replay_ms(result) or 1.0))


def next_command(result: Result, trace: str) -> str:
    """The command to try next, with a comment on why. `trace` is the trace and its selection as typed."""
    parts, mode = step_parts(result), result.settings.get("mode", "eager")
    # Without the original's timeline, the replay's largest part is the best guide.
    activity = leading(result.timeline)
    bound = activity.bound if activity else next(iter(parts.by_bound()), None) if parts else None
    if any(skip.reason != HELD_BY_REQUEST for skip in lost_ops(result)):
        command, why = f"inspect {trace}", "all that keeps ops from running"
    elif result.verification and result.verification.mismatches:
        command, why = f"{trace} --verify --html report.html", "find the ops that differ"
    elif parts is None:
        command, why = trace, "time it"
    elif bound == "communication" and result.settings.get("ops") != "comms":
        command, why = f"{trace} --ops comms", "the collectives alone"
    elif mode in MODES[1:]:
        command, why = f"{trace} --mode eager,{mode}", "what this mode gains"
    elif bound == "communication":
        command, why = f"{trace} --verbose", "each collective's bandwidth"
    elif bound == "host" and parts.on_gpu:
        command, why = f"{trace} --mode eager,cuda-graph", "what a CUDA graph would save"
    elif bound in ("host", "memory"):
        command, why = f"{trace} --mode eager,pt2", "what torch.compile would save"
    else:
        command, why = f"ops {trace} --top 5", "the costliest calls, each timed alone"
    return f"etreplay {command}  # {why}"
