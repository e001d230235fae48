"""Which of a profile's steps count, the cycle that they form, and those that stand for the loop."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from statistics import fmean, median
from typing import NamedTuple

from etreplay.core.variation import MOST_CALLS, MOST_STEPS, StepSize, Variation, repeats_after
from etreplay.operators import traits
from etreplay.trace.events import Events
from etreplay.trace.model import OPTIMIZER_LABEL, STEP_LABEL, Trace
from etreplay.trace.steps import outermost_ops, usual_step

_UNLIKE = 0.02  # The share of their calls by which two steps differ. Less is logging and the like.
_LEAST_SAMPLE = 3  # Of two unlike steps, one is likelier a warm-up than a sample.
# A loader that packs documents makes more or fewer of these in each step.
_NO_WORK = traits.TAKES_A_PART | traits.RETURNS_ITEM


class Contents(NamedTuple):
    """What a step did, by which steps are told apart."""

    calls: Counter[str]
    updates: int  # The optimizer's.
    is_linked: bool  # It ran the trace's ops.
    is_lost: bool  # The profiler lost some of its kernels.
    size: StepSize

    def is_like(self, other: "Contents") -> bool:
        differing = (self.calls - other.calls).total() + (other.calls - self.calls).total()
        return self.updates == other.updates and differing <= _UNLIKE * max(
            self.calls.total(), other.calls.total()
        )


class Loop(NamedTuple):
    """The steps that count, as positions among the profile's, by their place in the cycle.

    If they differ and do not repeat, each has a place of its own.
    """

    places: list[list[int]]
    contents: list[Contents]  # Of a step at each place.
    variation: Variation | None = None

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


def find_loop(events: Events, world_size: int, recorded: Variation | None = None) -> Loop:
    """`recorded` is what the recorder found, which saw more steps than the profile has."""
    contents = [contents_of(events, *step[1:]) for step in events.steps]
    steps = list(range(len(contents)))
    for is_sound in (lambda each: each.calls, lambda each: each.is_linked, lambda each: not each.is_lost):
        steps = [step for step in steps if is_sound(contents[step])] or steps
    if variation := recorded:
        places = _by_place(steps, variation.period or len(contents))
    else:
        places, variation = _places(steps, contents)
    # The first step finds the GPU idle, and the ranks out of step, since starting a profiler takes long.
    if events.on_gpu or world_size > 1:
        if variation and not variation.period and len(places) > 2:
            places = [own for own in places if own != [0]]
        places = [[step for step in own if step] or own for own in places]
    return Loop(places, [contents[own[0]] for own in places], variation)


def variation_of(trace: Trace) -> Variation | None:
    if trace.recording and trace.recording.variation:
        return trace.recording.variation
    events = trace.baseline.events if trace.baseline else Events()
    return find_loop(events, trace.world_size).variation if len(events.steps) > 1 else None


def default_steps(trace: Trace, sizes: dict[int, int]) -> list[int]:
    """The numbers of the steps that a replay runs by default. `sizes` has the count of each step's ops."""
    if not sizes or (trace.job_steps and sizes.keys() >= set(trace.job_steps)):
        return list(trace.job_steps) if sizes else []
    if trace.recording and trace.recording.variation:
        return list(sizes)
    in_a_row = _one_round(trace) if len(sizes) > 1 and not trace.knows.true_dataflow else []
    return in_a_row if in_a_row and sizes.keys() >= set(in_a_row) else [usual_step(sizes, trace)]


def _one_round(trace: Trace) -> list[int]:
    """Of a profile whose steps differ, if it is small enough. It is best ended by an optimizer's update."""
    events = trace.baseline.events if trace.baseline else Events()
    if not events.steps or not (loop := find_loop(events, trace.world_size)).variation:
        return []
    most = MOST_CALLS * len(events.steps) // len(trace.nodes)
    count, steps = loop.variation.period or min(len(loop.places), MOST_STEPS, most), loop.steps
    runs = [range(first, first + count) for first in steps if set(range(first, first + count)) <= set(steps)]
    if not (runs and 1 < count <= most):
        return []
    updating = {
        step for own, each in zip(loop.places, loop.contents, strict=True) if each.updates for step in own
    }
    runs.sort(key=lambda run: 0 in run)  # The profile's first step is the coldest.
    run = next((each for each in runs if each[-1] in updating), runs[0])
    return [number for at in run if (number := events.steps[at].number) is not None]


def _places(steps: list[int], contents: list[Contents]) -> tuple[list[list[int]], Variation | None]:
    """First by their calls, and then by their shapes."""
    places = _cycle(steps, contents) or [_commonest(steps, contents)]
    if not places[0]:  # Each is of its own kind, as when a loop runs over the batch's length.
        whole = _whole(steps, contents)
        return ([[step] for step in whole], Variation()) if len(whole) >= _LEAST_SAMPLE else ([steps], None)
    if all(contents[own[0]].size.is_like(contents[step].size) for own in places for step in own):
        return places, Variation(len(places)) if len(places) > 1 else None
    sizes = {step: contents[step].size for step in sorted(step for own in places for step in own)}
    periods = range(len(places), min(len(sizes) // 2, MOST_STEPS) + 1, len(places))
    period = next((each for each in periods if repeats_after(sizes, each)), None)
    return _by_place(list(sizes), period or len(contents)), Variation(period)


def _by_place(steps: list[int], period: int) -> list[list[int]]:
    places = ([step for step in steps if (step - steps[0]) % period == at] for at in range(period))
    return [own for own in places if own]


def _whole(steps: list[int], contents: list[Contents]) -> list[int]:
    """Without the profile's first, which may warm up, and without a last one that was cut short."""
    later = [step for step in steps if step]
    is_cut = len(later) > 1 and 2 * contents[later[-1]].calls.total() < min(
        contents[step].calls.total() for step in later[:-1]
    )
    return later[:-1] if is_cut else later


def contents_of(events: Events, start_us: float, end_us: float) -> Contents:
    """Its kernels, or without a GPU its outermost ops. Which inner calls are kept depends on their times."""
    first, last = (bisect_left(events.calls, time, key=itemgetter(1)) for time in (start_us, end_us))
    calls = [call for call in events.calls[first:last] if not call.name.startswith(STEP_LABEL)]
    first, last = (bisect_left(events.runtime, time, key=itemgetter(1)) for time in (start_us, end_us))
    runtime = events.runtime[first:last]
    names = Counter(kernel.name for call in runtime for kernel in call.kernels)
    ops = [op for op in outermost_ops(calls) if op.name not in _NO_WORK]
    if not events.on_gpu:
        names.update(op.name for op in ops)
    updates = sum(call.name.startswith(OPTIMIZER_LABEL) for call in calls)
    is_linked = not calls or any(call.node for call in calls)
    size = StepSize()
    for call, count in Counter((op.name, op.shapes) for op in ops).items():
        size.add(*call, count)
    return Contents(names, updates, is_linked, any(call.is_lost for call in runtime), size)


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
    """Those of the commonest kind, if they are the majority."""
    kinds: list[list[int]] = []
    for step in steps:
        kind = next((each for each in kinds if contents[each[0]].is_like(contents[step])), None)
        kinds.append([step]) if kind is None else kind.append(step)
    commonest = max(kinds, key=len)
    return commonest if 2 * len(commonest) > len(steps) else []
