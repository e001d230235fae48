"""The report on a replay, as a Document: a headline, the facts behind it, and tables."""

from etreplay.analysis.original import (
    coverage_by_time,
    hardware_difference,
    is_other_mode,
    outside_ops_us,
    replay_ms,
    share_that_ran,
)
from etreplay.analysis.stats import all_samples, quartiles
from etreplay.analysis.timeline import (
    TimeSplit,
    critical_path,
    is_partial,
    profiled_step_ms,
    slowest_rank,
    time_split,
)
from etreplay.report import sections
from etreplay.report.calls import calls_document
from etreplay.report.document import Document, Section, Table, Tone
from etreplay.report.kernels import kernel_table
from etreplay.report.memory import describe_parts, describe_peak, largest_table
from etreplay.report.modules import model_calls_table, module_table
from etreplay.report.units import counted, duration, percent, step_time
from etreplay.results.collector import collector_paused
from etreplay.results.model import Original, Result, StepTime, WholeStep, is_operator_benchmark

_SOURCES = {
    "unprofiled": "unprofiled",
    "kineto": "from Kineto",
    "kineto+observer": "from Kineto, slowed by the trace observer",
}
_ROWS = 10
_MIN_COVERAGE = 0.95  # If less of the work replays, its time cannot be compared with the original's.
_TOLERANCE = 0.05  # Times this close count as the same.


@collector_paused()
def brief_document(result: Result) -> Document:
    """The report that fits on one screen, for the terminal and notebooks."""
    if is_operator_benchmark(result):
        return calls_document([result])
    tables = [
        module_table(result, 12),
        model_calls_table(result, 4),
        sections.costliest_table(result, 5),
        sections.difference_table(result, "shape", 5),
        sections.phase_table(result),
        sections.collective_table(result, 6),
        sections.waiting_table(result, 3),
        largest_table(result, 3),
    ]
    return _document(result, [*tables, *sections.listings(result, 8), _skipped_kernels(result, 5)])


@collector_paused()
def full_document(result: Result) -> Document:
    """The report with every table, for HTML and Markdown files."""
    if is_operator_benchmark(result):
        return calls_document([result])
    tables = [
        _skipped_kernels(result, 4 * _ROWS),
        module_table(result, 3 * _ROWS),
        model_calls_table(result, 4 * _ROWS),
        sections.difference_table(result, "shape", _ROWS),
        sections.phase_table(result),
        sections.difference_table(result, "annotation", _ROWS),
        sections.difference_table(result, "op", _ROWS),
        sections.host_table(result, _ROWS),
        sections.costliest_table(result, _ROWS),
        sections.split_table(result),
        sections.critical_path_table(result, _ROWS),
        sections.throughput_table(result, _ROWS),
        largest_table(result, _ROWS),
        sections.collective_table(result, 4 * _ROWS),
        sections.rank_table(result, 4 * _ROWS),
        sections.waiting_table(result, 2 * _ROWS),
    ]
    return _document(result, [*sections.listings(result, 4 * _ROWS), *tables])


def _skipped_kernels(result: Result, limit: int) -> Table:
    on_gpu = [op for op in result.ops if op.original_clock == "device"]
    rank_us = sum(op.original_us or 0.0 for op in on_gpu) / (len({op.rank for op in on_gpu}) or 1)
    return kernel_table("Kernels that did not run", result.coverage.skipped_kernels, limit, rank_us)


def _document(result: Result, parts: list[Section]) -> Document:
    facts = [
        ("Whole step", _whole_step(result)),
        ("Step", _step(result)),
        ("Original", describe_original(result.original)),
        ("Outside ops", "" if result.whole_step else _outside(result)),
        ("Time", _whole_split(result) if result.whole_step else _split(result)),
        ("Coverage", _coverage(result)),
        ("Memory", describe_peak(result.memory, result.original, bool(result.step.rank_median_ms))),
        ("At the peak", describe_parts(result.memory)),
        ("Inputs", _inputs(result)),
        ("Ranks", _ranks(result)),
        ("Critical path", _critical_path(result)),
        ("Verified", _verified(result)),
    ]
    facts += [("" if index else "Plan", line) for index, line in enumerate(result.plan.get("summary", ()))]
    return Document(headline(result), _subject(result), _tone(result), facts, parts, result.warnings)


def headline(result: Result) -> str:
    name, coverage = result.trace.name, result.coverage
    if result.step.median_ms is None:
        text = f"{name}: {coverage.replayed:,} of {counted(coverage.ops, 'op')} can be replayed"
        text += " (dry run, nothing was timed)" if result.settings.get("dry_run") else " (not timed)"
    else:
        text = f"{name} replays in {step_time(replay_ms(result))}"
        text += " without host time" if result.original.no_host_time and not is_partial(result) else ""
        text += _against_original(result)
        text += f", with {counted(len(coverage.skipped), 'op')} skipped" if coverage.skipped else ""
    if result.verification and result.verification.mismatches:
        text += "; verification FAILED"
    return text


