"""One side of a comparison by recorded times: a job's timeline, or what a result keeps of its original's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from etreplay.analysis.diff.batches import Steps
from etreplay.analysis.diff.sides import as_activity, mean_step, median_step, original_ops, steps_of
from etreplay.core.errors import InputError
from etreplay.core.notice import Notice
from etreplay.core.variation import Variation
from etreplay.results.costs import Cost
from etreplay.results.model import Result
from etreplay.timeline.activity import COMMUNICATION_PARTS, Account
from etreplay.timeline.costs import StepCosts
from etreplay.timeline.what_if import MOST_PROFILERS_SHARE, SHORT_US

Places = list[list[Cost]]  # A typical step at each place of the loop's cycle.


@dataclass
class Recorded:
    name: str
    accounts: Sequence[Account] = ()
    result: Result | None = None  # In place of `accounts`.
    unprofiled_ms: float | None = None
    samples_ms: list[float] = field(default_factory=list)  # The unprofiled steps, or the rounds of a cycle.
    yardstick_us: float | None = None  # The host's speed during those.
    peak_bytes: int | None = None
    setup: dict[str, Any] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)

    @classmethod
    def of_result(cls, result: Result, source: str) -> "Recorded":
        original = result.original
        if not (result.timeline and result.timeline.activities and original.profiled_step_ms):
            raise InputError(
                f"{source} has no timeline of its original, so it cannot be held against a trace's recorded "
                "times. Use --by work, or replay the other side too."
            )
        side = cls(result.trace.name, result=result, warnings=result.warnings)
        side.setup = {
            "device": original.device,
            "threads": original.threads,
            "ranks": result.trace.world_size,
        }
        side.setup["observer"] = original.op_source == "kineto+observer"
        if original.source == "unprofiled" and not (original.waited or original.mode):
            side.unprofiled_ms, side.samples_ms = original.step_ms, original.samples_ms
        return side

    @property
    def varies(self) -> bool:
        if self.result:
            return self.result.trace.varies
        return any(each.loop.variation == Variation(period=None) for each in self.accounts)

    @property
    def profiled_us(self) -> float:
        if self.result:
            return (self.result.original.profiled_step_ms or 0.0) * 1e3
        return max(each.loop.period(each.periods_us) for each in self.accounts)

    def own_work_us(self) -> dict[int, float]:
        """By rank, its step without the communication that nothing hid."""
        if self.result and self.result.timeline:
            return {
                each.rank: (each.step_ms - each.communication_ms) * 1e3
                for each in self.result.timeline.activities
            }
        if len(self.accounts) == 1:
            return {self.accounts[0].profile.rank: 0.0}
        return {
            each.profile.rank: sum(
                weight * time_us
                for step, weight in each.typical
                for name, time_us in each.parts_us(step).items()
                if name not in COMMUNICATION_PARTS
            )
            for each in self.accounts
        }

    def places(self, rank: int) -> tuple[Places, list[list[float]]]:
        """With the profiled times of the steps at each place, in microseconds."""
        if self.result:
            return _places_of_result(self.result, rank)
        account = self._account(rank)
        costs, steps = StepCosts(account), account.rank.steps
        periods_us = [[account.periods_us[at] for at in own] for own in account.loop.places]
        places = [median_step([costs.of(steps[at]) for at in own]) for own in account.loop.places]
        return [scaled(own, median(times)) for own, times in zip(places, periods_us, strict=True)], periods_us

    def coarse(self, rank: int, costs: list[Cost]) -> list[Cost]:
        """As a result would have that step."""
        if self.result:
            return costs
        ops = (cost for cost in costs if cost.kind == "op")
        return scaled(as_activity(ops, self._account(rank).activity()), step_us(costs))

    def _account(self, rank: int) -> Account:
        return next(each for each in self.accounts if each.profile.rank == rank)


def as_steps(places: Places, are_sample: bool) -> Steps:
    return Steps(
        [[(cost.name, cost.shapes) for cost in own if cost.kind == "op"] for own in places], are_sample
    )


def step_us(costs: Sequence[Cost]) -> float:
    return sum(cost.critical_us for cost in costs)


def scaled(costs: list[Cost], to_us: float) -> list[Cost]:
    """So that they add up to that."""
    factor = to_us / step_us(costs) if step_us(costs) > 0 else 1.0
    return [cost.times(factor) for cost in costs]


def without_profiler(costs: list[Cost], unprofiled_us: float) -> list[Cost]:
    """The profiler's cost lies in the host's short stretches. What is left over is the machine's drift."""
    are_short = [cost.kind == "host" and cost.total_us < SHORT_US for cost in costs]
    short_us = sum(cost.critical_us for cost, is_short in zip(costs, are_short, strict=True) if is_short)
    share = sorted((0.0, (step_us(costs) - unprofiled_us) / max(short_us, 1e-3), MOST_PROFILERS_SHARE))[1]
    return scaled(
        [cost.times(1 - share * is_short) for cost, is_short in zip(costs, are_short, strict=True)],
        unprofiled_us,
    )


def _places_of_result(result: Result, rank: int) -> tuple[Places, list[list[float]]]:
    assert result.timeline is not None
    activity = next(each for each in result.timeline.activities if each.rank == rank)
    steps = [list(original_ops(rows, activity.on_gpu)) for rows in steps_of(result, rank)[0]]
    if result.trace.varies and not result.trace.inferred_dataflow:  # Its ops' times are of other batches.
        mean = mean_step([as_activity(own, activity) for own in steps], [1 / len(steps)] * len(steps))
        times_us = [ms * 1e3 for ms in activity.periods_ms]
        return [scaled(mean, us) for us in times_us], [[us] for us in times_us]
    sums_us = [sum(op.total_us for op in own) for own in steps]
    places = [
        as_activity(own, activity, us / (fmean(sums_us) or 1.0))
        for own, us in zip(steps, sums_us, strict=True)
    ]
    factor = activity.step_ms * 1e3 / (fmean(map(step_us, places)) or 1.0)
    places = [scaled(own, step_us(own) * factor) for own in places]
    periods_us = [[ms * 1e3 for ms in activity.periods_ms]] if len(places) == 1 else []
    return places, periods_us or [[step_us(own)] for own in places]
