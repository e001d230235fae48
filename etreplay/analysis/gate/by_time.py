"""The gate by time: a verdict on a new result against a base."""

import math
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from etreplay.analysis.diff.attribution import OpChange, attribute
from etreplay.analysis.diff.work import Figure, FigureName, is_same_work, work_figures
from etreplay.analysis.gate.comparability import (
    SetupDifference,
    check_comparable,
    inherited_warnings,
    knows_more_memory,
    low_coverage,
    other_shapes,
    replay_failures,
    setup_differences,
)
from etreplay.analysis.gate.evidence import Evidence, MachineChange, independent_evidence, with_scaled_ops
from etreplay.analysis.gate.host import HostChange, host_change, host_failures
from etreplay.analysis.stats import (
    Gate,
    Verdict,
    threshold_text,
    verdict_of,
)
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.results.model import Result, is_operator_benchmark

# These warnings do not bear on base against new.
_ABOUT_THE_ORIGINAL = (
    *("other_hardware", "other_gpu_state", "other_threads", "page_faults"),
    *("faster_than_original", "slower_than_original"),
)


@dataclass(frozen=True)
class Run:
    """One side of a comparison."""

    trace: str
    step_ms: float
    process_ms: list[float]  # One time for each process that counted.
    peak_bytes: int | None
    ops: int
    replayed: int
    recorded_ms: float | None  # The unprofiled step of the recorded program.


@dataclass(repr=False)
class Comparison:
    name: str
    verdict: Verdict  # `time_verdict`, or a regression if there are `failures`.
    change: float  # In the time of the ops alone.
    interval: tuple[float, float]
    confidence: float
    time_verdict: Verdict  # The verdict on `change` alone.
    failures: list[Notice]  # Other reasons to fail.
    memory_change: float | None
    gate: Gate
    method: str
    base: Run
    new: Run
    ops: list[OpChange]  # Up to 20 of the largest changes, by operator, shapes and labels.
    operators: list[OpChange]  # The same, summed by operator.
    modules: list[OpChange]
    differences: list[SetupDifference]  # In the two set-ups.
    warnings: list[Notice]
    machine: MachineChange | None  # How the time of the fixed reference workload changed.
    adjusted: bool  # `change` and the ops' times allow for the machine's change.
    unexplained: float | None  # The share of a change that the significant ops do not account for.
    work: dict[FigureName, Figure]  # By figure, such as `flops`. It is shown, and not gated.
    same_work: bool  # Both sides ran the same ops on the same shapes.
    host: HostChange | None  # The host's work between the ops.
    by: str = "time"

    @property
    def passed(self) -> bool:
        return self.gate.passes(self.verdict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            **asdict(self),
            "interval": list(self.interval),
        }


def compare_results(
    base: Result, new: Result, gate: Gate, sources: tuple[str, str] = ("the base result", "the new result")
) -> Comparison:
    """Compare results that were measured apart. `sources` name them in errors."""
    check_comparable(base, sources[0])
    check_comparable(new, sources[1])
    return judge(base, new, independent_evidence(base, new, gate.confidence), gate)


