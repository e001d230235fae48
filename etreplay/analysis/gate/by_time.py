"""The gate by time: a verdict on a new result against a base."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import fmean, geometric_mean
from typing import Any, Literal

from etreplay.analysis.diff.attribution import Attribution, OpChange, PartChange, attribute
from etreplay.analysis.diff.batches import Batches, weigh
from etreplay.analysis.diff.pairs import Part, pair_up
from etreplay.analysis.diff.sides import replayed_costs, steps_of
from etreplay.analysis.diff.work import Figure, FigureName, is_same_work, work_figures
from etreplay.analysis.gate.comparability import (
    MORE_STEPS,
    VARYING_BATCHES,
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
    Estimate,
    Gate,
    Verdict,
    threshold_text,
    verdict_of,
)
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.results.model import OpRow, Result, is_operator_benchmark

_BATCH_CONFIDENCE = 0.99  # Lengths have a long tail, which a few steps understate.
_NO_LIMIT = 10.0  # A margin, as a logarithm, that rules out nothing.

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
    steps: int | None = None  # By recorded times, how many `step_ms` rests on.


@dataclass(repr=False)
class Comparison:
    name: str
    verdict: Verdict  # `time_verdict`, or a regression if there are `failures`.
    change: float  # In the time of the ops alone, or by recorded times in that of the step.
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
    parts: dict[
        Part, PartChange
    ]  # `kernels`, `work`, `host`, `loading`, `transfer`, `waiting`, `overlap`, `other`.
    causes: list[OpChange]  # Up to 20 from all the parts, the likeliest first.
    lines: list[OpChange]  # The changes of `ops`, summed by source line.
    batches: str = ""  # How they were allowed for, if they vary.
    times: Literal["replayed", "recorded"] = "replayed"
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
    batches, estimate = _at_equal_batches(base, new, evidence.estimate)
    if estimate.margin > 2 * evidence.estimate.margin + gate.threshold:
        evidence = replace(evidence, objection=VARYING_BATCHES, excused=1.0, advice=MORE_STEPS)
    time_verdict = verdict_of(estimate, gate.threshold)
    if evidence.objection and 1 + estimate.low <= evidence.excused * (1 + gate.threshold):
        time_verdict = "inconclusive"
    before, after = _summarize_run(base, evidence.base_ms), _summarize_run(new, evidence.new_ms)
    memory_change = None
    if (
        before.peak_bytes
        and after.peak_bytes is not None
        and batches.are_exact
        and not knows_more_memory(base, new)
    ):
        memory_change = after.peak_bytes / before.peak_bytes - 1
    host = host_change(base, new)
    failures = host_failures(base, new, host, estimate.change, gate)
    failures += replay_failures(base, new) + memory_failures(memory_change, gate)
    changed = time_verdict in ("regression", "improvement")
    step_delta_us = before.step_ms * estimate.change * 1e3 if changed else None
    timed = base, new
    if evidence.adjusted_ms:
        timed = with_scaled_ops(base, evidence.adjusted_ms[0]), with_scaled_ops(new, evidence.adjusted_ms[1])
    ops_ms = before.step_ms, before.step_ms * (1 + estimate.change)
    attribution = _attribution(timed, batches, ops_ms, step_delta_us, gate)
    figures = {} if is_operator_benchmark(new) or is_operator_benchmark(base) else work_figures(base, new)
    warnings = [
        *evidence.warnings,
        *(other_shapes(base, new) if batches.are_exact else ()),
        *_setup_warnings(base, new),
        *(
            each
            for each in inherited_warnings(base.warnings, new.warnings)
            if each.code not in _ABOUT_THE_ORIGINAL
        ),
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
        **attribution._asdict(),
        differences=setup_differences(base, new),
        warnings=warnings,
        machine=evidence.machine,
        adjusted=evidence.adjusted_ms is not None,
        unexplained=attribution.unexplained() if changed else None,
        work=figures,
        same_work=is_same_work(base, new, figures),
        host=host,
        batches=batches.describe(),
    )


def with_batches(
    estimate: Estimate, batches: Batches, times: Sequence[Sequence[float]], are_means: bool
) -> Estimate:
    """`times` are each side's steps. With `are_means` the estimate is of their plain means, and is moved."""
    means = [weights.mean(own) for weights, own in zip(batches[:2], times, strict=True)]
    if min(*means, *map(fmean, times)) <= 0:
        return estimate.widened(_NO_LIMIT)
    shifts = [math.log(mean / fmean(own)) * are_means for mean, own in zip(means, times, strict=True)]
    margins = [
        w.margin(own, _BATCH_CONFIDENCE) / mean
        for w, own, mean in zip(batches[:2], times, means, strict=True)
    ]
    moved = Estimate.from_logs(
        math.log1p(estimate.change) + shifts[1] - shifts[0], estimate.margin, estimate.confidence
    )
    return moved.widened(min(math.hypot(*margins), _NO_LIMIT))


def _at_equal_batches(base: Result, new: Result, estimate: Estimate) -> tuple[Batches, Estimate]:
    sides = [steps_of(result, result.ops[0].rank if result.ops else 0) for result in (base, new)]
    batches = weigh(sides[0][1], sides[1][1])
    if batches.are_exact:
        return batches, estimate
    times = [_step_times(result, rows) for result, (rows, _) in zip((base, new), sides, strict=True)]
    return batches, with_batches(estimate, batches, times, are_means=True)


def _step_times(result: Result, steps: list[list[OpRow]]) -> list[float]:
    """In any unit. A compiled step has no times for single ops."""
    whole_ms = {number: kind.replay_ms or 0.0 for kind in result.kinds for number in kind.steps}
    by_ops = [sum(op.replay_us or 0.0 for op in own) for own in steps]
    return by_ops if any(by_ops) else [whole_ms.get(number, 0.0) for number in result.trace.steps] or [1.0]


def _attribution(
    results: tuple[Result, Result],
    batches: Batches,
    ops_ms: tuple[float, float],
    step_delta_us: float | None,
    gate: Gate,
) -> Attribution:
    # A compiled step has no times for single ops, which does not mean that they were removed.
    with_ops = all(any(op.replay_us is not None for op in result.ops) for result in results)
    with_host = all(result.whole_step for result in results)
    sides = (
        replayed_costs(result, list(map(float, weights.of_steps)), time_ms, with_ops, with_host)
        for result, weights, time_ms in zip(results, batches[:2], ops_ms, strict=True)
    )
    return attribute(pair_up(*sides), step_delta_us, gate)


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


def memory_failures(change: float | None, gate: Gate) -> list[Notice]:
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
