"""What workers use of this machine, as seen from their parent."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from etreplay.core.errors import ReplayError
from etreplay.core.host import free_main_memory

SETTLE_SECONDS = 0.02  # A thread pool spins for a while after its last op.
_HEADROOM = 1.1
_HELPER_START_SECONDS = 5.0  # Inductor's helper processes may still be starting when a worker is ready.
_GLANCE_SECONDS = 0.05
_IDLE_SECONDS, _IDLE_SHARE = 10.0, 0.05
_TIMES_AS_LONG = 10
_FIRST_CALL_SECONDS, _FIRST_CALL_BUDGETS = 60.0, 5


class Footprint(NamedTuple):
    """Main memory, in bytes."""

    now: int
    peak: int


def footprint(pid: int, tensor_bytes: int) -> Footprint:
    """The memory of a worker that has run a step. `tensor_bytes` serves if the system keeps no peak."""
    now = int(_summed(pid, _resident))
    return Footprint(now, max(int(_summed(pid, _highest_resident)) or now + tensor_bytes, now))


def free_memory() -> int:
    return free_main_memory(int(_summed(psutil.Process().pid, _resident)))


def cpu_seconds(pid: int) -> float:
    return _summed(pid, lambda process: sum(process.cpu_times()[:2]))


def has_room(prepared: Sequence[Footprint], for_another: bool) -> bool:
    """Whether each can reach its peak again. Running out of main memory may kill any process."""
    needed = sum(used.peak - used.now for used in prepared) + (prepared[-1].peak if for_another else 0)
    return free_memory() >= _HEADROOM * needed


def wait_until_idle(pids: Sequence[int]) -> None:
    deadline, before = time.monotonic() + _HELPER_START_SECONDS, -1.0
    while (now := sum(map(cpu_seconds, pids))) != before and time.monotonic() < deadline:
        before = now
        time.sleep(_GLANCE_SECONDS)


def _summed(pid: int, read: Callable[[psutil.Process], float]) -> float:
    """Over a process and its descendants. One that is gone counts for nothing."""
    total = 0.0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                total += read(process)
    return total


def _resident(process: psutil.Process) -> int:
    return process.memory_info().rss


def _highest_resident(process: psutil.Process) -> int:
    found = re.search(rb"^VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_bytes(), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


class Watchdog:
    """Tells a hung worker from a slow one, once the budget is spent.

    The first rounds run whatever the budget is, so being late does not by itself end a worker.
    """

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
                before, cpu_s = cpu_s, cpu_seconds(pid)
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