def _subject(result: Result) -> str:
    settings, environment, trace = result.settings, result.environment, result.trace
    parts = [settings.get("mode"), environment.get("device") or settings.get("device")]
    if "threads" in environment:
        parts.append(counted(environment["threads"], "thread"))
    if environment.get("torch"):
        parts.append(f"torch {environment['torch']}")
    if trace.world_size > 1:
        parts.append(f"job of {trace.world_size:,} ranks")
    if trace.step is not None:
        parts.append(f"step {trace.step}")
    if trace.inferred_dataflow:
        parts.append("dataflow inferred")
    if settings.get("subgraph"):
        parts.append(f"only {settings['subgraph']}")
    if settings.get("rank") is not None:
        parts.append(f"rank {settings['rank']} alone")
    if settings.get("ops", "all") != "all":
        parts.append(f"only {settings['ops']} ops")
    return ", ".join(part for part in parts if part)


def describe_original(original: Original) -> str:
    parts = []
    if original.step_ms is not None:
        parts.append(step_time(original.step_ms))
        if original.source:
            parts.append(_SOURCES.get(original.source, original.source))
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


def _against_original(result: Result) -> str:
    own_ms, original_ms = replay_ms(result), result.original.step_ms
    if not own_ms or not original_ms:
        return ""
    if is_partial(result):
        return f" for the selected ops; the original took {step_time(original_ms)}"
    if is_other_mode(result):
        return f"; the original took {step_time(original_ms)} in {result.original.mode} mode"
    if (share := share_that_ran(result)) is None or share < _MIN_COVERAGE:
        amount = "an unknown part" if share is None else percent(share)
        return f" for {amount} of the work of the original, which took {step_time(original_ms)}"
    ratio = own_ms / original_ms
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
        return "warning"
    own_ms, original_ms = replay_ms(result), None if is_other_mode(result) else result.original.step_ms
    return "good" if own_ms and original_ms and abs(own_ms / original_ms - 1) <= _TOLERANCE else "neutral"


def _spread(step: StepTime | WholeStep) -> str:
    samples = all_samples(step)
    text = f"{step_time(step.median_ms)} median"
    return text + (f", middle half {' to '.join(map(step_time, quartiles(samples)))}" if samples[1:] else "")


def _whole_step(result: Result) -> str:
    if result.whole_step:
        return f"{_spread(result.whole_step)}; the operators with the host's work between them"
    return f"not timed: {result.original.no_host_time}" if result.original.no_host_time else ""


def _step(result: Result) -> str:
    if not (samples := all_samples(result.step)):
        return ""
    text = _spread(result.step) + ("; the operators alone" if _whole_step(result) else "")
    text += f"; {counted(len(samples), 'step')}"
    text += f" in {repeats} processes" if (repeats := len(result.step.samples_ms)) > 1 else ""
    text += f" after {result.settings['warmup']} to warm up" if result.settings.get("warmup") else ""
    return text + (f"; set-up {duration(result.step.setup_s * 1e6)}" if result.step.setup_s else "")


def _outside(result: Result) -> str:
    outside_us, step_ms = outside_ops_us(result), profiled_step_ms(result)
    if outside_us is None or not step_ms:
        return ""
    causes = ["Python", "data loading"]
    if any(op.original_clock == "device" for op in result.ops):
        causes.insert(0, "waiting for the GPU")
    if result.collectives:
        causes.append("waiting for collectives")
    observed = (result.original.op_source or result.original.source) == "kineto+observer"
    causes.append("the observer" if observed else "profiling")
    step_us = step_ms * 1e3
    return (
        f"{duration(outside_us)}, {percent(outside_us / step_us)} of the profiled original's "
        f"{duration(step_us)} ({', '.join(causes)})"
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
    return (
        f"the slowest of {len(medians):,} is rank {slowest_rank(result)} at {step_time(max(medians))}; "
        f"the fastest takes {step_time(min(medians))}"
    )


def _whole_split(result: Result) -> str:
    """On a CPU the parts add up. A GPU works while its host does, so the two are told apart."""
    whole = result.whole_step
    assert whole is not None
    host_us, faults_us = (whole.host_ms or 0.0) * 1e3, (whole.page_fault_ms or 0.0) * 1e3
    if whole.device_busy_ms is None:
        text = f"operators {duration(max(whole.median_ms * 1e3 - host_us - faults_us, 0))}"
        text += f", host between them {duration(host_us)}"
        text += f", page faults {duration(faults_us)}" if faults_us else ""
    else:
        busy_us = min(whole.device_busy_ms, whole.median_ms) * 1e3
        text = (
            f"operators on the GPU {duration(busy_us)}, GPU idle {duration(whole.median_ms * 1e3 - busy_us)}"
        )
        text += f"; host between the operators {duration(host_us)}"
    communication = _communication(time_split(result, slowest_rank(result)))
    return f"{text}; within the operators, {communication}" if communication else text


def _split(result: Result) -> str:
    split = time_split(result, slowest_rank(result))
    if split is None or not (split.compute_us or split.exposed_us):
        return ""
    text = ", ".join(filter(None, [f"compute {duration(split.compute_us)}", _communication(split)]))
    if split.compute_us > split.step_us * (1 + _TOLERANCE):
        return f"{text}; ops are timed in a separate pass, which was slower than the step"
    return f"{text}, idle {duration(split.idle_us)}"


def _communication(split: TimeSplit | None) -> str:
    if split is None or not (split.exposed_us or split.overlapped_us):
        return ""
    return (
        f"communication {duration(split.exposed_us)} exposed and {duration(split.overlapped_us)} overlapped"
    )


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
    outcome = {0: "no mismatch", 1: "1 mismatch"}.get(count, f"{count:,} mismatches")
    return outcome + (f" (checked: {', '.join(verification.checks)})" if verification.checks else "")
