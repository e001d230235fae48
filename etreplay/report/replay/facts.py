"""The labelled lines under the headline of a replay's report."""

from etreplay.analysis.breakdown.original import coverage_by_time, outside_ops_us
from etreplay.analysis.breakdown.parts import StepParts
from etreplay.analysis.stats import all_samples
from etreplay.core.confidence import margin_of_steps
from etreplay.core.gpu_state import describe_state
from etreplay.report.explanation import activity_facts, describe_bound, describe_late_rank
from etreplay.report.replay.breakdown import describe_bounds
from etreplay.report.replay.memory import describe_parts, describe_peak
from etreplay.report.replay.steps import generation_facts
from etreplay.report.units import counted, duration, percent, step_time
from etreplay.results.explanation import leading
from etreplay.results.inspection import Inspection
from etreplay.results.model import Original, Result, StepTime, TraceInfo, WholeStep, held_ms, step_count

Facts = list[tuple[str, str]]

_SOURCES = {
    "unprofiled": "unprofiled",
    "kineto": "from Kineto",
    "kineto+observer": "from Kineto, slowed by the trace observer",
}


def main_facts(result: Result, parts: StepParts | None) -> Facts:
    plan = result.plan.get("summary", ())
    return [
        ("Step", _step(result)),
        ("  Ops alone", _ops_alone(result) if result.whole_step else ""),
        *generation_facts(result),
        ("Held", _held(result)),
        ("Original", "" if result.original.source == "unprofiled" else describe_original(result.original)),
        ("Bound by", _bound(result)),
        ("Late rank", describe_late_rank(result.timeline) if result.timeline else ""),
        # Without the original's timeline, the replay's own parts are the only guide.
        ("Replay's time" if result.timeline else "Bound by", describe_bounds(parts) if parts else ""),
        ("Coverage", _coverage(result)),
        ("Peak memory", describe_peak(result.memory, result.original, bool(result.step.rank_median_ms))),
        ("Verified", _verified(result)),
        *(("" if index else "Plan", line) for index, line in enumerate(plan)),
    ]


def all_facts(result: Result, parts: StepParts | None) -> Facts:
    facts, timeline = main_facts(result, parts), result.timeline
    activity = leading(timeline)
    whose = f"Original rank {activity.rank}'s" if activity and result.step.rank_median_ms else "Original's"
    labels = [label for label, _ in facts]
    facts[labels.index("Original")] = "Original", describe_original(result.original) + _outside_ops(result)
    facts.insert(labels.index("Peak memory") + 1, ("At the peak", describe_parts(result.memory)))
    return [
        *facts,
        ("Measured", _method(result)),
        ("GPU", describe_state(result.gpu_state) if result.gpu_state else ""),
        ("Inputs", _inputs(result)),
        ("Ranks", _ranks(result)),
        ("Overlap", _overlap(result, parts) if parts else ""),
        *(activity_facts(activity, timeline, whose) if timeline and activity else ()),
    ]


def origin_words(trace: TraceInfo | Inspection) -> list[str]:
    """What is true of every trace of its kind, and so is no warning."""
    words = {
        "dataflow inferred": trace.inferred_dataflow,
        "a shared copy": trace.shared,
        f"resized to {trace.resized_to}": trace.resized_to,
    }
    return [text for text, holds in words.items() if holds]


def describe_original(original: Original) -> str:
    if original.source == "resized":
        return "none, since the recording was resized"
    parts = []
    if original.step_ms is not None:
        parts.append(step_time(original.step_ms))
        if original.source:
            parts.append(_SOURCES.get(original.source, original.source))
        if original.waited:
            parts.append("with a wait for the GPU after each step")
        if original.cycle_steps:
            parts.append(f"with its share of a slow step that comes every {original.cycle_steps:,}")
        if original.mode:
            parts.append(f"in {original.mode} mode")
        if original.steps and original.steps > 1:
            parts.append(f"median of {original.steps:,} steps")
        if original.device:
            parts.append(f"on {original.device}")
    if original.linked is not None:
        if not parts:
            parts.append("no step time")
        parts.append(f"{percent(original.linked)} of ops linked")
    return ", ".join(parts) or "unknown; `etreplay record` takes its times, or pass --kineto FILE"


def _bound(result: Result) -> str:
    activity = leading(result.timeline)
    return f"{describe_bound(activity)}, in the original" if activity else ""


def with_interval(step: StepTime | WholeStep) -> str:
    margin = margin_of_steps(step.samples_ms)
    return step_time(step.median_ms) + ("" if margin is None else f" ± {max(margin, 0.001):.1%}")


