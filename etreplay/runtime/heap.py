"""Stopping glibc from giving a step's memory back to the system, only to fault it in again in the next."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20  # Where glibc's own threshold ends up in a program that frees large tensors.
_NEVER = -1


@contextmanager
def heap_kept() -> Iterator[None]:
    """How much glibc gives back depends on where small objects happen to lie, so it differs by process.

    A replay has few of them, and loses far more of its heap than the original did.
    """
    is_tuned = any(name.startswith(("MALLOC_TRIM_", "MALLOC_MMAP_")) for name in os.environ)
    if (
        is_tuned
        or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
        or platform.libc_ver()[0] != "glibc"
    ):
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
    libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        # glibc cannot go back to adjusting them itself. Its starting values, once fixed, would map every
        # tensor afresh, so they stay where its own adjustment ends.
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)
        libc.malloc_trim(0)
