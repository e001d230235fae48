"""Recording inside an unmodified script. Whatever goes wrong here, the script carries on."""

import atexit
import enum
import os
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from etreplay.errors import InputError
from etreplay.recorder.plan import Session, Status
from etreplay.recorder.recorder import Recorder
from etreplay.torch_private.recording import after_optimizer_steps

# An optimizer that sits out this many calls of another belongs to an earlier phase, not to the loop.
_IDLE_CALLS = 20


def install() -> None:
    """Start recording once this process steps an optimizer, which launchers never do."""
    session = Session.from_environment()
    recorders: dict[int, _LoopRecorder] = {}  # By process id, so that a forked worker starts afresh.

    def after_call(optimizer: torch.optim.Optimizer) -> None:
        if os.getpid() not in recorders:
            recorders[os.getpid()] = _LoopRecorder(session)
        recorders[os.getpid()].after_call(optimizer)

    after_optimizer_steps(after_call)


class Boundary(enum.Enum):
    NONE = enum.auto()
    WARMING = enum.auto()  # The loop is new or has changed, so anything measured so far is void.
    STEP = enum.auto()


@dataclass
class _History:
    calls: int = 0
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_IDLE_CALLS))


class StepFinder:
    """Finds the steps of a training loop from its optimizer calls.

    A step ends with the optimizer that is called least often, and among equals with the last. So a step holds
    all of a GAN's optimizers, and all the micro-batches of gradient accumulation.
    """

    def __init__(self, warmup: int, calls_per_step: int | None = None) -> None:
        self.steps = 0  # Since the loop last changed, warm-up included.
        self._warmup, self._calls_per_step = warmup, calls_per_step
        self._calls = 0
        self._histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()
        self._last: _History | None = None  # That of the optimizer which ends a step.

    def after_call(self, optimizer: object) -> Boundary:
        """Whether this optimizer call ends a step. The first STEP is the end of warm-up."""
        self._calls += 1
        if self._calls_per_step is not None:
            self.steps, extra = divmod(self._calls, self._calls_per_step)
            if self.steps < self._warmup:
                return Boundary.WARMING
            return Boundary.NONE if extra else Boundary.STEP
        history = self._histories.get(optimizer) or self._add_optimizer(optimizer)
        history.calls += 1
        history.recent.append(self._calls)
        if self._last is None:
            return self._choose_last(history)
        if len(history.recent) == 1 or _has_gone_idle(self._last, history):
            self._last = None
            return Boundary.WARMING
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
        fewest = min(history.calls for history in self._histories.values())
        self.steps = min(fewest, self._warmup)
        if fewest < self._warmup or called.calls > fewest:
            return Boundary.WARMING
        self._last = called
        return Boundary.STEP


def _has_gone_idle(other: _History, active: _History) -> bool:
    return len(active.recent) == _IDLE_CALLS and other.recent[-1] < active.recent[0]


class _LoopRecorder:
    def __init__(self, session: Session) -> None:
        self._session, self._status = session, Status()
        self._finder = StepFinder(session.plan.warmup, session.calls_per_step)
        self._recorder: Recorder | None = None
        self._pid, self._thread = os.getpid(), threading.get_ident()  # A profiler belongs to one thread.
        self._finished = torch.utils.data.get_worker_info() is not None
        atexit.register(self._at_exit)

    def after_call(self, optimizer: torch.optim.Optimizer) -> None:
        if self._finished or threading.get_ident() != self._thread:
            return
        try:
            self._advance(self._finder.after_call(optimizer))
        except Exception as error:
            self._finished = True
            self._status.problem = str(error) if isinstance(error, InputError) else repr(error)
            with suppress(Exception):
                self._stop()
            with suppress(InputError):
                self._session.report(self._status)

    def _advance(self, boundary: Boundary) -> None:
        if boundary is Boundary.NONE:
            return
        self._status.steps = self._finder.steps
        if boundary is Boundary.WARMING:
            self._stop()
        if self._recorder is not None:
            # Reporting each step would put a file write into the timed ones.
            self._recorder.step()
            self._finished = self._status.done = self._recorder.done
            if self._finished:
                self._report()
            return
        self._report()
        if boundary is Boundary.STEP:
            plan = replace(self._session.plan, warmup=0)
            self._recorder = Recorder(Path(self._session.folder), plan, self._finder.steps).__enter__()

    def _report(self) -> None:
        from etreplay.recorder.phases import rank_and_world_size

        self._status.rank, self._status.world_size = rank_and_world_size()
        self._session.report(self._status)

    def _stop(self, error: BaseException | None = None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            with suppress(InputError):  # Too few steps, which the command explains in its own terms.
                recorder.__exit__(type(error) if error else None, error, None)

    def _at_exit(self) -> None:
        if self._finished or os.getpid() != self._pid:
            return
        self._status.exited = True
        with suppress(Exception):
            self._stop(getattr(sys, "last_value", None))  # Set by an exception that nothing caught.
            self._session.report(self._status)
