"""The gate that needs no clock: a verdict on what a new step does against what the base did."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from etreplay.analysis.diff.work import (
    Cause,
    Figure,
    FigureName,
    describe_batches,
    grown_unknowns,
    is_same_work,
    work_figures,
)
from etreplay.analysis.gate.comparability import (
    MORE_STEPS,
    VARYING_BATCHES,
    SetupDifference,
    inherited_warnings,
    low_coverage,
    other_shapes,
    setup_differences,
    trace_failures,
)
from etreplay.analysis.stats import Gate, Verdict, threshold_text
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.text import first_few
from etreplay.results.model import WITHHELD, Result, is_operator_benchmark, lost_ops

FIGURE_TITLES: dict[FigureName, str] = {
    "flops": "FLOPs",
    "bytes": "bytes moved",
    "ops": "computing ops",
    "host_syncs": "host synchronisations",
    "communication_bytes": "communication volume",
    "peak_bytes": "estimated peak memory",
}
_LISTED = 5
_CHOOSES_THE_WORK = (
    *("trace.world_size", "environment.torch", "environment.etreplay"),
    *(f"settings.{name}" for name in ("device", "step", "subgraph", "ops", "skip", "imports", "rank")),
)
# Warnings that bear on what a trace holds. The others are about a replay's times.
_ABOUT_THE_WORK = (
    *("guessed_steps", "hidden_work", "kineto_only", "list_cut_short", "mended_tree"),
    *("recording_other_run", "repaired", "short_recording", "unreadable_file"),
)


@dataclass(repr=False)
class WorkComparison:
    """`change`, `ops` and `modules` are those of the `leading` figure."""

    name: str
    verdict: Verdict
    leading: FigureName | None  # The first figure that passed its threshold, or else that changed at all.
    change: float | None
    ops: list[Cause]
    modules: list[Cause]
    work: dict[FigureName, Figure]
    same_work: bool
    risen: list[FigureName]  # The figures that passed their thresholds.
    failures: list[Notice]
    unseen: list[str]  # What this verdict says nothing about.
    gate: Gate
    differences: list[SetupDifference]
    warnings: list[Notice]
    batches: str = ""  # How they were allowed for, if they vary.
    interval: None = None  # Always None.
    by: str = "work"

    @property
    def passed(self) -> bool:
        return self.gate.passes(self.verdict)

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "passed": self.passed, **asdict(self)}


def compare_work(base: Result, new: Result, gate: Gate, sources: tuple[str, str]) -> WorkComparison:
    """`sources` name the results in errors."""
    for result, source in zip((base, new), sources, strict=True):
        if is_operator_benchmark(result) or not result.ops:
            what = "is a benchmark of single operators" if result.ops else "lists no ops"
            raise InputError(f"{source} {what}. Save a step with: etreplay TRACE --dry-run --json FILE")
        if len(result.ops) < result.coverage.ops:
            raise InputError(f"{source} is damaged: it lists only some of its ops. Save it again.")
    base, new = _with_kernels(base), _with_kernels(new)
    figures, batches = work_figures(base, new), describe_batches(base, new)
    warnings = [] if batches else other_shapes(base, new)
    if len({(each.memory.lower_bound, each.trace.inferred_dataflow) for each in (base, new)}) > 1:
        figures.pop("peak_bytes", None)
    risen = [name for name, figure in figures.items() if figure.rose_past(threshold_of(name, gate))]
    fallen = [name for name, figure in figures.items() if figure.fell_past(threshold_of(name, gate))]
    failures = [*(_failure(name, figures[name], gate) for name in risen), *trace_failures(base, new)]
    failures += _lost_ranks(base, new)
    doubts = [
        *_undecided(figures, gate),
        *_unknown_growth(base, new),
        *_not_counted(figures),
        *filter(None, [low_coverage(base, new)]),
    ]
    verdict: Verdict = "improvement" if fallen else "unchanged"
    if failures or doubts:
        verdict = "regression" if failures else "inconclusive"
        warnings[:0] = [] if failures else doubts
    changed = [name for name, figure in figures.items() if figure.base != figure.new]
    leading = next(iter(risen or fallen or changed), None)
    first = figures[leading] if leading else Figure(0, 0, 0.0, 0)
    warnings += [
        notice for notice in inherited_warnings(base.warnings, new.warnings) if notice.code in _ABOUT_THE_WORK
    ]
    return WorkComparison(
        name=new.trace.name,
        verdict=verdict,
        leading=leading,
        change=first.change,
        ops=first.ops,
        modules=first.modules,
        work=figures,
        same_work=is_same_work(base, new, figures),
        risen=risen,
        failures=failures,
        unseen=_unseen(base, new),
        gate=gate,
        differences=[row for row in setup_differences(base, new) if row.name in _CHOOSES_THE_WORK],
        warnings=warnings,
        batches=batches,
    )


def _with_kernels(result: Result) -> Result:
    """A Triton kernel's work is counted from its source, whether or not that may be run here."""
    coverage = result.coverage
    counted = {(s.rank, s.node) for s in coverage.skipped if s.reason.startswith(WITHHELD)}
    skipped = [each for each in coverage.skipped if (each.rank, each.node) not in counted]
    ops = [replace(op, status="replayed") if (op.rank, op.node) in counted else op for op in result.ops]
    coverage = replace(coverage, skipped=skipped, replayed=coverage.ops - len(skipped))
    return replace(result, ops=ops, coverage=coverage)


