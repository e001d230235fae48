"""The phases of a recording: warm up, time, profile, rest, trace, save, and watch some later steps."""

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from etreplay.core.errors import InputError
from etreplay.core.gpu_state import GpuState
from etreplay.core.recorded import rounded_up
from etreplay.core.variation import MOST_CALLS, MOST_SECONDS, MOST_STEPS, Variation, repeats_after
from etreplay.core.yardstick import Settling
from etreplay.recorder.folder import amend
from etreplay.recorder.measured_steps import MeasuredSteps, Step
from etreplay.recorder.plan import USUALLY_PROFILED, Plan, Saved
from etreplay.recorder.process import describe_environment, describe_groups, has_other_ranks
from etreplay.recorder.ranks import Findings
from etreplay.recorder.step_times import Cycle, faults_in_a_round, find_cycle, in_rounds, is_steady
from etreplay.recorder.variation import Signs, survey
from etreplay.torch_private.frames import compilations, compiled_mode
from etreplay.torch_private.recording import gpus_in_use
from etreplay.trace.model import Cycle as RecordedCycle
from etreplay.trace.recording.notes import Sidecar

# Two rounds of a cycle of 32 steps. One wait in a longer cycle cannot move the mean by more than 3%.
_MOST_WATCHED_STEPS = 64
_SETTLING_S = 1.0
_LEAD_IN = 2  # After the traced step, the host needs these to get ahead again.


