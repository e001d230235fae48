"""The times of the program's unprofiled steps, and the cycle in them if every few steps take longer."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, pairwise, product, takewhile
from statistics import fmean, median_low
from typing import NamedTuple

import torch

from etreplay.core.clock import Mark, StepClock, times_ms
from etreplay.core.gpu_state import GpuGauge, GpuState, typical_state
from etreplay.core.host import page_faults
from etreplay.core.variation import MOST_STEPS
from etreplay.torch_private.recording import gpus_in_use

_STEADY = 1.03  # Steps within this ratio are alike. With more noise than that, it could pass for a cycle.
_ALIKE = 2.0  # The most by which the delays of one cycle differ.
_SLOW, _SLOW_MS = 1.5, 0.5  # A step that stands out is so many times as long, and this much more.


class Cycle(NamedTuple):
    """As when a loop waits for the GPU in every tenth step, to log its loss."""

    steps: int
    slow_steps: range  # The numbers of those in one round. A wait within a step delays the next one too.
    extra_ms: float  # What the slow steps add to the mean.

    def is_slow(self, number: int) -> bool:
        return (number - self.slow_steps.start) % self.steps < len(self.slow_steps)


class _Timed(NamedTuple):
    number: int
    span: tuple[Mark, Mark]
    page_faults: int


class StepTimes:
    def __init__(self) -> None:
        self._steps: list[_Timed] = []
        self._gpus: list[int] = []
        self._clock = StepClock(())
        self._reached_ms: list[float] = []
        self._gauge: GpuGauge | None = None

    def __len__(self) -> int:
        return len(self._steps)

    @property
    def on_gpu(self) -> bool:
        return bool(self._gpus)

    def clear(self) -> None:
        self._steps, self._reached_ms = [], []

    @contextmanager
    def timing(self, number: int) -> Iterator[None]:
        if (gpus := gpus_in_use()) != self._gpus:
            self.clear()
            self._gpus, self._clock = gpus, StepClock(_streams(gpus))
            self._gauge = GpuGauge(torch.cuda.get_device_properties(gpus[0]).uuid) if gpus else None
        faults, start = page_faults(), self._clock.mark()
        yield
        self._steps.append(_Timed(number, (start, self._clock.mark()), page_faults() - faults))

    def latest_host_ms(self) -> float:
        start, end = self._steps[-1].span
        return (end.host_s - start.host_s) * 1e3

    def gpu_state(self) -> GpuState | None:
        """Ask just after the last timed step. Between two of them, it would hold the host up."""
        if not self._gauge:
            return None
        self._gauge.read()
        return typical_state(self._gauge.readings[-1:])

    def all_ms(self) -> dict[int, float]:
        return self.latest(len(self))[0]

    def all_faults(self) -> dict[int, int]:
        return {each.number: each.page_faults for each in self._steps}

    def latest(self, count: int, are_alike: bool = True) -> tuple[dict[int, float], int | None]:
        """Milliseconds by the step's number, and their typical page faults. It waits for the GPU."""
        steps = self._steps[-count:] if count else []
        times = times_ms([each.span for each in steps])
        counts = [each.page_faults for each in steps]
        faults = (typical_faults(counts) if are_alike else round(fmean(counts))) if steps else None
        return {each.number: round(ms, 4) for each, ms in zip(steps, times, strict=True)}, faults

    def cycle_so_far(self) -> Cycle | None:
        """Among the steps that the GPU has finished. This does not wait for the others."""
        unread = (each.span for each in self._steps[len(self._reached_ms) :])
        self._reached_ms += times_ms(list(takewhile(lambda span: span[1].is_reached, unread)))
        return find_cycle(self._reached_ms, self._steps[0].number) if self._reached_ms else None


def typical_faults(counts: list[int]) -> int:
    """A heap may be given back in only some steps, so it is a mean. One step may have done one-off work."""
    return round(fmean(sorted(counts)[1:-1] or [min(counts)]))


def faults_in_a_round(counts: Mapping[int, int], period: int | None) -> int | None:
    """The mean over the latest round, unless that is a part of the first, in which the heap grows."""
    numbers = sorted(number for number in counts if period and number >= period)
    return (
        round(fmean(counts[each] for each in numbers[-period:]))
        if period and len(numbers) >= period
        else None
    )


def in_rounds(times_ms: Mapping[int, float], first: int, period: int) -> list[float]:
    """Whole rounds of a cycle, each starting at the place of step `first`."""
    places = [
        [ms for number, ms in times_ms.items() if (number - first) % period == at] for at in range(period)
    ]
    return [ms for round_ms in zip(*places, strict=False) for ms in round_ms]


def slow_steps(times_ms: Mapping[int, float]) -> set[int]:
    """By number, those that stand out from the steps around them. A machine's speed changes more slowly."""
    around = {n: [times_ms[n + by] for by in (-2, -1, 1, 2) if n + by in times_ms] for n in times_ms}
    return {n for n, own in around.items() if own and times_ms[n] > _SLOW * median_low(own) + _SLOW_MS}


def slow_period(times_ms: Mapping[int, float], least_rounds: int) -> int:
    """After how many steps a slow one has come each time, or 0. One more slow step may be noise."""
    slow = slow_steps(times_ms)
    for period, one in product(range(2, MOST_STEPS + 1), sorted(slow)[:2]):
        due = {number for number in times_ms if (number - one) % period == 0}
        if len(due) >= least_rounds and due <= slow and len(slow - due) <= len(due) // 3:
            return period
    return 0


def is_steady(times_ms: Sequence[float]) -> bool:
    """Whether the fastest ones agree, as when the GPU sets the pace."""
    return len(times_ms) > 2 and _usual(times_ms) <= _STEADY * min(times_ms)


def find_cycle(times_ms: Sequence[float], first_number: int) -> Cycle | None:
    """The cycle of slow steps, if two runs of them lie among steady ones with no room for a third."""
    usual, count = _usual(times_ms), len(times_ms)
    groups = groupby(range(count), lambda at: times_ms[at] > _STEADY * usual)
    seen = [list(run) for is_slow, run in groups if is_slow]
    whole = [len(run) for run in seen if run[0] > 0 and run[-1] < count - 1]
    runs = [run for run in seen if whole and len(run) >= min(whole)]  # An edge may have cut one short.
    distances = {later[0] - earlier[0] for earlier, later in pairwise(runs)}
    if len(distances) != 1 or not is_steady(times_ms):
        return None
    steps, first = distances.pop(), first_number + runs[0][0]
    delays = [sum(times_ms[at] - usual for at in run) for run in runs]
    if seen[0][0] >= steps or count - seen[-1][0] > steps or max(delays) > _ALIKE * min(delays):
        return None
    return Cycle(steps, range(first, first + max(whole)), round(fmean(delays) / steps, 4))


def _usual(times_ms: Sequence[float]) -> float:
    """Below the median, since every other step may be slow."""
    return sorted(times_ms)[len(times_ms) // 3]


def _streams(gpus: list[int]) -> list[torch.cuda.Stream]:
    """The streams that the program may use. A step need not join its side streams before it ends."""
    held = [each for each in gc.get_objects() if type(each) is torch.cuda.Stream] if gpus else []
    own = [find(gpu) for gpu in gpus for find in (torch.cuda.current_stream, torch.cuda.default_stream)]
    return own + [each for each in held if each.device.index in gpus]
