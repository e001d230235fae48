"""Running steps as the original's loop did: on a GPU back to back, with the host far ahead."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from statistics import fmean, median

import torch

from etreplay.core.clock import Mark, StepClock, times_ms
from etreplay.core.collector import collector_paused
from etreplay.core.gpu_state import GpuGauge
from etreplay.core.host import page_faults
from etreplay.core.progress import progress
from etreplay.core.recorded import rounded_up
from etreplay.core.yardstick import Settled, Settling
from etreplay.measure.peers import Peers
from etreplay.program.codegen import generate
from etreplay.program.model import Program
from etreplay.program.passes.marks import with_marks
from etreplay.program.passes.streams import unjoined_streams
from etreplay.runtime.inputs import Inputs
from etreplay.runtime.timing import synchronize

Step = Callable[[], object]
Around = Callable[[], AbstractContextManager[None]]

_STEPS_PER_RUN = 10  # Made-up weights drift, so they are restored after so many updates.
_RESTORE_SAMPLES, _LAP_ROUNDS = 5, 3


class Loop:
    """Inputs are restored between runs of steps. Nothing runs ahead on a CPU, so there a run is one step."""

    def __init__(self, program: Program, inputs: Inputs, peers: Peers) -> None:
        self._program, self._inputs, self._peers = program, inputs, peers
        self._gpus = [device for device in program.placement.devices if device.type == "cuda"]
        [self._runs_ahead] = peers.combine([bool(self._gpus)], "max")
        self.steps_per_run = _STEPS_PER_RUN if self._runs_ahead else 1
        self._rehearsed = 1  # So many steps in a row are known to keep their values in range.
        self.page_faults: list[int] = []  # In one step of each run.
        self.gauge = GpuGauge(torch.cuda.get_device_properties(self._gpus[0]).uuid) if self._gpus else None

    def time(self, cycle: Sequence[Step], count: int, label: str, lead_in: int = 1) -> list[float]:
        """Milliseconds from each step's end to the next one's. Every rank must ask for the same.

        The steps of `cycle` take turns, and each is given their mean. On a GPU, `lead_in` more come first
        in a run, to fill its queue.
        """
        samples_ms: list[float] = []
        lead_in, length = lead_in if self._runs_ahead else 0, len(cycle)
        with collector_paused(), progress(None, label, total=count, unit="step") as bar:
            while (wanted := min(count - len(samples_ms), self.steps_per_run)) > 0:
                steps = [cycle[at % length] for at in range(-lead_in, rounded_up(wanted, length))]
                periods_ms = self._run(steps)[lead_in:]
                for first in range(0, len(periods_ms), length):
                    samples_ms += [fmean(periods_ms[first : first + length])] * length
                bar.update(wanted)
        return samples_ms[:count]

    def settled(self, step: Step, least_s: float) -> Settled:
        """The host's time for a step, with all that timing it adds."""
        settling, deadline = Settling(), time.monotonic() + least_s
        around = partial(settling.step, partial(synchronize, self._gpus))
        with collector_paused():
            while self._peers.combine([time.monotonic() < deadline or not settling.has_enough], "max")[0]:
                self._run([step] * self.steps_per_run, around)
        return settling.result()

    def laps_ms(self, program: Program, starts: Sequence[int], lead_in: int) -> list[float] | None:
        """The times of a step's parts, each but the first of which begins at one of these ops."""
        clock, marks = self._clock(), list[Mark]()
        marked = with_marks(program, starts, lambda: marks.append(clock.mark()))
        if self._peers.combine([marked is None], "max")[0] or marked is None:
            return None
        step, rounds = partial(generate(marked).function, self._inputs.tensors), []
        with collector_paused():
            for _ in range(_LAP_ROUNDS):
                self._run([step] * (1 + lead_in * bool(self._runs_ahead)))
                rounds.append(times_ms(list(pairwise(marks[-len(starts) - 2 :]))))
        return list(map(median, zip(*rounds, strict=True)))

    def restore_ms(self) -> float | None:
        """What a step in a run spends on keeping its inputs valid. None if they stay so by themselves."""
        if not (self._runs_ahead and self._inputs.change_in_a_run):
            return None
        return median(self._periods_ms([lambda: None] * _RESTORE_SAMPLES)[1:])

    def _run(self, steps: list[Step], around: Around = nullcontext) -> list[float]:
        if len(steps) > self._rehearsed:
            self._rehearse(steps)
        self._inputs.restore()
        self._peers.start_together()
        faults = page_faults()
        periods_ms = self._periods_ms(steps, around)
        self.page_faults.append((page_faults() - faults) // len(steps))
        return periods_ms

    def _periods_ms(self, steps: list[Step], around: Around = nullcontext) -> list[float]:
        clock = self._clock()
        synchronize(self._gpus)
        marks = [clock.mark()]
        for step in steps:
            with around():
                if len(marks) > 1:
                    self._inputs.keep_valid()
                step()
                marks.append(clock.mark())
        if self.gauge:
            self.gauge.read()
        synchronize(self._gpus)
        return times_ms(list(pairwise(marks)))

    def _clock(self) -> StepClock:
        return StepClock([*map(torch.cuda.current_stream, self._gpus), *unjoined_streams(self._program)])

    def _rehearse(self, steps: list[Step]) -> None:
        """A NaN can end a CUDA context, as in sampling. So a run is first made with checks between steps."""
        self._rehearsed = len(steps)
        [may_drift] = self._peers.combine([self._inputs.may_drift], "max")
        if may_drift:
            self._inputs.rehearse(steps)
