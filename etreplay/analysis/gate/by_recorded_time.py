"""The gate on two traces' own times. Each is one process, so their steps do not show all of the noise."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean, median_low
from typing import NamedTuple

from etreplay.analysis.diff.attribution import Attribution, OpChange, attribute
from etreplay.analysis.diff.batches import Batches, weigh
from etreplay.analysis.diff.pairs import Pair, pair_up
from etreplay.analysis.diff.recorded import Recorded, as_steps, step_us, without_profiler
from etreplay.analysis.diff.sides import mean_step
from etreplay.analysis.gate.by_time import Comparison, Run, memory_failures, with_batches
from etreplay.analysis.gate.comparability import (
    MORE_STEPS,
    VARYING_BATCHES,
    SetupDifference,
    differing,
    inherited_warnings,
)
from etreplay.analysis.stats import Estimate, Gate, inlier_positions, verdict_of
from etreplay.core.confidence import margin_of_steps
from etreplay.core.notice import Notice
from etreplay.results.costs import Cost
from etreplay.timeline.what_if import SHORT_US

# How far two processes of one program differ, as logarithms, once the host's common speed is allowed for.
_HOST_NOISE, _GPU_NOISE = 0.15, 0.02
_MOST_DRIFT = 2.0  # A machine's speed does not change by more.
_FEW_STEPS_NOISE = 0.10  # For a side with too few steps to show their spread.
_PROFILER = {"observer": "the trace observer", "with_stack": "with_stack", "record_shapes": "record_shapes"}
_ABOUT_THE_TIMES = (
    *("salvaged", "unreadable_file", "several_traces", "several_profiles", "kineto_other_run"),
    *("impossible_times", "older_recording", "short_recording", "profiler_stalled", "capture_unused"),
)


class _Measured(NamedTuple):
    """One rank's mean step on both sides."""

    costs: list[list[Cost]]
    samples_ms: list[list[float]]
    places_us: list[list[float]]  # The profiled time at each place.
    batches: Batches


def compare_recorded(base: Recorded, new: Recorded, gate: Gate) -> Comparison:
    rank, late = _ranks(base, new)
    measured = _measure(base, new, rank)
    pairs, times_us = pair_up(*measured.costs), [max(step_us(own), 1e-3) for own in measured.costs]
    speeds = _host_speeds(pairs)
    estimate, delta_us = _estimate(measured, speeds, gate), times_us[1] - times_us[0]
    attribution = attribute(pairs, delta_us, gate, speeds[1])
    if late is not None:
        attribution = _with_late_rank(attribution, base, new, late, gate)
    differences, verdict = (
        differing(*_comparable(base.setup, new.setup)),
        verdict_of(estimate, gate.threshold),
    )
    warnings = _setup_warnings(differences, are_profiled=not (base.unprofiled_ms and new.unprofiled_ms))
    if verdict == "inconclusive" or any(each.code == "other_profiler" for each in warnings):
        verdict = "inconclusive"
        warnings.insert(0, Notice("inconclusive", _why_open(measured.batches, speeds[1])))
    warnings += [
        each for each in inherited_warnings(base.warnings, new.warnings) if each.code in _ABOUT_THE_TIMES
    ]
    has_peaks = measured.batches.are_exact and base.peak_bytes and new.peak_bytes is not None
    memory_change = (new.peak_bytes or 0) / (base.peak_bytes or 1) - 1 if has_peaks else None
    failures = memory_failures(memory_change, gate)
    runs = [_run(*each) for each in zip((base, new), measured.costs, measured.samples_ms, strict=True)]
    return Comparison(
        name=new.name,
        verdict="regression" if failures else verdict,
        change=estimate.change,
        interval=(estimate.low, estimate.high),
        confidence=estimate.confidence,
        time_verdict=verdict,
        failures=failures,
        memory_change=memory_change,
        gate=gate,
        method="by recorded times, allowing for the noise between processes",
        base=runs[0],
        new=runs[1],
        **attribution._asdict(),
        differences=differences,
        warnings=warnings,
        machine=None,
        adjusted=False,
        unexplained=None,
        work={},
        same_work=all(pair.is_same_work for pair in pairs if pair.call.kind == "op"),
        host=None,
        batches=measured.batches.describe(),
        times="recorded",
    )


