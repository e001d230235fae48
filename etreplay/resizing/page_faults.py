"""How many page faults a step on a CPU takes at the new size, because malloc gives its heap back."""

import mmap
from collections.abc import Sequence

from etreplay.recorded import DeviceMemory
from etreplay.resizing.memory import peak_bytes
from etreplay.trace.model import Recording

_MAPPED_BYTES = 32 << 20  # From this size up, glibc never takes a block from its heap.


def heap_faults(recordings: Sequence[Recording | None], resized: DeviceMemory | None) -> int | None:
    """The count is largely chance in any one process, so it takes all recordings' share of the heap."""
    faults = heap_bytes = 0
    for recording in recordings:
        if not (recording and recording.page_faults is not None and (memory := recording.memory.get("cpu"))):
            return None
        faults += max(recording.page_faults - _mapped_bytes(memory) // mmap.PAGESIZE, 0)
        heap_bytes += _heap_bytes(memory)
    return faults * _heap_bytes(resized) // heap_bytes if resized and heap_bytes else None


def _heap_bytes(memory: DeviceMemory) -> int:
    made = (each for each in memory.allocations if each.made_at is not None)
    return peak_bytes(each for each in made if each.nbytes < _MAPPED_BYTES)


def _mapped_bytes(memory: DeviceMemory) -> int:
    """Such blocks are fresh pages each time, in a replay too."""
    made = (each.nbytes for each in memory.allocations if each.made_at is not None)
    return sum(nbytes for nbytes in made if nbytes >= _MAPPED_BYTES)
