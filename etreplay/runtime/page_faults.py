"""Incurring the page faults that the original took on a CPU, and that a replay avoids by keeping its heap."""

import mmap
import sys
from contextlib import suppress

import torch

_MOST_BYTES = 64 << 20


class FreshPages:
    """Scratch memory that is written and given back in every step, as a part of the original's heap was."""

    def __init__(self, count: int) -> None:
        self._bytes = count * mmap.PAGESIZE
        self._memory = mmap.mmap(-1, min(self._bytes, _MOST_BYTES), flags=mmap.MAP_PRIVATE)
        self._values = torch.frombuffer(self._memory, dtype=torch.float32)
        if sys.platform == "linux":
            with suppress(OSError):  # A kernel without huge pages.
                self._memory.madvise(mmap.MADV_NOHUGEPAGE)

    def fault(self) -> None:
        for done in range(0, self._bytes, _MOST_BYTES):
            nbytes = min(self._bytes - done, _MOST_BYTES)
            # torch's threads share the faults, as they did in the original's kernels.
            self._values[: nbytes // self._values.itemsize].fill_(1.0)
            self._memory.madvise(mmap.MADV_DONTNEED, 0, nbytes)