def _ranks(base: Recorded, new: Recorded) -> tuple[tuple[int, int], int | None]:
    """Each side's rank whose step is explained, and any other whose own work changed more."""
    before, after = base.own_work_us(), new.own_work_us()
    sign = 1 if new.profiled_us >= base.profiled_us else -1
    changes_us = {rank: sign * (after[rank] - before[rank]) for rank in after if rank in before}
    if not changes_us:
        return (min(before), min(after)), None
    usual_us = median_low(changes_us.values())
    usual = next(rank for rank, us in changes_us.items() if us == usual_us)
    late = max(changes_us, key=changes_us.__getitem__)
    return (usual, usual), None if late == usual else late


def _measure(base: Recorded, new: Recorded, ranks: tuple[int, int]) -> _Measured:
    places, periods_us = zip(
        *(side.places(rank) for side, rank in zip((base, new), ranks, strict=True)), strict=True
    )
    batches = weigh(as_steps(places[0], base.varies), as_steps(places[1], new.varies))
    costs = [
        mean_step(own, list(map(float, each.of_steps))) for own, each in zip(places, batches[:2], strict=True)
    ]
    samples_ms = [[fmean(each) / 1e3 for each in zip(*own, strict=False)] for own in periods_us]
    # The sizes of a recording's unprofiled steps are not known.
    if base.unprofiled_ms and new.unprofiled_ms and batches.are_exact and not (base.varies or new.varies):
        costs = [
            without_profiler(costs[0], base.unprofiled_ms * 1e3),
            without_profiler(costs[1], new.unprofiled_ms * 1e3),
        ]
        samples_ms = [base.samples_ms, new.samples_ms]
    if base.result or new.result:
        costs = [base.coarse(ranks[0], costs[0]), new.coarse(ranks[1], costs[1])]
    return _Measured(costs, samples_ms, [list(map(step_us, own)) for own in places], batches)


def _host_speeds(pairs: list[Pair]) -> list[float]:
    """How many times longer the host took over the calls that both sides have: the quartiles, by time."""
    ratios = sorted(
        (new.total_us / base.total_us, base.total_us)
        for base, new in pairs
        if base
        and new
        and base.is_on_host
        and base.shapes
        and (base.name, base.shapes) == (new.name, new.shapes)
        if min(base.total_us, new.total_us) > 0 and not base.name.startswith("before ")
    ) or [(1.0, 1.0)]
    reached_us = list(accumulate(time_us for _, time_us in ratios))
    found = (ratios[bisect_left(reached_us, share * reached_us[-1])][0] for share in (0.25, 0.5, 0.75))
    return [min(max(ratio, 1 / _MOST_DRIFT), _MOST_DRIFT) for ratio in found]


