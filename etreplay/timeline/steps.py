"""Which of a profile's steps count, the cycle that they form, and their time as one period."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from statistics import fmean, median
from typing import NamedTuple

from etreplay.timeline.model import RankProfile
from etreplay.trace.events import Events
from etreplay.trace.model import OPTIMIZER_LABEL, STEP_LABEL
from etreplay.trace.steps import outermost_ops

_UNLIKE = 0.02  # The share of their calls by which two steps differ. Less is logging and the like.


class Contents(NamedTuple):
    """What a step did, by which steps are told apart."""

    calls: Counter[str]
    updates: int  # The optimizer's.
    is_linked: bool  # It ran the trace's ops.
    is_lost: bool  # The profiler lost some of its kernels.

    def is_like(self, other: "Contents") -> bool:
        differing = (self.calls - other.calls).total() + (other.calls - self.calls).total()
        return self.updates == other.updates and differing <= _UNLIKE * max(
            self.calls.total(), other.calls.total()
        )


class Loop(NamedTuple):
    """The steps that count, as positions among the profile's, by their place in the cycle."""

    places: list[list[int]]
    contents: list[Contents]  # Of a step at each place.

    @property
    def steps(self) -> list[int]:
        return sorted(step for own in self.places for step in own)

    def like(self, step: int) -> list[int]:
        """Those at its place in the cycle. A profile's first step may not count itself."""
        return next(
            (own for own in self.places if step in own or (len(self.places) in own and not step)), [step]
        )

    def period(self, times: Sequence[float]) -> float:
        """Of the times of all steps, the mean over the cycle. At each place an outlier does not count."""
        return fmean(median(times[step] for step in own) for own in self.places)

    def typical(self, times: Sequence[float]) -> list[tuple[int, float]]:
        """The steps that make up `period`, each with its weight."""
        ranked = (sorted(own, key=times.__getitem__) for own in self.places)
        middles = [own[(len(own) - 1) // 2 : len(own) // 2 + 1] for own in ranked]
        return [(step, 1 / len(own) / len(middles)) for own in middles for step in own]


def find_loop(profile: RankProfile) -> Loop:
    events = profile.events
    contents = [_contents(events, *step[1:]) for step in events.steps]
    if profile.only_chosen and (chosen := chosen_step(profile)) is not None:
        return Loop([[chosen]], [contents[chosen]])
    steps = list(range(len(contents)))
    for is_sound in (lambda each: each.calls, lambda each: each.is_linked, lambda each: not each.is_lost):
        steps = [step for step in steps if is_sound(contents[step])] or steps
    places = _cycle(steps, contents) or [_commonest(steps, contents)]
    # The first step finds the GPU idle, and the ranks out of step, since starting a profiler takes long.
    if events.on_gpu or profile.world_size > 1:
        places = [[step for step in own if step] or own for own in places]
    return Loop(places, [contents[own[0]] for own in places])


def chosen_step(profile: RankProfile) -> int | None:
    steps, at_us = profile.events.steps, profile.chosen_us
    holding = (
        at for at, step in enumerate(steps) if at_us is not None and step.start_us <= at_us < step.end_us
    )
    return next(holding, None)


def _contents(events: Events, start_us: float, end_us: float) -> Contents:
    """Its kernels, or without a GPU its outermost ops. Which inner calls are kept depends on their times."""
    first, last = (bisect_left(events.calls, time, key=itemgetter(1)) for time in (start_us, end_us))
    calls = [call for call in events.calls[first:last] if not call.name.startswith(STEP_LABEL)]
    first, last = (bisect_left(events.runtime, time, key=itemgetter(1)) for time in (start_us, end_us))
    runtime = events.runtime[first:last]
    names = Counter(kernel.name for call in runtime for kernel in call.kernels)
    if not events.on_gpu:
        names.update(name for _, name in outermost_ops(calls))
    updates = sum(call.name.startswith(OPTIMIZER_LABEL) for call in calls)
    is_linked = not calls or any(call.node for call in calls)
    return Contents(names, updates, is_linked, any(call.is_lost for call in runtime))


def _cycle(steps: list[int], contents: list[Contents]) -> list[list[int]] | None:
    """The steps at each place. A profile's first and last steps may be unlike any other."""
    for own in (steps, steps[:-1], steps[1:], steps[1:-1]):
        # A pattern must come twice, unless it is that of the optimizer's updates.
        accumulates = {bool(contents[step].updates) for step in own} == {True, False}
        for length in range(1, (len(own) if accumulates else len(own) // 2) + 1):
            places = [[step for step in own if (step - own[0]) % length == at] for at in range(length)]
            repeats = all(contents[each[0]].is_like(contents[step]) for each in places for step in each)
            is_shown = length < len(own) or sum(bool(contents[step].updates) for step in own) == 1
            if repeats and is_shown and all(places):
                return places if length > 1 else None
    return None


def _commonest(steps: list[int], contents: list[Contents]) -> list[int]:
    """Those of the commonest kind, or all if each is of its own, as when batches vary in length."""
    kinds: list[list[int]] = []
    for step in steps:
        kind = next((each for each in kinds if contents[each[0]].is_like(contents[step])), None)
        kinds.append([step]) if kind is None else kind.append(step)
    commonest = max(kinds, key=len)
    return commonest if 2 * len(commonest) > len(steps) else steps
