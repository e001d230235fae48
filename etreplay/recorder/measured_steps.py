"""The ways in which the recorder can run the program's next steps: timed, profiled or traced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path

import torch

from etreplay.recorder.folder import Draft
from etreplay.recorder.observe.graph_launches import labelled_launches
from etreplay.recorder.observe.kernels import named_launches
from etreplay.recorder.observe.observers import profiling, step_label
from etreplay.recorder.observe.traced_step import StepDropped, Tracer
from etreplay.recorder.plan import Plan, Saved
from etreplay.recorder.process import rank_and_world_size
from etreplay.recorder.step_times import StepTimes
from etreplay.torch_private.frames import compiled_mode
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import gpus_in_use

Step = AbstractContextManager[None]


class MeasuredSteps:
    """The generators give a context for each step to run in."""

    def __init__(self, folder: Path, plan: Plan, first_step: int) -> None:
        self.folder, self.plan, self.number = folder, plan, first_step
        self.cleanup = ExitStack()
        self.times = StepTimes()  # Those of the warm-up too, which are all that a short recording has.
        self.profiled = 0  # Steps in the latest profile.
        self.program_ended = False  # Set it, and no more steps are given.
        self.step_dropped = False  # Set it, and the last one is given again.
        self.is_profiling = False  # A profiler stays on between the steps.
        self.met_profiler = False  # The program's own, which voids the times.
        self.saved: Saved | None = None  # What has been written.

    @cached_property
    def draft(self) -> Draft:
        return self.cleanup.enter_context(Draft(self.folder, *rank_and_world_size()))

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self.draft, self.plan.save_data, self.plan.max_gb * 1e9)

    @property
    def is_uncompiled(self) -> bool:
        """On a CPU, no trace shows Inductor's kernels."""
        return self.plan.uncompiled or (not gpus_in_use() and compiled_mode() == "pt2")

    def repeat(self, count: int, make: Callable[[], Step] = nullcontext) -> Iterator[Step]:
        last = self.number + count
        while self.number < last and not self.program_ended:
            self.step_dropped = False
            yield make()
            if not self.step_dropped:
                self.number += 1
            elif self.is_profiling:  # The program may never make another step, so Kineto must not stay on.
                return

    @contextmanager
    def clocked(self) -> Iterator[None]:
        with self.times.timing(self.number):
            yield
        self.met_profiler |= is_profiling() and not self.is_profiling

    def as_traced(self) -> Step:
        """A profile's times can be linked to the trace only if its steps ran the same ops."""
        return torch.compiler.set_stance("force_eager") if self.is_uncompiled else nullcontext()

    def profile(self, count: int, around: Callable[[], Step] = nullcontext) -> Iterator[Step]:
        self.profiled = 0
        self.draft.announce(f"profiling from step {self.number}")
        with profiling(self.draft.kineto):
            self.is_profiling = True
            yield from self.repeat(count, partial(self._under_kineto, around))
        self.is_profiling = False

    def rest(self) -> Iterator[Step]:
        """Kineto writes to freed memory if a label that one profile saw open closes under the next."""
        return self.repeat(1, self.as_traced)

    def trace(self, count: int = 1, is_early: bool = False) -> Iterator[Step]:
        if count == 1:
            yield from self.repeat(1, partial(self._traced, is_early))
            return
        last = self.number + count
        with suppress(StepDropped), self.as_traced(), self.tracer.tracing(self.number, False, count):
            self.is_profiling = True
            yield from self.repeat(count, lambda: step_label(self.number))  # type: ignore[arg-type,return-value]
            if self.number < last:
                raise StepDropped
        self.is_profiling = False

    @contextmanager
    def _under_kineto(self, around: Callable[[], Step]) -> Iterator[None]:
        with around(), self.as_traced(), named_launches(), labelled_launches(), step_label(self.number):
            yield
        self.profiled += 1

    @contextmanager
    def _traced(self, is_early: bool) -> Iterator[None]:
        with self.as_traced(), self.tracer.tracing(self.number, is_early):
            yield
