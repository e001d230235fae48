"""Finding the steps of a training loop from its optimizer calls."""

import enum
import weakref
from collections import deque
from dataclasses import dataclass, field

# An optimizer that sits out this many calls of another belongs to an earlier phase, not to the loop.
_PATIENCE = 20


class Boundary(enum.Enum):
    NONE = enum.auto()
    WARMING = enum.auto()  # The loop is new or has changed, so anything measured so far is void.
    STEP = enum.auto()


@dataclass
class _History:
    calls: int = 0
    recent: deque[int] = field(default_factory=lambda: deque(maxlen=_PATIENCE))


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
        """The first STEP is the end of warm-up."""
        self._calls += 1
        if self._calls_per_step is not None:
            self.steps, extra = divmod(self._calls, self._calls_per_step)
            if self.steps < self._warmup:
                return Boundary.WARMING
            return Boundary.NONE if extra else Boundary.STEP
        history = self._histories.get(optimizer) or self._admit(optimizer)
        history.calls += 1
        history.recent.append(self._calls)
        if self._last is None:
            return self._choose_last(history)
        if len(history.recent) == 1 or _outlasts(history, self._last):
            self._last = None
            return Boundary.WARMING
        if history is not self._last:
            return Boundary.NONE
        self.steps += 1
        return Boundary.STEP

    def _admit(self, optimizer: object) -> _History:
        for history in self._histories.values():
            history.calls = 1  # A head start would hide which is called least often.
        return self._histories.setdefault(optimizer, _History())

    def _choose_last(self, called: _History) -> Boundary:
        for optimizer, history in list(self._histories.items()):
            if _outlasts(called, history):
                del self._histories[optimizer]
        fewest = min(history.calls for history in self._histories.values())
        self.steps = min(fewest, self._warmup)
        if fewest < self._warmup or called.calls > fewest:
            return Boundary.WARMING
        self._last = called
        return Boundary.STEP


def _outlasts(active: _History, other: _History) -> bool:
    return len(active.recent) == _PATIENCE and other.recent[-1] < active.recent[0]
