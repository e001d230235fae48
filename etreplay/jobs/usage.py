"""What workers use of this machine, as seen from their parent."""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from etreplay.host import free_main_memory

_GLANCE_SECONDS = 0.05


class Footprint(NamedTuple):
    """Main memory, in bytes."""

    now: int
    peak: int


def footprint(pid: int, tensor_bytes: int) -> Footprint:
    """Of a worker that has run a step. `tensor_bytes` stands in where the system keeps no peak."""
    now = int(_summed(pid, _resident))
    return Footprint(now, max(int(_summed(pid, _highest_resident)) or now + tensor_bytes, now))


def free_memory() -> int:
    return free_main_memory(int(_summed(psutil.Process().pid, _resident)))


def cpu_seconds(pid: int) -> float:
    return _summed(pid, lambda process: sum(process.cpu_times()[:2]))


def wait_until_idle(pids: Sequence[int], most_seconds: float) -> None:
    deadline, before = time.monotonic() + most_seconds, -1.0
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