def threshold_of(name: FigureName, gate: Gate) -> float:
    return gate.memory_threshold if name == "peak_bytes" else gate.threshold


def _failure(name: FigureName, figure: Figure, gate: Gate) -> Notice:
    rise = f"from 0 to {figure.new:,.10g}" if figure.change is None else f"by {figure.change:.1%}"
    limit = threshold_text(threshold_of(name, gate))
    message = f"The step's {FIGURE_TITLES[name]} rose {rise}, past the threshold of {limit}."
    return Notice("memory" if name == "peak_bytes" else "more_work", message)


def _lost_ranks(base: Result, new: Result) -> list[Notice]:
    before, after = ({op.rank for op in result.ops} for result in (base, new))
    if new.settings.get("rank") is None or before <= after:
        return []
    message = (
        "The new run is one rank alone, and lacks others that the base has. Give both runs the same --rank."
    )
    return [Notice("lost_coverage", message)]


def _undecided(figures: dict[FigureName, Figure], gate: Gate) -> list[Notice]:
    titles = [
        FIGURE_TITLES[name] for name, each in figures.items() if each.may_have_risen(threshold_of(name, gate))
    ]
    message = f"{VARYING_BATCHES} That leaves open whether these rose: {', '.join(titles)}. {MORE_STEPS}"
    return [Notice("inconclusive", message)] if titles else []


def _unknown_growth(base: Result, new: Result) -> list[Notice]:
    if not (names := grown_unknowns(base, new)):
        return []
    listed = first_few(names, _LISTED)
    message = f"Ops whose cost cannot be counted were added or grew: {listed}. Judge this change by time."
    return [Notice("inconclusive", message)]


def _not_counted(figures: dict[FigureName, Figure]) -> list[Notice]:
    notices = []
    if "bytes" not in figures:
        message = (
            "One result is from a release that did not count bytes moved, computing ops and host "
            "synchronisations, so those were not gated. Save it again; a --dry-run will do."
        )
        notices.append(Notice("inconclusive", message))
    if "peak_bytes" not in figures:
        message = (
            "The two sides' peaks come from different kinds of trace, so memory was not gated. Make both "
            "with `etreplay record`."
        )
        notices.append(Notice("no_memory", message))
    return notices


def _unseen(base: Result, new: Result) -> list[str]:
    unseen = [
        "A slower kernel for the same work, as after another memory layout, mode, torch or driver.",
        "Time in Python or in loading data, and torch.cuda.synchronize(), which no trace holds.",
    ]
    if any(each.memory.lower_bound or each.trace.inferred_dataflow for each in (base, new)):
        unseen.append("A tensor that is kept longer than it is needed. `etreplay record` would save that.")
    if skipped := len(lost_ops(new)):
        unseen.append(f"The FLOPs within {skipped:,} op(s) that cannot run here, whose bytes are a guess.")
    return unseen
