"""The regression gate: a verdict on a new result against a base, or on two folders of results."""

import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from etreplay.analysis.attribution import OpChange, attribute
from etreplay.analysis.comparability import (
    SetupDifference,
    check_comparable,
    low_coverage,
    recording_warnings,
    setup_differences,
    work_failures,
)
from etreplay.analysis.evidence import Evidence, independent_evidence
from etreplay.analysis.reference import MachineChange
from etreplay.analysis.stats import (
    Gate,
    Verdict,
    verdict_of,
)
from etreplay.errors import InputError
from etreplay.files import uncompressed_name
from etreplay.results.file import load_result
from etreplay.results.model import Result
from etreplay.results.notice import Notice

_WORST_FIRST = ("regression", "inconclusive", "improvement", "unchanged")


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
    modules: list[OpChange]
    differences: list[SetupDifference]
    warnings: list[Notice]
    machine: MachineChange | None = None
    adjusted: bool = False  # `change` allows for the machine's.

    @property
    def passed(self) -> bool:
        if self.verdict == "inconclusive":
            return not self.gate.fail_inconclusive
        return self.verdict != "regression"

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
    time_verdict = "inconclusive" if evidence.objection else verdict_of(estimate, gate.threshold)
    before, after = _summarize_run(base, evidence.base_ms), _summarize_run(new, evidence.new_ms)
    memory_change = None
    if before.peak_bytes and after.peak_bytes is not None and not _knows_more_memory(base, new):
        memory_change = after.peak_bytes / before.peak_bytes - 1
    failures = work_failures(base, new) + _memory_failures(memory_change, gate)
    changed = time_verdict in ("regression", "improvement")
    step_delta_us = before.step_ms * estimate.change * 1e3 if changed else None
    attribution = attribute(base, new, step_delta_us, gate)
    warnings = [
        *evidence.warnings,
        *recording_warnings(base, new, estimate.change),
        *_inherited_warnings(base, new),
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
        adjusted=evidence.adjusted,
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


def _knows_more_memory(base: Result, new: Result) -> bool:
    """A true peak above a lower bound is no sign of a change."""
    rose = (new.memory.peak_bytes or 0) > (base.memory.peak_bytes or math.inf)
    return rose and base.memory.lower_bound and not new.memory.lower_bound


def _memory_failures(change: float | None, gate: Gate) -> list[Notice]:
    if change is None or round(change, 9) <= gate.memory_threshold:
        return []
    limit = f"{gate.memory_threshold * 100:g}%"
    return [Notice("memory", f"Peak memory rose by {change:.1%}, past its threshold of {limit}.")]


def _inherited_warnings(base: Result, new: Result) -> list[Notice]:
    """The results' own warnings, without those about the original, which do not affect base against new."""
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
    elif _knows_more_memory(base, new):
        message = (
            "The base's peak memory is only a lower bound, so memory was not gated. Record the base again."
        )
        warnings.append(Notice("no_memory", message))
    for notice in dict.fromkeys([*base.warnings, *new.warnings]):
        side = "Base" if notice not in new.warnings else "New" if notice not in base.warnings else "Both"
        if notice.code not in about_the_original:
            warnings.append(Notice(notice.code, f"{side}: {notice.message}"))
    return warnings


@dataclass(repr=False)
class Suite:
    """The comparisons of two folders, paired by file name, with one verdict.

    `name`, `change`, `interval` and `ops` are the worst result's, so a script can read it like a Comparison.
    """

    results: list[Comparison]  # The worst first. There is at least one.
    failures: list[Notice]  # Results that the new folder lacks.
    warnings: list[Notice]

    @property
    def verdict(self) -> Verdict:
        return "regression" if self.failures else self.results[0].verdict

    @property
    def passed(self) -> bool:
        return not self.failures and all(result.passed for result in self.results)

    @property
    def name(self) -> str:
        return self.results[0].name

    @property
    def change(self) -> float:
        return self.results[0].change

    @property
    def interval(self) -> tuple[float, float]:
        return self.results[0].interval

    @property
    def ops(self) -> list[OpChange]:
        return self.results[0].ops

    def to_dict(self) -> dict[str, Any]:
        results = [result.to_dict() for result in self.results]
        return {
            "verdict": self.verdict,
            "passed": self.passed,
            **{key: results[0][key] for key in ("name", "change", "interval", "ops")},
            "failures": [asdict(notice) for notice in self.failures],
            "warnings": [asdict(notice) for notice in self.warnings],
            "results": results,
        }


def compare_folders(base: Path, new: Path, gate: Gate) -> Suite:
    before, after = result_files(base), result_files(new)
    for folder, found in ((base, before), (new, after)):
        if not found:
            raise InputError(f"{folder} holds no .json result. Write some with: etreplay TRACE --json FILE")
    shared = sorted(before.keys() & after.keys())
    if not shared:
        raise InputError(
            f"{base} and {new} have no result of the same name. Results are paired by file name."
        )
    # Bonferroni's correction: a suite raises false alarms no more often than a single pair may.
    strict = replace(gate, confidence=1 - (1 - gate.confidence) / len(shared))
    results = []
    for name in shared:
        sources = str(before[name]), str(after[name])
        comparison = compare_results(load_result(sources[0]), load_result(sources[1]), strict, sources)
        results.append(replace(comparison, name=name.removesuffix(".json")))
    results.sort(key=lambda result: (_WORST_FIRST.index(result.verdict), -result.change))
    missing, added = sorted(before.keys() - after.keys()), sorted(after.keys() - before.keys())
    failures = [Notice("missing", f"{name} is in {base} but missing from {new}.") for name in missing]
    warnings = [Notice("no_base", f"{name} is not in {base}, so it was not gated.") for name in added]
    return Suite(results, failures, warnings)


def result_files(folder: Path) -> dict[str, Path]:
    """The results in a folder, by relative name without any compression suffix."""
    found: dict[str, Path] = {}
    for path in sorted(folder.rglob("*")):
        relative = path.relative_to(folder)
        name = uncompressed_name(relative.as_posix())
        if name.endswith(".json") and not (path.is_dir() or any(p.startswith(".") for p in relative.parts)):
            found.setdefault(name, path)
    return found
