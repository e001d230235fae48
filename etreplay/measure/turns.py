"""Timing in short turns, so that a change in the machine's speed meets every side alike."""

import time
from collections.abc import Sequence
from typing import Protocol

from etreplay.core.confidence import margin_of_steps
from etreplay.core.options import Options
from etreplay.core.progress import progress

_GOOD_ENOUGH = 0.01
_LEAST_TURNS = 5  # Fewer would say nothing of how the machine drifts.
_LEAST_STEPS, _MOST_STEPS = 5, 400  # The first holds whatever the budget is.


class Side(Protocol):
    """A replay that is ready to run, in this process or in a worker."""

    def warm_up(self, count: int) -> None: ...

    def turn(self) -> list[float]:
        """Time a few steps, and as many of the ops alone. Returns the steps' milliseconds."""


def time_in_turns(sides: Sequence[Side], options: Options, pause_s: float = 0.0) -> None:
    """Each rank sees the same times, and so all stop together. `pause_s` comes before each turn."""
    for side in sides:
        side.warm_up(options.warmup)
    samples_ms: dict[Side, list[float]] = {side: [] for side in sides}
    turns = 0
    with progress(None, "Timing", total=options.iters and options.iters * len(sides), unit="step") as bar:
        while wanting := _wanting(samples_ms, turns, options):
            turns += 1
            for side in wanting if turns % 2 else reversed(wanting):
                time.sleep(pause_s)
                samples_ms[side] += (taken := side.turn())
                bar.update(len(taken))


def _wanting(samples_ms: dict[Side, list[float]], turns: int, options: Options) -> list[Side]:
    if options.iters:
        return [side for side, own in samples_ms.items() if len(own) < options.iters]
    series = samples_ms.values()
    if min(map(len, series)) >= _LEAST_STEPS:
        is_spent = sum(map(sum, series)) >= options.budget * 1e3 * len(series)
        if is_spent or all(_is_good_enough(own, turns) for own in series):
            return []
    return list(samples_ms)


def _is_good_enough(samples_ms: list[float], turns: int) -> bool:
    if len(samples_ms) >= _MOST_STEPS:
        return True
    return turns >= _LEAST_TURNS and (margin_of_steps([samples_ms]) or 0.0) <= _GOOD_ENOUGH
