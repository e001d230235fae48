"""The change in step time between two results measured apart, on a machine that may have changed."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from operator import mul
from statistics import fmean, median

from etreplay.analysis.breakdown.parts import Bound, step_parts
from etreplay.analysis.stats import Estimate, independent_estimate, inlier_positions, repeat_medians
from etreplay.core.notice import Notice
from etreplay.results.model import OpRow, ReferenceTurn, Result, step_count

# The doubt that a change in the machine leaves, as a multiple of that change: after allowing for it, and
# without doing so. A step can follow the machine more closely than the reference does, or less.
_DOUBT_ADJUSTED, _DOUBT_UNADJUSTED = 0.15, 2.0
_NOTABLE_CHANGE = 0.05

_Sides = tuple[list[float], list[float]]
PARTS: tuple[Bound, ...] = ("compute", "memory", "host")

# If a part's time changes by more, another process has come or gone. Threads then wait for each other at
# every op, which can slow a step many times more than it slows the reference.
_LOAD_FACTOR = 2.0
_LEAST_TURNS = 4  # With fewer, the steps were over too soon to have met what the reference met.
_SOFTWARE = ("torch", "python", "cuda")

_Parts = dict[Bound, float]


@dataclass(frozen=True)
class MachineChange:
    """The reference's time in the new result over that in the base, minus one."""

    change: float  # Of its parts together, each weighed by its share of the step.
    parts: dict[Bound, float]  # For `compute`, `memory` and `host`.
    same_software: bool  # If not, the reference may show the very change that is being tested.

    @property
    def load_changed(self) -> bool:
        return any(abs(math.log1p(change)) > math.log(_LOAD_FACTOR) for change in self.parts.values())


@dataclass(frozen=True)
class Allowance:
    machine: MachineChange
    size: float  # How far the parts moved, in either direction: a weighted mean of logarithms.
    interruptions: float  # How much more of its time one side lost to brief stops than the other.
    # Each process's step time at the base's usual machine speed, where that can be worked out.
    adjusted_ms: tuple[list[float], list[float]] | None


@dataclass(frozen=True)
class Evidence:
    """The step times of both sides and the change estimated from them: what a gate decides on.

    `etreplay compare` makes it from independent runs, and `etreplay ab` from paired rounds.
    """

    estimate: Estimate
    base_ms: list[float]  # One time for each process, as measured, without outliers.
    new_ms: list[float]
    method: str  # How the interval was computed, as the report says it.
    advice: str  # What to do about an inconclusive verdict.
    warnings: tuple[Notice, ...] = ()
    machine: MachineChange | None = None
    # Every process's time, if the estimate allows for the machine's change.
    adjusted_ms: _Sides | None = None
    objection: str = ""  # Why no verdict may be drawn from it, unless the step rose by more than `excused`.
    excused: float = 1.0  # A ratio.


def independent_evidence(base: Result, new: Result, confidence: float) -> Evidence:
    """The change in step time, as measured or adjusted for the machine, whichever is more precise."""
    plain, found = plain_evidence(base, new, confidence), allowance(base, new)
    if found is None:
        return plain
    if found.machine.load_changed or not found.machine.same_software:
        return _beyond_allowing(plain, found)
    candidates = [doubting_evidence(plain, found), adjusted_evidence(base, new, confidence, found)]
    best = min(filter(None, candidates), key=lambda evidence: evidence.estimate.margin)
    if found.interruptions <= _NOTABLE_CHANGE:
        return best
    message = (
        f"Brief stops took {found.interruptions:.0%} more of the time on one side than on the other, as when "
        "another process runs now and then. The interval was widened for that."
    )
    return replace(best, warnings=(Notice("machine_changed", message), *best.warnings))


def plain_evidence(base: Result, new: Result, confidence: float) -> Evidence:
    measured = repeat_medians(base), repeat_medians(new)
    return _evidence(measured, measured, confidence, "each process's median")


