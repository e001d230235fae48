"""Leaving tidily when asked to."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def cleaning_up_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that scratch files are removed.

    A replay must not use this: Python handles a signal only between ops, and one that hangs must still end.
    """
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
