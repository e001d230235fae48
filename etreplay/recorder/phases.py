"""The phases of a recording: warm up, time, profile, rest, trace, save, and watch some later steps."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path

import torch

from etreplay.core.errors import InputError
from etreplay.core.gpu_state import GpuState
from etreplay.core.yardstick import Settling
from etreplay.recorder.folder import Draft, amend
from etreplay.recorder.observe.graph_launches import labelled_launches
from etreplay.recorder.observe.kernels import named_launches
from etreplay.recorder.observe.observers import profiling, step_label
from etreplay.recorder.observe.traced_step import Tracer
from etreplay.recorder.plan import Plan, Saved
from etreplay.recorder.process import describe_environment, describe_groups, rank_and_world_size
from etreplay.recorder.step_times import Cycle, StepTimes, find_cycle, is_steady
from etreplay.torch_private.frames import compilations, compiled_mode
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import gpus_in_use
from etreplay.trace.model import Cycle as RecordedCycle
from etreplay.trace.recording.notes import Sidecar

Step = AbstractContextManager[None]

# Two rounds of a cycle of 32 steps. One wait in a longer cycle cannot move the mean by more than 3%.
_MOST_WATCHED_STEPS, _MOST_WATCHED_S = 64, 30.0
_SETTLING_S = 1.0
_LEAD_IN = 2  # After the traced step, the host needs these to get ahead again.


class Phases:
    """`steps` gives a context for each step to run in. `saved` says what has been written."""

    def __init__(
        self, folder: Path, plan: Plan, first_step: int, early_trace: bool, rest_first: bool
    ) -> None:
        """With `early_trace`, a step of the warm-up is traced too, in case the program ends too soon."""
        self._folder, self._plan, self._number = folder, plan, first_step
        self._early_trace, self._rest_first = early_trace, rest_first
        self._cleanup = ExitStack()
        self._times = StepTimes()  # Those of the warm-up too, which are all that a short recording has.
        self._settling = Settling()  # Of the timed steps, in case the program makes no later ones.
        self._timed = self._profiled = 0
        self._gpu_state: GpuState | None = None
        self.program_ended = False  # Set it, and `steps` saves what there is in place of giving more.
        self.step_dropped = False  # Set it, and `steps` gives the last one again.
        self.is_profiling = False
        self.met_profiler = False  # The program's own, which voids the times.
        self.saved: Saved | None = None

    @cached_property
    def _draft(self) -> Draft:
        return self._cleanup.enter_context(Draft(self._folder, *rank_and_world_size()))

    @cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._draft, self._plan.save_data)

    def steps(self) -> Generator[Step, None, None]:
        with self._cleanup:
            yield from self._warm_up()
            yield from self._repeat(self._plan.iters, self._counted)
            self._gpu_state = None if self.program_ended else self._times.gpu_state()
            while not self.program_ended and self._profiled < self._plan.profiled:
                yield from self._profile(self._plan.profiled)
                if self._profiled:
                    self._tracer.learn_from(self._draft.kineto)
                # Kineto writes to freed memory if a label that one profile saw open closes under the next.
                yield from self._repeat(1, self._as_traced)
            while not self.program_ended and self._tracer.is_early:
                yield from self._repeat(1, lambda: self._traced(is_early=False))
            times = self._save()
        if self.saved and self._times.on_gpu and is_steady(list(times.values())):
            yield from self._follow_cycle(times)
        if self.saved and not (self._plan.stops or self.saved.timed_mode):
            yield from self._settle()

    def _repeat(self, count: int, make: Callable[[], Step]) -> Iterator[Step]:
        last = self._number + count
        while self._number < last and not self.program_ended:
            self.step_dropped = False
            yield make()
            if not self.step_dropped:
                self._number += 1
            elif self.is_profiling:  # The program may never make another step, so Kineto must not stay on.
                return

    def _warm_up(self) -> Iterator[Step]:
        first, warmup = self._number, self._plan.warmup
        if not self._early_trace:
            # This step may be the first to use a GPU or a stream.
            yield from self._repeat(min(warmup, 1), nullcontext)
            yield from self._repeat(warmup - 1, self._clocked)
            return
        yield from self._repeat(int(self._rest_first), nullcontext)
        # The very first step may do one-off work, so the next is traced in its place.
        while not self.program_ended and self._tracer.step in (None, 0):
            yield from self._repeat(1, lambda: self._traced(is_early=True))
            if self._number >= warmup:
                break
        # With torch.compile off, a step does not warm the compiled code up.
        yield from self._repeat(warmup - (first if self._is_uncompiled else self._number), self._warming)

    @contextmanager
    def _clocked(self) -> Iterator[None]:
        with self._times.timing(self._number):
            yield
        self.met_profiler |= is_profiling()

    @contextmanager
    def _warming(self) -> Iterator[None]:
        compiled = compilations()
        with self._clocked():
            yield
        if compilations() != compiled:
            self._times.clear()

    @contextmanager
    def _counted(self) -> Iterator[None]:
        with self._clocked():
            yield
        self._timed += 1
        if not self._times.on_gpu:  # There, a pause between two steps would show in the second one's time.
            self._settling.add(self._times.latest_host_ms())

    @property
    def _is_uncompiled(self) -> bool:
        """On a CPU, no trace shows Inductor's kernels."""
        return self._plan.uncompiled or (not gpus_in_use() and compiled_mode() == "pt2")

    def _as_traced(self) -> Step:
        """A profile's times can be linked to the trace only if its steps ran the same ops."""
        return torch.compiler.set_stance("force_eager") if self._is_uncompiled else nullcontext()

    def _profile(self, count: int) -> Iterator[Step]:
        self._profiled = 0
        with profiling(self._draft.kineto):
            self.is_profiling = True
            yield from self._repeat(count, self._under_kineto)
        self.is_profiling = False

    @contextmanager
    def _under_kineto(self) -> Iterator[None]:
        with self._as_traced(), named_launches(), labelled_launches(), step_label(self._number):
            yield
        self._profiled += 1

    @contextmanager
    def _traced(self, is_early: bool) -> Iterator[None]:
        with self._as_traced(), self._tracer.tracing(self._number, is_early):
            yield

    def _save(self) -> dict[int, float]:
        """Returns the times of the steps, by their numbers."""
        if "_tracer" not in vars(self) or not (sidecar := self._tracer.sidecar) or not sidecar.recording:
            return {}
        recording, complete = sidecar.recording, sidecar.complete
        times, recording.page_faults = self._times.latest((self._timed or len(self._times)) * complete)
        _add_times(sidecar, times, self._cycle_in(times))
        recording.settled = self._settling.result() if self._settling.has_enough else None
        sidecar.groups, recording.gpu_state = describe_groups(), self._gpu_state
        recording.environment = describe_environment() | self._tracer.switches
        if self._is_uncompiled and any(site.compiled for site in sidecar.sites.values()):
            recording.timed_mode = compiled_mode()
        self._draft.finish(sidecar, with_profile=complete and bool(self._profiled))
        if complete:
            steps = len(times), self._profiled, sidecar.short, recording.timed_mode, self._tracer.has_ops
            self.saved = Saved(*steps, self._tracer.copied, self._draft.why_unsigned)
        return times

    def _cycle_in(self, times: dict[int, float]) -> Cycle | None:
        return find_cycle(list(times.values()), min(times)) if times and self._times.on_gpu else None

    def _follow_cycle(self, times: dict[int, float]) -> Iterator[Step]:
        """A loop that waits for the GPU only now and then is slower than its usual step. The few timed steps
        seldom show that, so the clock stays on for as long as the program happens to go on."""
        cycle = self._cycle_in(times) or (yield from self._watch_for_cycle())
        sidecar = self._tracer.sidecar
        if not (cycle and sidecar and amend(self._folder, _add_times(sidecar, times, cycle))):
            return
        # Only a profile shows where the wait falls: in the slow step, or late in the one before it.
        yield from self._repeat((cycle.slow_steps.start - 1 - self._number) % cycle.steps, nullcontext)
        count = max(self._plan.profiled, Plan.profiled)
        if not self.program_ended:
            with self._draft:
                yield from self._profile(count)
                if self._profiled == count:
                    amend(self._folder, _add_times(sidecar, times, cycle, True), self._draft.kineto)

    def _watch_for_cycle(self) -> Generator[Step, None, Cycle | None]:
        yield from self._repeat(_LEAD_IN, nullcontext)
        self._times.clear()
        deadline = time.monotonic() + _MOST_WATCHED_S
        while len(self._times) < _MOST_WATCHED_STEPS and time.monotonic() < deadline:
            yield from self._repeat(1, self._clocked)
            if (cycle := self._times.cycle_so_far()) or self.program_ended:
                return cycle
        return None

    def _settle(self) -> Iterator[Step]:
        """These steps are more and warmer than the timed ones, so they tell better what the profiler cost."""
        yield from self._repeat(_LEAD_IN, nullcontext)
        settling, sidecar = Settling(), self._tracer.sidecar
        deadline = time.monotonic() + _SETTLING_S
        try:
            while not self.program_ended and (time.monotonic() < deadline or not settling.has_enough):
                yield from self._repeat(1, lambda: settling.step(_drain))
        finally:  # The program may end first.
            if sidecar and sidecar.recording and settling.has_enough:
                sidecar.recording.settled = settling.result()
                with suppress(InputError):  # The recording is whole without it.
                    amend(self._folder, sidecar)


def _drain() -> None:
    with suppress(RuntimeError):  # An error of the GPU's is the program's to meet.
        for gpu in gpus_in_use():
            torch.cuda.synchronize(gpu)


def _add_times(
    sidecar: Sidecar, times: dict[int, float], cycle: Cycle | None, is_profiled: bool = False
) -> Sidecar:
    """The times are those of the usual steps, and the cycle says what the others add."""
    assert sidecar.recording is not None
    usual_ms = [ms for number, ms in times.items() if not (cycle and cycle.is_slow(number))]
    sidecar.recording.step_ms = usual_ms or list(times.values())
    sidecar.recording.cycle = cycle and RecordedCycle(cycle.steps, cycle.extra_ms, is_profiled)
    return sidecar
