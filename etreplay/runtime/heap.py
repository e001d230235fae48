"""Stopping glibc from giving a whole step's memory back to the system after every step."""

import ctypes
import mmap
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_HEAP_BLOCK = 32 << 20  # Where glibc's own threshold ends up in a program that frees large tensors.
_NEVER = 2**31 - 1


class HeapGuard:
    """A replay frees all that it allocates, so glibc may drop the whole heap and fault it in again each step.

    A real program faults a part of its memory in again, as a replay usually does too, but its long-lived
    objects keep the rest. So the allocator is left alone unless most of the step's memory is lost.
    """

    def __init__(self, working_bytes: int) -> None:
        """`working_bytes` is the most CPU memory that a step holds besides its inputs."""
        is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
        self._watching = not is_tuned and platform.libc_ver()[0] == "glibc"
        self._most_faults = max(working_bytes // 2, 1 << 20) // mmap.PAGESIZE
        self._faults: int | None = None
        self._holds_heap = False

    def after_step(self) -> None:
        if not self._watching:
            return
        import resource  # Not on Windows.

        before, self._faults = self._faults, resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        if before is not None and self._faults - before > self._most_faults:
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
            libc.mallopt(_M_TRIM_THRESHOLD, _NEVER)
            self._watching, self._holds_heap = False, True

    def release(self) -> None:
        if self._holds_heap:
            libc = ctypes.CDLL(None)
            libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)
            libc.malloc_trim(0)
