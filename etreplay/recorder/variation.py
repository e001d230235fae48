"""Finding out whether the program's steps differ, and how many in a row stand for them all.

One step has been saved by then, so a program that ends meanwhile loses nothing.
"""

from collections.abc import Callable, Generator, Mapping
from statistics import fmean
from typing import NamedTuple

from etreplay.core.variation import MOST_CALLS, MOST_SECONDS, MOST_STEPS, StepSize, Variation, repeats_after
from etreplay.recorder.measured_steps import MeasuredSteps, Step
from etreplay.recorder.ranks import Findings
from etreplay.recorder.step_times import slow_period, slow_steps

_WATCHED_STEPS = 20


class Signs(NamedTuple):
    """What the first steps show."""

    differ: bool  # The profiled ones, in their ops or shapes.
    has_slow_step: bool
    period: int  # That at which slow steps seem to come, or 0.
    most_steps: int  # That the limits allow.

    @classmethod
    def of(cls, sizes: Mapping[int, StepSize], times_ms: Mapping[int, float]) -> "Signs":
        calls = max((size.calls.total() for size in sizes.values()), default=0)
        most = min(MOST_CALLS / max(calls, 1), MOST_SECONDS * 1e3 / fmean([*times_ms.values()] or [1.0]))
        return cls(_odd_steps(sizes) > 0, bool(slow_steps(times_ms)), slow_period(times_ms, 2), int(most))

    @classmethod
    def of_job(cls, ranks: list[list[int]]) -> "Signs":
        differ, has_slow_step, period, most_steps = zip(*ranks or [[0, 0, 0, 0]], strict=True)
        return cls(any(differ), any(has_slow_step), max(period), min(most_steps))

    @property
    def are_clear(self) -> bool:
        """A single slow step is mostly noise, for which no program should have to run on."""
        return (self.differ or self.period > 0) and self.most_steps > 1


class Survey(NamedTuple):
    variation: Variation | None
    steps: int = 1  # So many are to be traced. The draft has their profile.


def survey(
    steps: MeasuredSteps,
    findings: Findings,
    signs: Signs,
    early_ms: Mapping[int, float],
    note: Callable[[bool], None],
) -> Generator[Step, None, Survey | None]:
    """None if it could not be finished. Every rank makes the same steps, and comes to the same answer.

    `note` is told whether they differ as soon as that is known, since the program may end at any step.
    """
    sizes, times_ms, period = dict(steps.tracer.sizes), dict(early_ms), 0
    steps.times.clear()
    if not signs.differ:
        yield from steps.repeat(min(_WATCHED_STEPS, signs.most_steps), steps.clocked)
        findings.post(slow_period(times_ms := times_ms | steps.times.all_ms(), 3))
        yield from steps.repeat(1)
        if not (period := max(findings.collect(), default=0)):
            return Survey(None)
        note(True)
    count = min(2 * period or MOST_STEPS, MOST_STEPS, signs.most_steps)
    yield from steps.profile(count, steps.clocked)
    if steps.profiled == count:
        steps.tracer.learn_from(steps.draft.kineto)
        sizes |= steps.tracer.sizes
        # Noise would hardly have gone on with the same rhythm.
        period *= slow_period(times_ms | steps.times.all_ms(), 4) == period
        findings.post(_periods(sizes, period or 1, count))
    else:
        findings.post(None)
    yield from steps.rest()
    if not (ranks := findings.collect()) or None in ranks or steps.program_ended:
        return None
    common = min(set.intersection(*map(set, ranks)), default=None)
    note(common != 1)
    return Survey(None) if common == 1 else Survey(Variation(common), common or count)


def _periods(sizes: Mapping[int, StepSize], least: int, most: int) -> list[int]:
    """Those that fit this rank's steps. One odd step among so many is taken for a single event."""
    are_alike = _odd_steps(sizes) <= (len(sizes) > MOST_STEPS)
    return [period for period in range(least, most + 1, least) if are_alike or repeats_after(sizes, period)]


def _odd_steps(sizes: Mapping[int, StepSize]) -> int:
    """How many are unlike the usual one."""
    every = list(sizes.values())
    return min((sum(not usual.is_like(each) for each in every) for usual in every[:2]), default=0)