def _estimate(measured: _Measured, speeds: list[float], gate: Gate) -> Estimate:
    """If the calls that both sides have all changed alike, that is likely the machine's doing.

    So the interval is of the change without that. It is stretched to hold the change that the clocks show.
    """
    times_us = [max(step_us(own), 1e-3) for own in measured.costs]
    on_gpu = any(each.kernels for each in measured.costs[1])
    on_host_us = [
        sum(each.critical_us for each in own if each.is_on_host or each.kind == "loading" or not on_gpu)
        for own in measured.costs
    ]
    host_share = min(max(us / total for us, total in zip(on_host_us, times_us, strict=True)), 1.0)
    margin = math.hypot(_HOST_NOISE * host_share, _GPU_NOISE * (1 - host_share))
    if measured.batches.are_exact:
        base_ms, new_ms = ([max(ms, 1e-6) for ms in own] for own in measured.samples_ms)
        kept = zip((base_ms, new_ms), inlier_positions(base_ms, new_ms), strict=True)
        spreads = [margin_of_steps([[own[at] for at in positions]]) for own, positions in kept]
        margin = max(
            margin, math.hypot(*(_FEW_STEPS_NOISE * host_share if each is None else each for each in spreads))
        )
    estimate = Estimate.from_logs(math.log(times_us[1] / times_us[0]), margin, gate.confidence)
    if not measured.batches.are_exact:
        estimate = with_batches(estimate, measured.batches, measured.places_us, are_means=False)
    # A long gap or a loader may be asleep, which no machine speeds up.
    busy_us = sum(
        each.critical_us
        for each in measured.costs[1]
        if each.is_on_host and (each.kind == "op" or each.total_us < SHORT_US)
    )
    ratios = [1 + us / times_us[1] * (1 / speed - 1) for speed in speeds for us in (busy_us, on_host_us[1])]
    low, high = (1 + estimate.low) * min(ratios) - 1, (1 + estimate.high) * max(ratios) - 1
    return replace(estimate, low=min(low, estimate.change), high=max(high, estimate.change))


def _with_late_rank(found: Attribution, base: Recorded, new: Recorded, rank: int, gate: Gate) -> Attribution:
    """A wait for other ranks is named after what the one that changed most does."""
    if not any(row.part == "waiting" and row.significant for row in found.causes):
        return found
    pairs = pair_up(*_measure(base, new, (rank, rank)).costs)
    own = [pair for pair in pairs if pair.call.kind != "waiting"]

    def named(row: OpChange, causes: Sequence[OpChange]) -> OpChange:
        if not causes or causes[0].critical_us / (row.critical_us or math.inf) < 0.25:
            return row
        first = causes[0]
        what = f"host work {first.name}" if first.kind == "host" else first.name
        return replace(
            row, name=f"rank {rank}: {what}", shapes=first.shapes, module=first.module, source=first.source
        )

    causes = attribute(own, None, gate, _host_speeds(own)[1]).causes
    return found._replace(
        causes=[named(row, causes) if row.part == "waiting" else row for row in found.causes]
    )


def _comparable(base: dict[str, object], new: dict[str, object]) -> tuple[dict[str, object], ...]:
    """What only one side's files tell is no difference."""
    known = [name for name in base if base[name] is not None and new.get(name) is not None]
    return tuple({name: side[name] for name in known} for side in (base, new))


def _setup_warnings(differences: list[SetupDifference], are_profiled: bool) -> list[Notice]:
    warnings, by_name = [], {each.name: each for each in differences}
    if device := by_name.get("device"):
        message = f"The sides ran on {device.base} and on {device.new}, so a change may be the hardware's."
        warnings.append(Notice("other_device", message))
    if are_profiled and (settings := [text for name, text in _PROFILER.items() if name in by_name]):
        message = f"Only one side was profiled with {' or '.join(settings)}, which slows the host."
        warnings.append(Notice("other_profiler", message))
    return warnings


def _why_open(batches: Batches, speed: float) -> str:
    if not (batches.are_exact or batches.sizes):
        return f"{VARYING_BATCHES} {MORE_STEPS}"
    drift = (
        f", and the host took {speed - 1:+.0%} over the calls that both have"
        if abs(speed - 1) > _HOST_NOISE
        else ""
    )
    return f"Each side is only one process{drift}. `etreplay ab` times the two in turns."


def _run(side: Recorded, costs: list[Cost], samples_ms: list[float]) -> Run:
    step_ms, ops = step_us(costs) / 1e3, round(sum(cost.calls for cost in costs if cost.kind == "op"))
    return Run(side.name, step_ms, [step_ms], side.peak_bytes, ops, 0, side.unprofiled_ms, len(samples_ms))
