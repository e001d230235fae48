"""Holding the program's other threads still while the dispatcher's tables change.

torch reads those tables without a lock, so a thread that dispatches meanwhile can fail or crash.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_HOLD_SECONDS = 1.0
_FREE_SECONDS = 0.005
_POLL_MICROSECONDS = 500
_THREAD_CLOCK = 6  # Linux's low bits for the CPU clock of one thread.


class Turnstile:
    """Holding the GIL is not enough, since a thread may be waiting for it in the middle of a dispatch.

    Such a thread is on its way into one of the recorder's kernels, and there it is safe to stop.
    """

    def __init__(self) -> None:
        self._open = threading.Event()
        self._open.set()
        self._keeper: int | None = None

    def pass_through(self) -> None:
        if not self._open.is_set() and threading.get_ident() != self._keeper:
            self._open.wait()

    @contextmanager
    def closed(self) -> Iterator[None]:
        """The block must do no I/O, which would release the GIL."""
        if threading.active_count() == 1 or sys.platform != "linux":
            yield
            return
        interval, self._keeper = sys.getswitchinterval(), threading.get_ident()
        self._open.clear()
        sys.setswitchinterval(_HOLD_SECONDS)
        try:
            _wait_for_rest()
            yield
        finally:
            sys.setswitchinterval(interval)
            self._open.set()


def _wait_for_rest() -> None:
    """Until no other thread took the GIL when it was free. One that keeps busy elsewhere is given up on."""
    libc = ctypes.PyDLL(None)  # Unlike Python's own I/O, its calls keep the GIL.
    deadline = time.monotonic() + _HOLD_SECONDS / 4
    while True:
        others = {thread.native_id or 0 for thread in threading.enumerate()} - {threading.get_native_id(), 0}
        before = _cpu_times(others)
        time.sleep(_FREE_SECONDS)
        patience = time.monotonic() + _HOLD_SECONDS / 2
        while any(_is_running(libc, thread) for thread in others) and time.monotonic() < patience:
            libc.usleep(_POLL_MICROSECONDS)
        if _cpu_times(others) == before or time.monotonic() > deadline:
            return


def _cpu_times(threads: set[int]) -> dict[int, int]:
    times = {}
    for thread in threads:
        with suppress(OSError):  # It has ended, which `pthread_getcpuclockid` would not survive.
            times[thread] = time.clock_gettime_ns(~thread << 3 | _THREAD_CLOCK)
    return times


def _is_running(libc: ctypes.PyDLL, thread: int) -> bool:
    """Or waiting for a core, which it may do in the middle of a dispatch."""
    descriptor = libc.open(f"/proc/self/task/{thread}/stat".encode(), 0)
    if descriptor < 0:
        return False
    text = ctypes.create_string_buffer(128)
    libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
    libc.close(descriptor)
    return text.value.rpartition(b") ")[2].startswith(b"R")