class Phases(MeasuredSteps):
    """`steps` gives a context for each step to run in. Once `program_ended`, it saves what there is."""

    def __init__(
        self, folder: Path, plan: Plan, first_step: int, early_trace: bool, rest_first: bool
    ) -> None:
        """With `early_trace`, a step of the warm-up is traced too, in case the program ends too soon."""
        super().__init__(folder, plan, first_step)
        self._early_trace, self._rest_first = early_trace, rest_first
        self._settling = Settling()  # Of the timed steps, in case the program makes no later ones.
        self._timed = 0
        self._gpu_state: GpuState | None = None
        self._findings = Findings()

    def steps(self) -> Generator[Step, None, None]:
        plan, (timed, profiled, count) = self.plan, self.plan.counts
        with self.cleanup:
            yield from self._warm_up()
            self._findings.join()
            self._findings.post([self.tracer.calls, bool(gpus_in_use())])
            yield from self.repeat(timed, self._counted)
            if not (plan.profiled or self.program_ended):
                profiled = max(min(profiled, _affordable(self._findings.collect())), count)
            self._gpu_state = None if self.program_ended else self.times.gpu_state()
            while not self.program_ended and self.profiled < profiled:
                yield from self.profile(profiled)
                if self.profiled:
                    self.tracer.learn_from(self.draft.kineto)
                yield from self.rest()
            if looks := not (self.program_ended or plan.steps):
                self._findings.post(Signs.of(self.tracer.sizes, early_ms := self.times.all_ms()))
            while not self.program_ended and self.tracer.is_early:
                yield from self.trace(count)
            # A lone profiled step has only the traced one to be held against.
            times = self._save(
                Variation() if looks and Signs.of(self.tracer.sizes, early_ms).differ else None
            )
        if self.saved and looks and not self.program_ended:
            yield from self._cover_variation(Signs.of_job(self._findings.collect()), early_ms, times)
        if self.saved and self.saved.traced == 1:
            if self.times.on_gpu and is_steady(list(times.values())):
                yield from self._follow_cycle(times)
            if not (plan.stops or self.saved.timed_mode or self.saved.differ):
                yield from self._settle()

    def _warm_up(self) -> Iterator[Step]:
        first, warmup = self.number, self.plan.warmup
        if not self._early_trace:
            # This step may be the first to use a GPU or a stream.
            yield from self.repeat(min(warmup, 1))
            yield from self.repeat(warmup - 1, self.clocked)
            return
        yield from self.repeat(int(self._rest_first))
        # The very first step may do one-off work, so the next is traced in its place.
        while not self.program_ended and self.tracer.step in (None, 0):
            yield from self.trace(is_early=True)
            if self.number >= warmup:
                break
        # With torch.compile off, a step does not warm the compiled code up.
        yield from self.repeat(warmup - (first if self.is_uncompiled else self.number), self._warming)

    @contextmanager
    def _warming(self) -> Iterator[None]:
        compiled = compilations()
        with self.clocked():
            yield
        if compilations() != compiled:
            self.times.clear()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self.clocked():
            yield
        self._timed += 1
        if not self.times.on_gpu:  # There, a pause between two steps would show in the second one's time.
            self._settling.add(self.times.latest_host_ms())

    def _save(self, variation: Variation | None) -> dict[int, float]:
        """Returns the times of the steps, by their numbers."""
        if "tracer" not in vars(self) or not (sidecar := self.tracer.sidecar) or not sidecar.recording:
            return {}
        recording, count = sidecar.recording, self.tracer.count
        if count > 1:
            variation = Variation(count if repeats_after(self.tracer.sizes, count) else None)
        recording.variation = variation
        timed = (self._timed or len(self.times)) * sidecar.complete
        times, recording.page_faults = self.times.latest(timed, are_alike=not variation)
        self._add_times(sidecar, times, None if variation else self._cycle_in(times))
        recording.settled = self._settling.result() if self._settling.has_enough and not variation else None
        self._publish(sidecar, len(times))
        return times

    def _publish(self, sidecar: Sidecar, timed: int) -> None:
        recording = sidecar.recording
        assert recording is not None
        tracer, variation = self.tracer, recording.variation
        sidecar.groups, recording.gpu_state = describe_groups(), self._gpu_state
        recording.environment = describe_environment() | tracer.switches
        if self.is_uncompiled and any(site.compiled for site in sidecar.sites.values()):
            recording.timed_mode = compiled_mode()
        self.draft.finish(sidecar, with_profile=sidecar.complete and bool(self.profiled))
        if sidecar.complete:
            steps = timed, self.profiled, sidecar.short, recording.timed_mode, tracer.has_ops
            found = tracer.count, bool(variation), variation.period if variation else None
            is_final = not self.saved or self.saved.is_final
            self.saved = Saved(*steps, tracer.copied, self.draft.why_unsigned, *found, is_final)

    def _cover_variation(
        self, signs: Signs, early_ms: dict[int, float], times: dict[int, float]
    ) -> Iterator[Step]:
        """If the steps differ, record again, with enough of them."""
        if not (signs.are_clear or (signs.has_slow_step and signs.most_steps > 1 and not self.plan.stops)):
            return
        first, early_faults = self.tracer.sidecar, self.times.all_faults()
        assert self.saved and first and first.recording
        self.saved = self.saved._replace(is_final=not signs.are_clear)
        with suppress(InputError), self.draft:  # The recording is whole without it.
            found = yield from survey(
                self, self._findings, signs, early_ms, partial(self._note_variation, first)
            )
            if found and found.variation:
                yield from self._trace_again(found.variation, found.steps, times)
        if self.saved.traced > 1:
            yield from self._time_again(signs.most_steps, faults_in_a_round(early_faults, self.saved.period))
        elif self.tracer.sidecar is not first:  # Another rank failed, so the folder keeps the first trace.
            self.tracer.sidecar = first
        self.saved = self.saved._replace(is_final=True)

    def _note_variation(self, sidecar: Sidecar, differ: bool) -> None:
        """In the recording of one step, which is then only a sample."""
        if self.saved and sidecar.recording and differ != bool(sidecar.recording.variation):
            sidecar.recording.variation = Variation() if differ else None
            self.saved = self.saved._replace(differ=differ)
            amend(self.folder, sidecar)

    def _trace_again(self, variation: Variation, count: int, times: dict[int, float]) -> Iterator[Step]:
        yield from self.trace(count)
        self._findings.post(self.tracer.count == count)
        yield from self.repeat(has_other_ranks())
        sidecar = self.tracer.sidecar
        if sidecar and sidecar.recording and all(self._findings.collect() or [False]):
            sidecar.recording.variation = variation
            self._publish(self._add_times(sidecar, times), len(times))

    def _time_again(self, most_steps: int, early_faults: int | None) -> Iterator[Step]:
        """Seven steps say little of a mean. But once a GPU has been profiled, its launches stay slower."""
        sidecar = self.tracer.sidecar
        assert self.saved and sidecar and sidecar.recording
        recording = sidecar.recording
        if self.times.on_gpu and self.saved.period and recording.step_ms:
            return
        count = self.saved.traced
        try:
            self.times.clear()
            yield from self.repeat(_LEAD_IN)
            yield from self.repeat(rounded_up(min(2 * MOST_STEPS, most_steps), count), self.clocked)
        finally:  # The program may end first.
            if timed := len(self.times) // count * count:
                times, faults = self.times.latest(timed, are_alike=False)
                # Once the profiler has freed its large buffers, malloc gives less of the heap back.
                recording.page_faults = max(faults or 0, early_faults or 0)
                with suppress(InputError):
                    amend(self.folder, self._add_times(sidecar, times))

    def _add_times(
        self, sidecar: Sidecar, times: dict[int, float], cycle: Cycle | None = None, is_profiled: bool = False
    ) -> Sidecar:
        """With a cycle, the times are those of the usual steps, and it says what the others add."""
        recording = sidecar.recording
        assert recording is not None
        usual_ms = [ms for number, ms in times.items() if not (cycle and cycle.is_slow(number))]
        recording.step_ms = usual_ms or list(times.values())
        if recording.variation and recording.variation.period:
            recording.step_ms = in_rounds(times, self.tracer.step or 0, recording.variation.period)
        recording.cycle = cycle and RecordedCycle(cycle.steps, cycle.extra_ms, is_profiled)
        return sidecar

    def _cycle_in(self, times: dict[int, float]) -> Cycle | None:
        return find_cycle(list(times.values()), min(times)) if times and self.times.on_gpu else None

    def _follow_cycle(self, times: dict[int, float]) -> Iterator[Step]:
        """A loop that waits for the GPU only now and then is slower than its usual step. The few timed steps
        seldom show that, so the clock stays on for as long as the program happens to go on."""
        cycle = self._cycle_in(times) or (yield from self._watch_for_cycle())
        sidecar = self.tracer.sidecar
        if not (cycle and sidecar and amend(self.folder, self._add_times(sidecar, times, cycle))):
            return
        # Only a profile shows where the wait falls: in the slow step, or late in the one before it.
        yield from self.repeat((cycle.slow_steps.start - 1 - self.number) % cycle.steps)
        count = max(self.plan.profiled or 0, USUALLY_PROFILED)
        if not self.program_ended:
            with self.draft:
                yield from self.profile(count)
                if self.profiled == count:
                    amend(self.folder, self._add_times(sidecar, times, cycle, True), self.draft.kineto)

    def _watch_for_cycle(self) -> Generator[Step, None, Cycle | None]:
        yield from self.repeat(_LEAD_IN)
        self.times.clear()
        deadline = time.monotonic() + MOST_SECONDS
        while len(self.times) < _MOST_WATCHED_STEPS and time.monotonic() < deadline:
            yield from self.repeat(1, self.clocked)
            if (cycle := self.times.cycle_so_far()) or self.program_ended:
                return cycle
        return None

    def _settle(self) -> Iterator[Step]:
        """These steps are more and warmer than the timed ones, so they tell better what the profiler cost."""
        yield from self.repeat(_LEAD_IN)
        settling, sidecar = Settling(), self.tracer.sidecar
        deadline = time.monotonic() + _SETTLING_S
        try:
            while not self.program_ended and (time.monotonic() < deadline or not settling.has_enough):
                yield from self.repeat(1, lambda: settling.step(_drain))
        finally:  # The program may end first.
            if sidecar and sidecar.recording and settling.has_enough:
                sidecar.recording.settled = settling.result()
                with suppress(InputError):  # The recording is whole without it.
                    amend(self.folder, sidecar)


def _affordable(ranks: list[tuple[int, bool]]) -> int:
    """How many steps to profile, from each rank's calls in a step and whether it uses a GPU.

    The profiler takes 3 kB for a call. On a GPU it takes two steps to show how far the host runs ahead.
    """
    calls, on_gpu = zip(*ranks or [(0, False)], strict=True)
    return max(MOST_CALLS // max(*calls, 1), 1 + any(on_gpu))


def _drain() -> None:
    with suppress(RuntimeError):  # An error of the GPU's is the program's to meet.
        for gpu in gpus_in_use():
            torch.cuda.synchronize(gpu)
