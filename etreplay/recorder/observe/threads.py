"""Pausing the program's other threads while the dispatcher's tables change.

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


class ThreadPauser:
    """Pauses other threads by keeping the GIL, and by blocking those that enter a recorder kernel.

    The GIL alone is not enough: a thread may be waiting for it in the middle of a dispatch. Such a thread is
    about to enter one of the recorder's kernels, where `wait_if_paused` stops it safely.
    """

    def __init__(self) -> None:
        self._may_run = threading.Event()
        self._may_run.set()
        self._pausing_thread: int | None = None

    def wait_if_paused(self) -> None:
        if not self._may_run.is_set() and threading.get_ident() != self._pausing_thread:
            self._may_run.wait()

    @contextmanager
    def others_paused(self) -> Iterator[None]:
        """The block must do no I/O, which would release the GIL."""
        if threading.active_count() == 1 or sys.platform != "linux":
            yield
            return
        interval, self._pausing_thread = sys.getswitchinterval(), threading.get_ident()
        self._may_run.clear()
        sys.setswitchinterval(_HOLD_SECONDS)
        try:
            _wait_until_others_idle()
            yield
        finally:
            sys.setswitchinterval(interval)
            self._may_run.set()


def _wait_until_others_idle() -> None:
    """Release the GIL until no other thread uses it, or a deadline passes."""
    libc = ctypes.PyDLL(None)  # Unlike Python's own I/O, its calls keep the GIL.
    deadline = time.monotonic() + _HOLD_SECONDS / 4
    while True:
        others = {thread.native_id or 0 for thread in threading.enumerate()} - {threading.get_native_id(), 0}
        before = _cpu_times(others)
        time.sleep(_FREE_SECONDS)
        give_up_at = time.monotonic() + _HOLD_SECONDS / 2
        while any(_is_running(libc, thread) for thread in others) and time.monotonic() < give_up_at:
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
    """Whether a thread is running or waiting for a core, either of which may be in mid-dispatch."""
    descriptor = libc.open(f"/proc/self/task/{thread}/stat".encode(), 0)
    if descriptor < 0:
        return False
    text = ctypes.create_string_buffer(128)
    libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
    libc.close(descriptor)
    return text.value.rpartition(b") ")[2].startswith(b"R")
