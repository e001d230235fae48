"""The phases of a recording: warm up, time, profile, rest, trace, save."""

import os
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import torch

from etreplay.host import page_faults
from etreplay.recorder.folder import Draft
from etreplay.recorder.observers import profiling, step_label, synchronize
from etreplay.recorder.plan import Plan, Saved
from etreplay.recorder.process import describe_environment, describe_groups, rank_and_world_size
from etreplay.recorder.traced_step import Tracer
from etreplay.torch_private.compiling import compilations, compiled_mode
from etreplay.torch_private.profiler import is_profiling

Step = AbstractContextManager[None]


class _Time(NamedTuple):
    ms: float
    page_faults: int


class Phases:
    """`steps` gives a context for each step to run in. After the last, `saved` says what was written."""

    def __init__(
        self, folder: Path, plan: Plan, first_step: int, early_trace: bool, rest_first: bool
    ) -> None:
        """With `early_trace`, a step of the warm-up is traced too, in case the program ends too soon."""
        self._folder, self._plan, self._number = folder, plan, first_step
        self._early_trace, self._rest_first = early_trace, rest_first
        self._cleanup = ExitStack()
        self._warm_times: list[_Time] = []
        self._times: list[_Time] = []
        self._profiled = 0
        self.program_ended = False  # Set it, and `steps` saves what there is in place of giving more.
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
        plan = self._plan
        with self._cleanup:
            yield from self._warm_up()
            yield from self._repeat(plan.iters, lambda: self._timed(self._times))
            if not self.program_ended:
                with profiling(self._draft.kineto):
                    self.is_profiling = True
                    yield from self._repeat(plan.profiled, self._under_kineto)
                self.is_profiling = False
                if self._profiled:
                    self._tracer.learn_from(self._draft.kineto)
            # Kineto writes to freed memory if a label that one profile saw open closes under the next.
            yield from self._repeat(1, self._as_traced)
            while not self.program_ended and self._tracer.is_early:
                yield from self._repeat(1, lambda: self._traced(is_early=False))
            self._save()

    def _repeat(self, count: int, make: Callable[[], Step]) -> Iterator[Step]:
        for _ in range(count):
            if not self.program_ended:
                yield make()
                self._number += 1

    def _warm_up(self) -> Iterator[Step]:
        if not self._early_trace:
            yield from self._repeat(self._plan.warmup, nullcontext)
            return
        first = self._number
        yield from self._repeat(int(self._rest_first), nullcontext)
        # The very first step may do one-off work, so the next is traced in its place.
        while not self.program_ended and self._tracer.step in (None, 0):
            yield from self._repeat(1, lambda: self._traced(is_early=True))
            if self._number >= self._plan.warmup:
                break
        # With torch.compile off, a step does not warm the compiled code up.
        warmed = first if self._plan.uncompiled else self._number
        yield from self._repeat(self._plan.warmup - warmed, lambda: self._timed(self._warm_times))

    @contextmanager
    def _timed(self, times: list[_Time]) -> Iterator[None]:
        synchronize()
        compiled, faults, start = compilations(), page_faults(), time.perf_counter()
        yield
        synchronize()
        taken = _Time(round((time.perf_counter() - start) * 1e3, 4), page_faults() - faults)
        self.met_profiler |= is_profiling()
        if times is self._times or compilations() == compiled:
            times.append(taken)

    def _as_traced(self) -> Step:
        """A profile's times can be linked to the trace only if its steps ran the same ops."""
        return torch.compiler.set_stance("force_eager") if self._plan.uncompiled else nullcontext()

    @contextmanager
    def _under_kineto(self) -> Iterator[None]:
        with self._as_traced(), step_label(self._number):
            yield
        self._profiled += 1

    @contextmanager
    def _traced(self, is_early: bool) -> Iterator[None]:
        with self._as_traced(), self._tracer.tracing(self._number, is_early):
            yield

    def _save(self) -> None:
        if "_tracer" not in vars(self) or (traced := self._tracer.notes) is None:
            return
        draft, is_short = self._draft, self._tracer.is_early
        times = (self._times or self._warm_times) if traced["complete"] else []
        sidecar: dict[str, Any] = {
            "format": 1,
            "rank": draft.rank,
            "world_size": draft.world_size,
            "pid": os.getpid(),
            "complete": traced["complete"],
            "step_ms": [each.ms for each in times],
            "page_faults": median_low(each.page_faults for each in times) if times else None,
            "environment": describe_environment(),
            "groups": describe_groups(),
            "short": is_short,
        } | traced
        if self._plan.uncompiled and any(site["compiled"] for site in traced["sites"]):
            sidecar["timed_mode"] = compiled_mode()
        profiled = self._profiled if traced["complete"] else 0
        draft.finish(sidecar, with_profile=bool(profiled))
        if traced["complete"]:
            self.saved = Saved(
                len(times), profiled, is_short, sidecar.get("timed_mode"), self._tracer.has_ops
            )