def judge(base: Result, new: Result, evidence: Evidence, gate: Gate) -> Comparison:
    """Step time is judged from `evidence`, and everything else from the results."""
    estimate = evidence.estimate
    time_verdict = verdict_of(estimate, gate.threshold)
    if evidence.objection and 1 + estimate.low <= evidence.excused * (1 + gate.threshold):
        time_verdict = "inconclusive"
    before, after = _summarize_run(base, evidence.base_ms), _summarize_run(new, evidence.new_ms)
    memory_change = None
    if before.peak_bytes and after.peak_bytes is not None and not knows_more_memory(base, new):
        memory_change = after.peak_bytes / before.peak_bytes - 1
    host = host_change(base, new)
    failures = host_failures(base, new, host, estimate.change, gate)
    failures += replay_failures(base, new) + _memory_failures(memory_change, gate)
    changed = time_verdict in ("regression", "improvement")
    step_delta_us = before.step_ms * estimate.change * 1e3 if changed else None
    timed = base, new
    if evidence.adjusted_ms:
        timed = with_scaled_ops(base, evidence.adjusted_ms[0]), with_scaled_ops(new, evidence.adjusted_ms[1])
    attribution = attribute(*timed, step_delta_us, gate)
    figures = {} if is_operator_benchmark(new) or is_operator_benchmark(base) else work_figures(base, new)
    warnings = [
        *evidence.warnings,
        *other_shapes(base, new),
        *_setup_warnings(base, new),
        *(each for each in inherited_warnings(base, new) if each.code not in _ABOUT_THE_ORIGINAL),
    ]
    if time_verdict == "inconclusive":
        cause = evidence.objection or "The timings are too noisy to confirm or rule out a regression."
        warnings.insert(0, Notice("inconclusive", f"{cause} {evidence.advice}"))
    elif time_verdict == "unchanged" and (coverage_notice := low_coverage(base, new)):
        time_verdict = "inconclusive"
        warnings.insert(0, coverage_notice)
    return Comparison(
        name=new.trace.name,
        verdict="regression" if failures else time_verdict,
        change=estimate.change,
        interval=(estimate.low, estimate.high),
        confidence=estimate.confidence,
        time_verdict=time_verdict,
        failures=failures,
        memory_change=memory_change,
        gate=gate,
        method=evidence.method,
        base=before,
        new=after,
        ops=attribution.ops,
        operators=attribution.operators,
        modules=attribution.modules,
        differences=setup_differences(base, new),
        warnings=warnings,
        machine=evidence.machine,
        adjusted=evidence.adjusted_ms is not None,
        unexplained=attribution.unexplained() if changed else None,
        work=figures,
        same_work=is_same_work(base, new, figures),
        host=host,
    )


def parse_gate(threshold: str | float, memory_threshold: str | float, fail_inconclusive: bool) -> Gate:
    return Gate(
        parse_threshold(threshold), parse_threshold(memory_threshold, "memory threshold"), fail_inconclusive
    )


def parse_threshold(value: str | float, name: str = "threshold") -> float:
    """The fraction meant by "5%", 5 or 0.05. A bare number is a percentage from 1 upwards."""
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{name} must be a percentage such as 5% or a fraction such as 0.05, not {text!r}.")
    return number / 100 if text.endswith("%") or number >= 1 else number


def _summarize_run(result: Result, process_ms: list[float]) -> Run:
    coverage, peak_bytes = result.coverage, result.memory.peak_bytes
    step_ms = geometric_mean(process_ms)
    recorded_ms = result.original.step_ms if result.original.source == "unprofiled" else None
    return Run(
        result.trace.name, step_ms, process_ms, peak_bytes, coverage.ops, coverage.replayed, recorded_ms
    )


def _memory_failures(change: float | None, gate: Gate) -> list[Notice]:
    if change is None or round(change, 9) <= gate.memory_threshold:
        return []
    limit = threshold_text(gate.memory_threshold)
    return [Notice("memory", f"Peak memory rose by {change:.1%}, past its threshold of {limit}.")]


def _setup_warnings(base: Result, new: Result) -> list[Notice]:
    warnings = []
    if base.environment.get("device") != new.environment.get("device"):
        message = "The results come from different devices, so a change may be the hardware's."
        warnings.append(Notice("other_device", message))
    if base.memory.peak_bytes is not None and new.memory.peak_bytes is None:
        warnings.append(Notice("no_memory", "The new result has no peak memory, so memory was not gated."))
    elif knows_more_memory(base, new):
        message = (
            "The base's peak memory is only a lower bound, so memory was not gated. Record the base again."
        )
        warnings.append(Notice("no_memory", message))
    return warnings
