"""Keeping the garbage collector from scanning objects in vain."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Nothing made here is garbage, and scanning 100,000 new objects for some doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def exit_without_collecting() -> None:
    """For etreplay's own processes. Scanning torch's objects at exit takes a third of a second."""
    atexit.register(gc.freeze)
