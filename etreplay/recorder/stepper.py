"""Taking a program through the phases of a recording, as its steps begin and end."""

from __future__ import annotations

import os
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from etreplay.core.errors import InputError
from etreplay.recorder.folder import prepare
from etreplay.recorder.measured_steps import Step
from etreplay.recorder.observe import captures
from etreplay.recorder.observe.preparation import watching_preparation
from etreplay.recorder.observe.traced_step import StepDropped, StepFailed
from etreplay.recorder.phases import Phases
from etreplay.recorder.plan import Plan, Saved
from etreplay.torch_private.profiler import is_profiling
from etreplay.torch_private.recording import watching_profilers

_open_stepper: Stepper | None = None


class Stepper:
    """A process has one open at a time. It closes itself when it needs no more steps."""

    def __init__(self, folder: Path, plan: Plan, early_trace: bool = False) -> None:
        global _open_stepper
        prepare(folder)
        if _open_stepper is not None:  # A notebook cell that never left its block.
            _open_stepper.close()
        _open_stepper = self
        self.steps = 0
        self.saved: Saved | None = None
        self.was_interrupted = False  # By the program's own profiler.
        self._thread = threading.get_ident()  # That of the latest step.
        self._captures_before: int | None = None  # As the step began. None if it was to end within one.
        self._folder, self._plan, self._early_trace = folder, plan, early_trace
        self._phases: Phases | None = None
        self._coming: Generator[Step, None, None] | None = None
        self._next: Step | None = None
        self._current: Step | None = None
        self._rest_first = self._other_profiler = self._is_busy = False
        self._hooks = ExitStack()
        self._hooks.enter_context(watching_profilers(self._before_profiler, self._after_profiler))
        self._hooks.enter_context(watching_preparation())
        captures.listeners.append(self._before_capture)
        self._hooks.callback(captures.listeners.remove, self._before_capture)

    @property
    def is_open(self) -> bool:
        return _open_stepper is self

    @property
    def is_profiling(self) -> bool:
        """Kineto stays on between the profiled steps, and only its own thread can stop it."""
        return self._phases is not None and self._phases.is_profiling

    def begin(self) -> None:
        if not self.is_open or self._other_profiler or self._current is not None:
            return
        with self._busy() as may_use_cuda:
            if not may_use_cuda:
                return
            if self._phases is None:
                self._phases = Phases(
                    self._folder, self._plan, self.steps, self._early_trace, self._rest_first
                )
                self._coming = self._phases.steps()
                self._advance()
            if step := self._next:
                self._thread = threading.get_ident()
                step.__enter__()
                self._current, self._captures_before = step, captures.begun

    def end(self) -> None:
        self.steps += self.is_open
        if self._current is None:
            return
        with self._busy() as may_use_cuda:
            if not may_use_cuda:  # The step goes on, until one ends outside the capture.
                self._captures_before = None
            elif self._captures_before != captures.begun:
                self._drop_step()
            else:
                self._leave_step(None)
                self._go_on()

    def _go_on(self) -> None:
        if self._phases and self._phases.met_profiler:
            self.was_interrupted = True
            self.start_over()
        else:
            self._advance()

    def _drop_step(self) -> None:
        assert self._phases is not None
        self._leave_step(StepDropped())
        self._phases.step_dropped = True
        self._advance()

    def start_over(self) -> None:
        """Whatever has been measured is void, unless it has been saved."""
        if self.saved:
            self.close()
        else:
            self._abandon()

    def _abandon(self) -> None:
        # A label that this profile has seen open must not close under the next.
        self._rest_first = is_profiling()
        coming, self._phases, self._coming = self._coming, None, None
        with captures.held_off(may_wait=self._rest_first):  # A profiler waits for the GPU as it stops.
            try:
                self._leave_step(StepDropped())
            finally:
                if coming is not None:
                    coming.close()

    def fail(self) -> None:
        """The program raised an error. If the traced step was under way, its ops so far are saved."""
        # The program's own error is the one to show.
        with suppress(InputError, RuntimeError, OSError), self._busy(may_wait=True):
            if self._leave_step(StepFailed()):
                self._advance()
        self.start_over()

    def finish_early(self) -> None:
        """The program has ended. Save the early trace, with the times that there are."""
        if self._phases is not None:
            with self._busy(may_wait=True):
                self._leave_step(StepDropped())
                self._phases.program_ended = True
                self._advance()

    def close(self) -> None:
        global _open_stepper
        if self.is_open:
            _open_stepper = None
        self._hooks.close()
        self._abandon()

    def _leave_step(self, error: Exception | None) -> bool:
        """Whether the step's context dealt with the error."""
        step, self._current = self._current, None
        return bool(step and step.__exit__(type(error) if error else None, error, None))

    def _advance(self) -> None:
        assert self._phases is not None and self._coming is not None
        self._next = next(self._coming, None)
        self.saved = self._phases.saved
        if self._next is None:
            self._phases = None
            if self.saved:
                self.close()

    @contextmanager
    def _busy(self, may_wait: bool = False) -> Iterator[bool]:
        """Around the recorder's own work, with whether it may use CUDA. A failure ends the recording."""
        self._is_busy = True
        try:
            with captures.held_off(may_wait) as may_use_cuda:
                yield may_use_cuda
        except BaseException as error:
            try:
                if self._coming is not None and isinstance(error, OSError):
                    self._coming.throw(error)  # The draft says what could not be written.
            finally:
                self.close()
            raise
        finally:
            self._is_busy = False

    def _before_profiler(self) -> None:
        """The program's own profiler goes first, and the recording starts over once it has finished."""
        if not self._is_busy:
            self.start_over()
            self._other_profiler = self.was_interrupted = True

    def _before_capture(self) -> None:
        """Ops under capture do not run, so their step is neither timed nor traced."""
        may_drop = threading.get_ident() == self._thread and not captures.any_is_open()
        if may_drop and (self._current is not None or self.is_profiling):
            # A failure ends the recording, but must not end the capture.
            with suppress(Exception), self._busy():
                self._drop_step()

    def _after_profiler(self) -> None:
        self._other_profiler = False


def _stop_in_forked_child() -> None:
    """A forked child, such as a DataLoader worker, must not carry on its parent's recording."""
    if (stepper := _open_stepper) is not None:
        _inherited.append((stepper._coming, stepper._current))  # Closing would finish the parent's files.
        stepper._coming = stepper._current = None
        stepper.close()


_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_forked_child)
