"""The largest size at which one rank fits into a given amount of memory."""

from math import inf

from etreplay.errors import InputError
from etreplay.progress import progress
from etreplay.resizing.first_steps import reserved_bytes
from etreplay.resizing.integers import spacing
from etreplay.resizing.peak import estimated_peak
from etreplay.resizing.polynomials import Series
from etreplay.resizing.search import LARGEST_SIZE, largest_size
from etreplay.resizing.trace import Resizer, SizeError

# With luck a size fits in a GPU's allocator although smaller ones do not. So these shares of it must fit too.
_SHARES_BELOW = (0.85, 0.9, 0.95)
_WORTH_A_WARNING = 0.95  # The tensors take less than this share of what the allocator needs.


class Fit:
    def __init__(self, resizer: Resizer, sizes: Series, limit_bytes: int, name: str) -> None:
        self._resizer, self._sizes, self._limit_bytes, self._name = resizer, sizes, limit_bytes, name
        self._needed: dict[int, int] = {}  # Bytes, by size.
        self._tensors: dict[int, int] = {}
        self._refusals: dict[int, SizeError] = {}
        self._bar = progress(None, "Trying sizes", unit="size")

    def close(self) -> None:
        self._bar.close()

    def fits(self, size: int) -> bool:
        return self._needed_at(size) <= self._limit_bytes

    def largest(self, below: int | None) -> int:
        """Raises InputError if none fits."""
        start = self._first_that_fits()
        above = min(below or inf, LARGEST_SIZE + 1 if start in self._sizes else self._sizes[0])
        while True:
            size = largest_size(self._needed_at, self._limit_bytes, start, spacing(self._sizes), int(above))
            if (above := self._too_large_below(size, start)) == inf:
                return size

    def refusal_above(self, size: int) -> str | None:
        """Why the search went no further, unless some larger size needed too much memory."""
        if max(self._needed) > size:
            return None
        larger = [each for each in self._refusals if each > size]
        return str(self._refusals[min(larger)]) if larger else f"No size above {LARGEST_SIZE:,} is tried."

    def is_fragmented(self, size: int) -> bool:
        return self._tensors[size] < _WORTH_A_WARNING * self._needed[size]

    def _first_that_fits(self) -> int:
        size = self._sizes[0]
        while not self.fits(size) and size > 2:
            size = max(size // 2, 2)
        if self.fits(size):
            return size
        if not self._needed:
            raise self._refusals[self._sizes[0]]
        raise InputError(
            f"{self._name}: no size fits in {self._limit_bytes:,} bytes, since size {min(self._needed)} "
            f"needs {self._needed[min(self._needed)]:,}. Give a larger limit."
        )

    def _too_large_below(self, size: int, start: int) -> float:
        if self._needed[size] == self._tensors[size]:  # No allocator was modelled.
            return inf
        step = spacing(self._sizes)
        sizes = (start + int(share * size - start) // step * step for share in _SHARES_BELOW)
        too_large = (
            each for each in sizes if each > start and self._limit_bytes < self._needed_at(each) < inf
        )
        return next(too_large, inf)

    def _needed_at(self, size: int) -> float:
        if size not in self._needed and size not in self._refusals:
            try:
                trace, graph = self._resizer.at(size)
                self._tensors[size] = estimated_peak(graph).nbytes
                self._needed[size] = max(self._tensors[size], reserved_bytes(trace, graph, self._limit_bytes))
            except SizeError as error:
                self._refusals[size] = error.with_traceback(None)
            self._bar.update()
        return self._needed.get(size, inf)
