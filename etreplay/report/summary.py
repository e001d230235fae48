"""A result in words: the answer first, then the facts behind it."""

from etreplay.analysis.original import coverage_by_time, hardware_difference, outside_ops, share_that_ran
from etreplay.analysis.samples import all_samples, quartiles
from etreplay.analysis.timeline import critical_path, is_partial, slowest_rank, time_split
from etreplay.report import sections
from etreplay.report.calls import calls_document
from etreplay.report.document import Document, Section, Tone
from etreplay.report.units import counted, duration, percent, size, step_time
from etreplay.results.collector import collector_paused
from etreplay.results.model import Original, Result, is_operator_benchmark

_SOURCES = {
    "unprofiled": "unprofiled",
    "kineto": "from Kineto",
    "kineto+observer": "from Kineto, slowed by the trace observer",
}
_NEARLY_ALL = 0.95  # With less of the work, a time says nothing about the original's.
_CLOSE = 0.05


@collector_paused()
def brief_document(result: Result) -> Document:
    """What fits on one screen."""
    if is_operator_benchmark(result):
        return calls_document([result])
    tables = [
        sections.costliest_table(result, 5),
        sections.difference_table(result, "shape", 5),
        sections.phase_table(result),
        sections.collective_table(result, 6),
        sections.waiting_table(result, 3),
    ]
    return _document(result, [*tables, *sections.listings(result, 8)])


@collector_paused()
def full_document(result: Result, rows: int = 10) -> Document:
    if is_operator_benchmark(result):
        return calls_document([result])
    tables = [
        sections.difference_table(result, "shape", rows),
        sections.phase_table(result),
        sections.difference_table(result, "annotation", rows),
        sections.difference_table(result, "op", rows),
        sections.host_table(result, rows),
        sections.costliest_table(result, rows),
        sections.split_table(result),
        sections.critical_path_table(result, rows),
        sections.throughput_table(result, rows),
        sections.collective_table(result, 4 * rows),
        sections.rank_table(result, 4 * rows),
        sections.waiting_table(result, 2 * rows),
    ]
    return _document(result, [*sections.listings(result, 4 * rows), *tables])


def _document(result: Result, parts: list[Section]) -> Document:
    facts = [
        ("Step", _step(result)),
        ("Original", describe_original(result.original)),
        ("Outside ops", _outside(result)),
        ("Coverage", _coverage(result)),
        ("Memory", _memory(result)),
        ("Inputs", _inputs(result)),
        ("Ranks", _ranks(result)),
        ("Time", _split(result)),
        ("Critical path", _critical_path(result)),
        ("Verified", _verified(result)),
    ]
    facts += [("" if index else "Plan", line) for index, line in enumerate(result.plan.get("summary", ()))]
    return Document(headline(result), subject(result), _tone(result), facts, parts, result.warnings)


def headline(result: Result) -> str:
    name, coverage = result.trace.name, result.coverage
    if result.step.median_ms is None:
        answer = f"{name}: {coverage.replayed:,} of {counted(coverage.ops, 'op')} can be replayed"
        answer += " (dry run, nothing was timed)" if result.settings.get("dry_run") else " (not timed)"
    else:
        answer = f"{name} replays in {step_time(result.step.median_ms)}{_against_original(result)}"
        answer += f", with {counted(len(coverage.skipped), 'op')} skipped" if coverage.skipped else ""
    if result.verification and result.verification.mismatches:
        answer += "; verification FAILED"
    return answer


def subject(result: Result) -> str:
    settings, environment = result.settings, result.environment
    threads = environment.get("threads")
    parts = [
        settings.get("mode"),
        environment.get("device") or settings.get("device"),
        isinstance(threads, int) and counted(threads, "thread"),
        environment.get("torch") and f"torch {environment['torch']}",
        result.trace.world_size > 1 and f"job of {result.trace.world_size:,} ranks",
        result.trace.step is not None and f"step {result.trace.step}",
        settings.get("subgraph") and f"only {settings['subgraph']}",
        settings.get("rank") is not None and f"rank {settings['rank']} alone",
        settings.get("ops") not in (None, "all") and f"only {settings['ops']} ops",
    ]
    return ", ".join(str(part) for part in parts if part)


def describe_original(original: Original) -> str:
    parts = []
    if original.step_ms is not None:
        parts.append(step_time(original.step_ms))
        parts += [_SOURCES.get(original.source, original.source)] if original.source else []
        parts += [f"median of {original.steps:,} steps"] if (original.steps or 0) > 1 else []
        parts += [f"on {original.device}"] if original.device else []
    if original.linked is not None:
        parts += [] if parts else ["no step time"]
        parts.append(f"{percent(original.linked)} of ops linked")
    return ", ".join(parts) or "unknown; `etreplay record` takes its times, or pass --kineto FILE"