def doubting_evidence(plain: Evidence, found: Allowance) -> Evidence:
    estimate = plain.estimate.widened(_DOUBT_UNADJUSTED * (found.size + found.interruptions))
    method = f"{plain.method}, widened by the machine's change"
    return replace(plain, estimate=estimate, method=method, machine=found.machine)


def adjusted_evidence(base: Result, new: Result, confidence: float, found: Allowance) -> Evidence | None:
    if found.adjusted_ms is None or min(map(min, found.adjusted_ms)) < 1e-9:
        return None
    measured = repeat_medians(base), repeat_medians(new)
    evidence = _evidence(measured, found.adjusted_ms, confidence, "each process's time over its reference's")
    estimate = evidence.estimate.widened(_DOUBT_ADJUSTED * found.size)
    estimate = estimate.widened(_DOUBT_UNADJUSTED * found.interruptions)
    return replace(evidence, estimate=estimate, machine=found.machine, adjusted_ms=found.adjusted_ms)


def _beyond_allowing(plain: Evidence, found: Allowance) -> Evidence:
    machine = found.machine
    part = max(machine.parts, key=lambda each: max(1 + machine.parts[each], 1 / (1 + machine.parts[each])))
    if machine.load_changed:
        objection = (
            f"The machine changed too much to allow for: the {part} part of a fixed reference took "
            f"{1 + machine.parts[part]:.2f} times as long beside the new steps."
        )
        advice = "Replay both under the same load, or use `etreplay ab`."
        slowdown = max(1 + max(machine.parts.values()), 1.0) * math.exp(found.interruptions)
        excused = slowdown**_DOUBT_UNADJUSTED
        return replace(plain, machine=machine, objection=objection, excused=excused, advice=advice)
    message = (
        f"A fixed reference changed by {machine.change:+.1%}. That may be the machine's doing or the other "
        "software's, so it was not allowed for. `etreplay ab` can tell the two apart."
    )
    notices = [Notice("machine_changed", message)] if abs(machine.change) > _NOTABLE_CHANGE else []
    return replace(plain, machine=machine, warnings=(*notices, *plain.warnings))


def _evidence(measured: _Sides, judged: _Sides, confidence: float, subject: str) -> Evidence:
    kept, warnings = inlier_positions(*judged), []
    for side, times, positions in zip(("base", "new"), measured, kept, strict=True):
        if left_out := ", ".join(f"{time:.4g}" for i, time in enumerate(times) if i not in positions):
            message = (
                f"Set aside from the {side} result as far slower than its other processes: {left_out} ms."
            )
            warnings.append(Notice("outlier", message))

    def inliers(sides: _Sides) -> _Sides:
        return [sides[0][i] for i in kept[0]], [sides[1][i] for i in kept[1]]

    return Evidence(
        independent_estimate(*inliers(judged), confidence),
        *inliers(measured),
        method=f"Welch's interval on the logarithm of {subject}",
        advice=f"Replay both with --repeats {2 * max(map(len, measured))} or on a quieter machine, or use "
        "`etreplay ab`.",
        warnings=tuple(warnings),
    )


def allowance(base: Result, new: Result) -> Allowance | None:
    """How the machine changed. None unless both have a reference, on like devices and threads."""
    sides = _turns(base), _turns(new)
    if not all(sides) or _differ(base, new, "device", "threads"):
        return None
    before, after = map(_usual_us, sides)
    ratios = {part: after[part] / before[part] for part in PARTS}
    known = _shares(base), _shares(new)
    shares = known[1] or dict.fromkeys(PARTS, 1 / len(PARTS))
    machine = MachineChange(
        sum(shares[part] * ratios[part] for part in PARTS) - 1,
        {part: ratio - 1 for part, ratio in ratios.items()},
        not _differ(base, new, *_SOFTWARE) and not _tuned_otherwise(base, new),
    )
    size = sum(shares[part] * abs(math.log(ratios[part])) for part in PARTS)
    adjusted_ms = None
    if known[0] and known[1] and min(len(turns) for side in sides for turns in side) >= _LEAST_TURNS:
        adjusted_ms = _adjusted_ms(base, known[0], before), _adjusted_ms(new, shares, before)
    return Allowance(machine, size, abs(_interrupted(sides[1]) - _interrupted(sides[0])), adjusted_ms)


