"""Telling a hung worker of `ab` from a slow one, once the budget is spent."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from etreplay.errors import ReplayError
from etreplay.jobs import usage

_IDLE_SECONDS, _IDLE_SHARE = 10.0, 0.05
_TIMES_AS_LONG = 10
_FIRST_CALL_SECONDS, _FIRST_CALL_BUDGETS = 60.0, 5


class Watchdog:
    """The first rounds run whatever the budget is, so being late does not by itself end a worker."""

    def __init__(self, budget_s: float) -> None:
        self._budget_s, self._deadline = budget_s, time.monotonic() + budget_s
        self._longest_s: dict[tuple[str, str], float] = {}

    @contextmanager
    def watching(self, side: str, task: str, pid: int, compiles: bool) -> Iterator[Callable[[], None]]:
        """Around one task. Call the function now and then: it raises if the worker is hung."""
        started = time.monotonic()
        limit_s = max(_FIRST_CALL_SECONDS, _FIRST_CALL_BUDGETS * self._budget_s)
        limit_s *= _TIMES_AS_LONG if compiles else 1
        if (side, task) in self._longest_s:
            limit_s = max(_TIMES_AS_LONG * self._longest_s[side, task], 2 * _IDLE_SECONDS)
        sampled_at, cpu_s = -math.inf, 0.0

        def check() -> None:
            nonlocal sampled_at, cpu_s
            now, is_idle = time.monotonic(), False
            if now - started > _IDLE_SECONDS / 10 and now - sampled_at >= _IDLE_SECONDS:
                before, cpu_s = cpu_s, usage.cpu_seconds(pid)
                is_idle = sampled_at > started and 0 <= cpu_s - before < _IDLE_SHARE * (now - sampled_at)
                sampled_at = now
            if now > self._deadline and (is_idle or now - started > limit_s):
                state = "did nothing" if is_idle else "did not answer"
                raise ReplayError(
                    f"the worker {state} while {task}, and was ended after {now - started:,.0f} s, as "
                    f"--budget {self._budget_s:g} is spent. If it is only slow, raise --budget."
                )

        yield check
        self._longest_s[side, task] = max(self._longest_s.get((side, task), 0.0), time.monotonic() - started)
