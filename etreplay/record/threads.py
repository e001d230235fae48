"""Holding the program's other threads still while the dispatcher's tables change.

torch reads those tables without a lock, so a thread that dispatches meanwhile can fail or crash.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HOLD_SECONDS = 1.0
_POLL_MICROSECONDS = 500


@contextmanager
def others_at_rest() -> Iterator[None]:
    """Keep the GIL, so that each other thread stops when its op ends. The block must do no I/O."""
    if threading.active_count() == 1 or not Path("/proc/self/task").is_dir():
        yield
        return
    interval = sys.getswitchinterval()
    sys.setswitchinterval(_HOLD_SECONDS)
    try:
        time.sleep(interval)  # A thread that is waiting for the GIL already would ask for it this soon.
        libc = ctypes.PyDLL(None)  # Unlike Python's own I/O, its calls keep the GIL.
        others = [
            thread.native_id for thread in threading.enumerate() if thread != threading.current_thread()
        ]
        deadline = time.monotonic() + _HOLD_SECONDS / 2
        while any(_is_running(libc, thread) for thread in others) and time.monotonic() < deadline:
            libc.usleep(_POLL_MICROSECONDS)
        yield
    finally:
        sys.setswitchinterval(interval)


def _is_running(libc: ctypes.PyDLL, thread: int | None) -> bool:
    """Or waiting for a core, which it may do in the middle of a dispatch."""
    descriptor = libc.open(f"/proc/self/task/{thread}/stat".encode(), 0)
    if descriptor < 0:
        return False
    text = ctypes.create_string_buffer(128)
    libc.read(descriptor, text, ctypes.c_size_t(len(text) - 1))
    libc.close(descriptor)
    return text.value.rpartition(b") ")[2].startswith(b"R")