def with_scaled_ops(result: Result, adjusted_ms: list[float]) -> Result:
    """Op times at the speed of `adjusted_ms`, or every op would seem to have changed with the machine.

    Ops are timed after the steps, at yet another speed. On a CPU they make up the step, so they are scaled to
    add up to it. Elsewhere they are scaled as the step was.
    """
    timed = [op.repeats_us for op in result.ops if len(op.repeats_us or ()) == len(adjusted_ms)]
    totals_ms = [sum(times) / 1e3 / step_count(result) for times in zip(*filter(None, timed), strict=True)]
    if result.collectives or result.step.rank_median_ms or any(op.clock == "device" for op in result.ops):
        totals_ms = repeat_medians(result)
    if not totals_ms or min(totals_ms) <= 0:
        return result
    scales = [adjusted / total for adjusted, total in zip(adjusted_ms, totals_ms, strict=True)]

    def scaled(op: OpRow) -> OpRow:
        if not op.repeats_us or len(op.repeats_us) != len(scales):
            return op
        times_us = list(map(mul, op.repeats_us, scales))
        return replace(op, replay_us=median(times_us), repeats_us=times_us)

    return replace(result, ops=list(map(scaled, result.ops)))


def _differ(base: Result, new: Result, *names: str) -> bool:
    return any(base.environment.get(name) != new.environment.get(name) for name in names)


def _tuned_otherwise(base: Result, new: Result) -> bool:
    return all("variables" in each.environment for each in (base, new)) and _differ(base, new, "variables")


def _turns(result: Result) -> list[list[ReferenceTurn]]:
    """The reference's turns in each repeat. Empty if they miss a step, as after samples were edited."""
    repeats = result.step.reference or []
    counts = [sum(turn.steps for turn in turns) for turns in repeats]
    is_whole = all(counts) and counts == [len(samples) for samples in result.step.samples_ms]
    is_sound = all(
        1e-6 < _time_us(turn, part) < 1e12 and (turn.steps > 0 if index else turn.steps == 0)
        for turns in repeats
        for index, turn in enumerate(turns)
        for part in PARTS
    )
    return repeats if is_whole and is_sound else []


def _time_us(turn: ReferenceTurn, part: Bound) -> float:
    return getattr(turn, f"{part}_us")


def _usual_us(repeats: list[list[ReferenceTurn]]) -> _Parts:
    return {
        part: median(median(_time_us(turn, part) for turn in turns) for turns in repeats) for part in PARTS
    }


def _interrupted(repeats: list[list[ReferenceTurn]]) -> float:
    """Brief stops hit every long step but only some turns, so medians miss them.

    The memory part is otherwise the steadiest, and they show as the excess of its mean over its median.
    """
    times = ([turn.memory_us for turn in turns] for turns in repeats)
    return median(math.log(fmean(own) / median(own)) for own in times)


def _shares(result: Result) -> _Parts | None:
    """Each bound's share of the step. The reference lacks communication, which is left out."""
    parts = step_parts(result, whole=False)
    times = parts.by_bound() if parts and parts.ops else {}
    total_us = sum(times.get(part, 0.0) for part in PARTS)
    return {part: times.get(part, 0.0) / total_us for part in PARTS} if total_us else None


def _adjusted_ms(result: Result, shares: _Parts, usual_us: _Parts) -> list[float]:
    """Each repeat's step time at the usual speed, judged by the turns around each run of steps."""
    adjusted = []
    for samples_ms, turns in zip(result.step.samples_ms, _turns(result), strict=True):
        speeds = [
            sum(shares[part] * usual_us[part] / _time_us(turn, part) for part in PARTS) for turn in turns
        ]
        ends = list(accumulate(turn.steps for turn in turns))
        stretches = zip(pairwise(ends), pairwise(speeds), strict=True)
        adjusted.append(median(fmean(samples_ms[slice(*span)]) * fmean(around) for span, around in stretches))
    return adjusted
