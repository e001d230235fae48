"""Recording inside an unmodified script: what marks its steps, which by default is its optimizer."""

import enum
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from etreplay.core.script_clock import script_clock
from etreplay.recorder.plan import Session
from etreplay.recorder.steps.modules import CallLabels, ModuleSteps
from etreplay.recorder.steps.named import NamedSteps
from etreplay.recorder.steps.script import ScriptRecorder
from etreplay.torch_private.step_hooks import after_optimizer_steps, around_outermost_modules

# An optimizer that sits out this many calls of another belongs to an earlier phase, not to the loop.
_IDLE_CALLS = 20


def install() -> None:
    """Nothing is recorded until this process makes a step, which launchers never do."""
    session = Session.from_environment()
    recorder = ScriptRecorder(session)
    if session.step_on:
        labels = CallLabels()
        around_outermost_modules(labels.around_call)
        NamedSteps(session.step_on, recorder, labels).look_out()
        return

    modules = ModuleSteps(recorder)
    leave_modules_alone = around_outermost_modules(modules.around_call)
    finder = StepFinder(session.plan.warmup, session.calls_per_step)

    def on_first_optimizer() -> None:
        session.announce("optimizer-made")
        leave_modules_alone()
        modules.give_up()

    def after_call(optimizer: torch.optim.Optimizer) -> None:
        with script_clock:
            mark_step(optimizer)

    def mark_step(optimizer: torch.optim.Optimizer) -> None:
        if recorder.at_launches(partial(launching, optimizer)) or not recorder.listens():
            return
        boundary = finder.after_call(optimizer)
        if boundary is Boundary.STEP:
            recorder.end()
        elif boundary is not Boundary.NONE:
            recorder.start_over(finder.steps)
        if boundary in (Boundary.STEP, Boundary.FIRST):
            recorder.begin()

    @contextmanager
    def launching(optimizer: torch.optim.Optimizer) -> Iterator[None]:
        yield
        after_call(optimizer)

    after_optimizer_steps(after_call, on_first_optimizer)


class Boundary(enum.Enum):
    NONE = enum.auto()
    CHANGED = enum.auto()  # The loop is not what it seemed, so anything measured so far is void.
    FIRST = enum.auto()  # Likewise, and a step of the new loop ends here.
    STEP = enum.auto()


@dataclass
class _History:
    calls: int = 0
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_IDLE_CALLS))


class StepFinder:
    """A step ends with the optimizer that is called least often, and among equals with the last.

    So a step holds all of a GAN's optimizers, and all the micro-batches of gradient accumulation.
    """

    def __init__(self, warmup: int, calls_per_step: int | None = None) -> None:
        self.steps = 0  # Since the loop last changed, warm-up included.
        self._warmup, self._calls_per_step = warmup, calls_per_step
        self._calls = 0
        self._histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()
        self._last: _History | None = None  # That of the optimizer which ends a step.

    def after_call(self, optimizer: object) -> Boundary:
        self._calls += 1
        if self._calls_per_step is not None:
            self.steps, extra = divmod(self._calls, self._calls_per_step)
            return Boundary.NONE if extra else Boundary.STEP if self.steps > 1 else Boundary.FIRST
        history = self._histories.get(optimizer) or self._add_optimizer(optimizer)
        history.calls += 1
        history.recent.append(self._calls)
        if self._last is None or len(history.recent) == 1:
            return self._choose_last(history)
        is_unsettled = history is self._last and self.steps < max(self._warmup, 2)
        if _has_gone_idle(self._last, history) or (is_unsettled and history.calls > self._fewest_calls()):
            self._last, self.steps = None, 0
            return Boundary.CHANGED
        if history is not self._last:
            return Boundary.NONE
        self.steps += 1
        return Boundary.STEP

    def _add_optimizer(self, optimizer: object) -> _History:
        for history in self._histories.values():
            history.calls = 1  # A head start would hide which is called least often.
        return self._histories.setdefault(optimizer, _History())

    def _choose_last(self, called: _History) -> Boundary:
        for optimizer, history in list(self._histories.items()):
            if _has_gone_idle(history, called):
                del self._histories[optimizer]
        if called.calls > self._fewest_calls():
            return Boundary.NONE
        self._last, self.steps = called, min(called.calls, self._warmup)
        return Boundary.FIRST

    def _fewest_calls(self) -> int:
        return min(history.calls for history in self._histories.values())


def _has_gone_idle(other: _History, active: _History) -> bool:
    return len(active.recent) == _IDLE_CALLS and other.recent[-1] < active.recent[0]