def _step(result: Result) -> str:
    if result.whole_step:
        return f"{with_interval(result.whole_step)}: ops{', held work' * bool(held_ms(result))} and host work"
    if not all_samples(result.step):
        return ""
    why = result.original.no_host_time
    return f"{_ops_alone(result)}: ops alone" + (f", since {why}" if why else "")


def _ops_alone(result: Result) -> str:
    restore_ms = result.step.restore_ms
    restoring = f", of which up to {step_time(restore_ms)} keeps inputs valid" if restore_ms else ""
    return with_interval(result.step) + restoring


def _held(result: Result) -> str:
    if not held_ms(result):
        return ""
    rows = [op for op in result.ops if op.held_us]
    calls = [op for op in rows if op.kind == "collective"]
    kinds = (("op", [op for op in rows if op.kind != "collective"]), ("collective", calls))
    parts = [
        f"{counted(len(own), what)} for {duration(sum(op.held_us or 0.0 for op in own))}"
        for what, own in kinds
        if own
    ]
    text = f"{step_time(held_ms(result))} of the step, not measured" + f": {' and '.join(parts)}" * bool(
        parts
    )
    if not calls:
        return text
    activities = result.timeline.activities if result.timeline else []
    waiting_ms = next((each.waiting_ms for each in activities if each.rank == calls[0].rank), None)
    if waiting_ms is not None:
        text += f", in which the original waited {step_time(waiting_ms)} for other ranks"
    elif result.settings.get("network"):
        text += ", with no waiting for other ranks"
    else:
        text += ", in which the original waited some time for other ranks"
    return text + "; kernels may run 5 to 8% slower beside real collectives" * (
        calls[0].original_clock == "device"
    )


def _method(result: Result) -> str:
    if not (samples := all_samples(result.step)):
        return ""
    text = f"medians and 95% intervals of {counted(len(samples), 'step')}"
    text += f" in {repeats} processes" if (repeats := len(result.step.samples_ms)) > 1 else ""
    text += f" after {result.settings['warmup']} to warm up" if result.settings.get("warmup") else ""
    return text + (f"; set-up {duration(result.step.setup_s * 1e6)}" if result.step.setup_s else "")


def _outside_ops(result: Result) -> str:
    """The original's time outside ops, if its step time is the profile's and so includes that."""
    outside_us = outside_ops_us(result)
    if outside_us is None or result.whole_step or result.original.source == "unprofiled":
        return ""
    return f"; for {duration(outside_us)} of it the host was in no op"


def _overlap(result: Result, parts: StepParts) -> str:
    latency_us = sum(
        row.replay_us or 0.0 for row in result.collectives if row.rank == parts.rank
    ) / step_count(result)
    if not latency_us:
        return ""
    exposed = duration(parts.communication_us)
    return (
        f"the collectives take {duration(latency_us)} one by one; {exposed} are exposed, late ranks included"
    )


def _coverage(result: Result) -> str:
    coverage = result.coverage
    text = f"{coverage.replayed:,} of {counted(coverage.ops, 'op')}"
    text += f" ({percent(coverage.replayed / coverage.ops)})" if coverage.ops else ""
    if (by_time := coverage_by_time(result)) is not None:
        text += f", {percent(by_time)} of the original's op time"
    text += f"; {coverage.substituted:,} substituted" if coverage.substituted else ""
    return text + (f"; {len(coverage.skipped):,} skipped" if coverage.skipped else "")


def _inputs(result: Result) -> str:
    inputs = result.inputs
    tensors = [
        (inputs.recorded, "recorded"),
        (inputs.in_recorded_range, "drawn from their recorded range"),
        (inputs.made_up, "made up"),
    ]
    parts = [f"{count:,} {how}" for count, how in tensors if count]
    if inputs.lost_numbers:
        parts.append(f"{counted(inputs.lost_numbers, 'lost Python number')} stood in for")
    return ", ".join(parts)


def _ranks(result: Result) -> str:
    medians = result.step.rank_median_ms or []
    if len(medians) < 2:
        return ""
    return f"their ops alone take {step_time(min(medians))} to {step_time(max(medians))}, waits included"


def _verified(result: Result) -> str:
    verification = result.verification
    if verification is None or not (verification.checks or verification.mismatches):
        return ""
    count = len(verification.mismatches)
    outcome = {0: "no mismatch", 1: "1 mismatch"}.get(count, f"{count:,} mismatches")
    return outcome + (f" (checked: {', '.join(verification.checks)})" if verification.checks else "")
