"""Facts about this machine and process that need no torch."""

import ctypes
import platform
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
DEVICE_TYPE = re.compile(r"(cpu|cuda)(:\d+)?")  # Older recordings name no model.


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"^model name\s*: (.*)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return found[1].strip() if found else platform.processor() or platform.machine()


def are_different_devices(first: str, second: str) -> bool:
    first, second = (" ".join(name.lower().split()) for name in (first, second))
    kinds = [DEVICE_TYPE.fullmatch(name) for name in (first, second)]
    if kinds[0] and kinds[1]:
        return kinds[0][1] != kinds[1][1]
    # One name may say more than the other, but only in whole words: an A10 is no A100.
    shorter, longer = sorted((first, second), key=len)
    return not any(kinds) and not re.search(rf"(?<!\w){re.escape(shorter)}(?!\w)", longer)


def free_main_memory(held_bytes: int) -> int:
    """A container may have less than its host. `held_bytes` is what our processes hold of it."""
    import psutil

    available = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int((_CGROUP / name).read_text()) - held_bytes)
    if sys.platform == "linux" and (cap := (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)[0]) > 0:
        available = min(available, cap - process.memory_info().vms)  # From `ulimit -v`.
    return available


def trim_heap() -> None:
    """Give malloc's free memory back to the system. Python's own objects cannot reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def page_faults() -> int:
    """How many pages the system has mapped for this process so far, without reading from a disk."""
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def describe_exit(status: int) -> str:
    """How a process ended, from a status that is negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(known): known.name for known in signal.Signals}
    cause = ", which is also what the system does when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by {names.get(-status, f'signal {-status}')}{cause}"
