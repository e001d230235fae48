"""Keeping the garbage collector from scanning objects in vain."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_BY_PYTHON = 1000  # More means that the program froze objects of its own, which must stay so.
_program_froze = False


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


@contextmanager
def long_lived() -> Iterator[None]:
    """For making a great many objects that will stay, and hold no tensors. They go straight to the oldest
    generation, or the next two collections would scan them after all.

    Where the collector is paused already, the caller decides how long they live.
    """
    if not gc.isenabled():
        yield
        return
    gc.collect(1)  # Young garbage may hold tensors, and must not be promoted with them.
    with collector_paused():
        yield
        global _program_froze
        # Counting walks every frozen object, so once is enough.
        _program_froze = _program_froze or gc.get_freeze_count() >= _FROZEN_BY_PYTHON
        if not _program_froze:
            gc.freeze()
            gc.unfreeze()


def exit_without_collecting() -> None:
    """Skip the last collection, in which scanning torch's objects takes a third of a second."""
    atexit.register(gc.freeze)
