"""The gate: a verdict on a new result against a base."""

import math
from dataclasses import asdict, dataclass
from statistics import geometric_mean
from typing import Any

from etreplay.analysis.attribution import OpChange, attribute
from etreplay.analysis.comparability import (
    SetupDifference,
    blind_spots,
    check_comparable,
    mostly_hidden,
    setup_differences,
    unsound_work,
)
from etreplay.analysis.evidence import Estimate, Gate, Verdict, independent_estimate, undisturbed, verdict_of
from etreplay.analysis.samples import repeat_medians
from etreplay.errors import InputError
from etreplay.results.model import Result
from etreplay.results.notice import Notice


@dataclass(frozen=True)
class Evidence:
    """Step times, and what follows from them. Another way of measuring brings its own."""

    estimate: Estimate
    base_ms: list[float]  # One figure for each process that counts.
    new_ms: list[float]
    method: str  # For people.
    advice: str  # What to do about an inconclusive verdict.
    warnings: tuple[Notice, ...] = ()


@dataclass(frozen=True)
class Run:
    """One side of a comparison."""

    trace: str
    step_ms: float
    process_ms: list[float]
    peak_bytes: int | None
    ops: int
    replayed: int
    recorded_ms: float | None  # The unprofiled step of the recorded program.


@dataclass(repr=False)
class Comparison:
    name: str
    verdict: Verdict  # `time_verdict`, or a regression if there are `failures`.
    change: float
    interval: tuple[float, float]
    confidence: float
    time_verdict: Verdict
    failures: list[Notice]  # Other than step time: memory, lost coverage, a salvaged trace, a mismatch.
    memory_change: float | None
    gate: Gate
    method: str
    base: Run
    new: Run
    ops: list[OpChange]
    operators: list[OpChange]
    differences: list[SetupDifference]
    warnings: list[Notice]

    @property
    def passed(self) -> bool:
        return self.verdict != "regression" and not (
            self.verdict == "inconclusive" and self.gate.fail_inconclusive
        )

    def to_dict(self) -> dict[str, Any]:
        return (
            {"verdict": self.verdict, "passed": self.passed}
            | asdict(self)
            | {"interval": list(self.interval)}
        )


def compare_results(
    base: Result, new: Result, gate: Gate, sources: tuple[str, str] = ("the base result", "the new result")
) -> Comparison:
    """Compare results that were measured apart. `sources` name them in errors."""
    check_comparable(base, sources[0])
    check_comparable(new, sources[1])
    return judge(base, new, independent_evidence(base, new, gate.confidence), gate)


def independent_evidence(base: Result, new: Result, confidence: float) -> Evidence:
    medians = repeat_medians(base), repeat_medians(new)
    kept, warnings = [], []
    for side, times, positions in zip(("base", "new"), medians, undisturbed(*medians), strict=True):
        kept.append([times[position] for position in positions])
        if left_out := ", ".join(f"{time:.4g}" for i, time in enumerate(times) if i not in positions):
            message = (
                f"Set aside from the {side} result as far slower than its other processes: {left_out} ms."
            )
            warnings.append(Notice("outlier", message))
    return Evidence(
        independent_estimate(kept[0], kept[1], confidence),
        kept[0],
        kept[1],
        method="Welch's interval on the logarithm of each process's median",
        advice=f"Replay both with --repeats {2 * max(map(len, medians))} or on a quieter machine, or use "
        "`etreplay ab`.",
        warnings=tuple(warnings),
    )


def judge(base: Result, new: Result, evidence: Evidence, gate: Gate) -> Comparison:
    """Step time is judged from `evidence`, and everything else from the results."""
    estimate = evidence.estimate
    time_verdict = verdict_of(estimate, gate.threshold)
    before, after = _run(base, evidence.base_ms), _run(new, evidence.new_ms)
    memory_change = None
    if before.peak_bytes and after.peak_bytes is not None:
        memory_change = after.peak_bytes / before.peak_bytes - 1
    failures = unsound_work(base, new) + _memory_failures(memory_change, gate)
    changed = time_verdict in ("regression", "improvement")
    step_delta_us = before.step_ms * estimate.change * 1e3 if changed else None
    attribution = attribute(base, new, step_delta_us, gate)
    warnings = [*evidence.warnings, *blind_spots(base, new, estimate.change), *_inherited_warnings(base, new)]
    if time_verdict == "inconclusive":
        message = f"The timings are too noisy to confirm or rule out a regression. {evidence.advice}"
        warnings.insert(0, Notice("inconclusive", message))
    elif time_verdict == "unchanged" and (hidden := mostly_hidden(base, new)):
        time_verdict = "inconclusive"
        warnings.insert(0, hidden)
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
        differences=setup_differences(base, new),
        warnings=warnings,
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


def _run(result: Result, process_ms: list[float]) -> Run:
    coverage, peak_bytes = result.coverage, result.memory.peak_bytes
    step_ms = geometric_mean(process_ms)
    recorded_ms = result.original.step_ms if result.original.source == "unprofiled" else None
    return Run(
        result.trace.name, step_ms, process_ms, peak_bytes, coverage.ops, coverage.replayed, recorded_ms
    )


def _memory_failures(change: float | None, gate: Gate) -> list[Notice]:
    if change is None or round(change, 9) <= gate.memory_threshold:
        return []
    limit = f"{gate.memory_threshold * 100:g}%"
    return [Notice("memory", f"Peak memory rose by {change:.1%}, past its threshold of {limit}.")]


def _inherited_warnings(base: Result, new: Result) -> list[Notice]:
    """Doubts about the original say nothing about base against new, so they are left behind."""
    about_the_original = (
        "other_hardware",
        "other_threads",
        "observer_overhead",
        "page_faults",
        "faster_than_original",
        "slower_than_original",
    )
    warnings = []
    if base.environment.get("device") != new.environment.get("device"):
        message = "The results come from different devices, so a change may be the hardware's."
        warnings.append(Notice("other_device", message))
    if base.memory.peak_bytes is not None and new.memory.peak_bytes is None:
        warnings.append(Notice("no_memory", "The new result has no peak memory, so memory was not gated."))
    for notice in dict.fromkeys([*base.warnings, *new.warnings]):
        side = "Base" if notice not in new.warnings else "New" if notice not in base.warnings else "Both"
        if notice.code not in about_the_original:
            warnings.append(Notice(notice.code, f"{side}: {notice.message}"))
    return warnings