def _against_original(result: Result) -> str:
    replay_ms, original_ms = result.step.median_ms, result.original.step_ms
    if not replay_ms or not original_ms:
        return ""
    if is_partial(result):
        return f" for the selected ops; the original took {step_time(original_ms)}"
    if (share := share_that_ran(result)) is None or share < _NEARLY_ALL:
        amount = "an unknown part" if share is None else percent(share)
        return f" for {amount} of the work of the original, which took {step_time(original_ms)}"
    ratio = replay_ms / original_ms
    if ratio >= 2 or ratio <= 0.5:
        relation = f"{max(ratio, 1 / ratio):,.1f} times as {'long' if ratio > 1 else 'fast'} as"
    elif abs(ratio - 1) < 0.0005:
        relation = "level with"
    else:
        relation = f"{abs(ratio - 1):.1%} {'above' if ratio > 1 else 'below'}"
    elsewhere = " on other hardware" if hardware_difference(result) else ""
    observed = " under the observer" if result.original.source == "kineto+observer" else ""
    return f", {relation} the original's {step_time(original_ms)}{elsewhere or observed}"


def _tone(result: Result) -> Tone:
    if result.verification and result.verification.mismatches:
        return "bad"
    if result.coverage.skipped:
        return "doubtful"
    replay_ms, original_ms = result.step.median_ms, result.original.step_ms
    return "good" if replay_ms and original_ms and abs(replay_ms / original_ms - 1) <= _CLOSE else "neutral"


def _step(result: Result) -> str:
    samples = all_samples(result)
    if not samples:
        return ""
    lower, upper = quartiles(samples)
    text = f"{step_time(result.step.median_ms)} median"
    text += f", middle half {step_time(lower)} to {step_time(upper)}" if len(samples) > 1 else ""
    text += f"; {counted(len(samples), 'step')}"
    text += f" in {repeats} processes" if (repeats := len(result.step.samples_ms)) > 1 else ""
    text += f" after {result.settings['warmup']} to warm up" if result.settings.get("warmup") else ""
    return text + (f"; set-up {duration(result.step.setup_s * 1e6)}" if result.step.setup_s else "")


def _outside(result: Result) -> str:
    outside = outside_ops(result)
    if outside is None:
        return ""
    causes = "Python, data loading, " + "waiting for collectives, " * bool(result.collectives)
    if any(op.original_clock == "device" for op in result.ops):
        causes = f"waiting for the GPU, {causes}"
    causes += "the observer" if _observed(result) else "profiling"
    return (
        f"{duration(outside.time_us)}, {percent(outside.share)} of the profiled original's "
        f"{duration(outside.step_us)} ({causes})"
    )


def _observed(result: Result) -> bool:
    return (result.original.op_source or result.original.source) == "kineto+observer"


def _coverage(result: Result) -> str:
    coverage = result.coverage
    text = f"{coverage.replayed:,} of {counted(coverage.ops, 'op')}"
    text += f" ({percent(coverage.replayed / coverage.ops)})" if coverage.ops else ""
    if (by_time := coverage_by_time(result)) is not None:
        text += f", {percent(by_time)} of the original's op time"
    text += f"; {coverage.substituted:,} substituted" if coverage.substituted else ""
    return text + (f"; {len(coverage.skipped):,} skipped" if coverage.skipped else "")


def _memory(result: Result) -> str:
    memory = result.memory
    if memory.peak_bytes is None and memory.estimated_peak_bytes is None:
        return ""
    if memory.peak_bytes is None:
        text = f"{size(memory.estimated_peak_bytes)} estimated peak"
    else:
        text = f"{size(memory.peak_bytes)} peak"
    text += " on the fullest rank" if result.step.rank_median_ms else ""
    return text + (f", with {size(memory.input_bytes)} of inputs" if memory.input_bytes else "")


def _inputs(result: Result) -> str:
    inputs = result.inputs
    tensors = [
        (inputs.recorded, "recorded"),
        (inputs.in_recorded_range, "drawn from their recorded range"),
        (inputs.made_up, "made up"),
    ]
    parts = [f"{count:,} {how}" for count, how in tensors if count]
    parts += [f"{counted(inputs.lost_numbers, 'lost Python number')} stood in for"] * bool(
        inputs.lost_numbers
    )
    return ", ".join(parts)


def _ranks(result: Result) -> str:
    medians = result.step.rank_median_ms or []
    if len(medians) < 2:
        return ""
    return (
        f"the slowest of {len(medians):,} is rank {slowest_rank(result)} at {step_time(max(medians))}; "
        f"the fastest takes {step_time(min(medians))}"
    )


def _split(result: Result) -> str:
    split = time_split(result, slowest_rank(result))
    if split is None or not (split.compute_us or split.exposed_us):
        return ""
    text = f"compute {duration(split.compute_us)}"
    if split.exposed_us or split.overlapped_us:
        text += f", communication {duration(split.exposed_us)} exposed"
        text += f" and {duration(split.overlapped_us)} overlapped"
    if split.compute_us > split.step_us * (1 + _CLOSE):
        return f"{text}; ops are timed in a separate pass, which was slower than the step"
    return f"{text}, idle {duration(split.idle_us)}"


def _critical_path(result: Result) -> str:
    path = critical_path(result, slowest_rank(result))
    if path is None or not any(op.after for op in result.ops):
        return ""
    return (
        f"{duration(path.length_us)} through {counted(len(path.ops), 'op')}, "
        f"{percent(min(path.length_us / path.work_us, 1))} of all op time"
    )


def _verified(result: Result) -> str:
    verification = result.verification
    if verification is None or not (verification.checks or verification.mismatches):
        return ""
    count = len(verification.mismatches)
    outcome = f"{count:,} mismatch{'es' * (count != 1)}" if count else "no mismatch"
    return outcome + (f" (checked: {', '.join(verification.checks)})" if verification.checks else "")
