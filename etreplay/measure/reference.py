"""Fixed work that is timed in turns with the steps, so that a gate can tell when the machine changed.

Saved results are held against each other by these times, so the work must stay the same in every release.
"""

import time
from collections.abc import Callable

import torch

from etreplay.memory.peak import free_memory
from etreplay.results.model import ReferenceTurn
from etreplay.runtime.timing import time_once

# By device type: the dtype, the side of the matrices, and the elements of the buffer that holds them.
# No precision switch of torch's applies to these dtypes, and neither buffer stays in a core's cache.
_SIZES = {"cpu": (torch.float64, 384, 1 << 23), "cuda": (torch.float16, 4096, 1 << 26)}
_TINY_CALLS = 200
_PART_S = 0.008  # Longer than a scheduler's time slice, so that a process which shares the core shows.
_SPARE_MEMORY = 4  # Times the buffer. With less, the step itself might run out.


def fits(device: torch.device) -> bool:
    dtype, _, elements = _SIZES[device.type]
    return free_memory(device) > _SPARE_MEMORY * elements * dtype.itemsize


class Reference:
    """One part for each thing that can bound a step, since a busy machine slows them by different amounts."""

    def __init__(self, device: torch.device) -> None:
        dtype, side, elements = _SIZES[device.type]
        self._device = device
        self._source, self._target = torch.full((2, elements // 2), 1 / side, dtype=dtype, device=device)
        self._matrix, self._product = (
            half[: side * side].view(side, side) for half in (self._source, self._target)
        )
        self._tiny = self._source[:8]

    def turn(self, steps: int) -> ReferenceTurn:
        return ReferenceTurn(steps, *map(self._mean_us, (self._multiply, self._stream, self._dispatch)))

    def _mean_us(self, part: Callable[[], None]) -> float:
        part()  # Untimed, or it would depend on what the step left in the caches.
        times_ms: list[float] = []
        end = time.perf_counter() + _PART_S
        while not times_ms or time.perf_counter() < end:
            times_ms.append(time_once(part, [self._device]))
        return sum(times_ms) / len(times_ms) * 1e3

    def _multiply(self) -> None:
        torch.mm(self._matrix, self._matrix, out=self._product)

    def _stream(self) -> None:
        torch.neg(self._source, out=self._target)

    def _dispatch(self) -> None:
        for _ in range(_TINY_CALLS):
            torch.add(self._tiny, self._tiny)
