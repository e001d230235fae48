"""The largest size at which one rank fits into a given amount of memory."""

from collections.abc import Callable, Iterator
from math import inf
from typing import NamedTuple

from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.core.progress import progress
from etreplay.graph.model import Graph
from etreplay.measure.settings import place
from etreplay.memory.parts import estimate_memory
from etreplay.program.lowering.lower import lower
from etreplay.transforms.resize.cuda_allocator import reserved_bytes
from etreplay.transforms.resize.integers import spacing
from etreplay.transforms.resize.polynomials import Series
from etreplay.transforms.resize.trace import Resizer, SizeError

# With luck a size fits in a GPU's allocator although smaller ones do not. So these shares of it must fit too.
_SHARES_BELOW = (0.85, 0.9, 0.95)
_WORTH_A_WARNING = 0.95  # The tensors take less than this share of what the allocator needs.
LARGEST_SIZE = 1 << 24
_MOST_GROWTH = 16  # From one try to the next, where nothing else guides it.

# It never falls as the size grows, except that it is infinite at any size that cannot be had.
PeakAt = Callable[[int], float]
_ON_A_GPU = (
    "The memory of CUDA, NCCL and other libraries, often 1 GiB or more, so leave room for it. What torch's "
    "allocator reserves beyond the tensors: --fit counts that for a recording, as one stream would need it."
)
_ON_A_CPU = "The memory of Python, torch and its libraries, and what malloc keeps beyond the tensors."
_OTHER_KERNELS = "A kernel's own workspace is scaled from the recordings, but it may choose another method."
_OTHER_STEPS = "Other steps, such as an evaluation or the saving of a checkpoint."
_NOT_RECORDED = (
    "Tensors that the step does not touch or that the program keeps after their last use, and kernels' "
    "workspaces. That can be much; `etreplay record` saves them."
)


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


def largest_size(
    peak_at: PeakAt, limit: int, fitting: int, spacing: int, above: int = LARGEST_SIZE + 1
) -> int:
    """The largest size that fits, from `fitting` to below `above`.

    It tries multiples of `spacing` first, since the sizes between may round.
    """
    for step in _divisions(spacing):
        fitting = _largest_by(step, peak_at, limit, fitting, above)
        above = min(above, fitting + step)
    return fitting


def _divisions(step: int) -> Iterator[int]:
    while step > 1:
        yield step
        step //= next(factor for factor in range(2, step + 1) if not step % factor)
    yield 1


def _largest_by(step: int, peak_at: PeakAt, limit: int, start: int, above: int) -> int:
    low, high = 0, -((start - above) // step)  # In steps from `start`. The first fits, and the second not.
    tried = [(low, peak_at(start))]
    while high - low > 1:
        guess = min(_MOST_GROWTH * (low + start / step), (low + high) / 2)
        # Two tries in three follow the line. The third bounds the search where the line misleads.
        if len(tried) > 1 and (len(tried) % 3 or len(tried) < 6):
            guess = _crossing(tried[-2], tried[-1], limit) or guess
        steps = int(min(max(guess, low + 1), high - 1))
        tried.append((steps, peak_at(start + steps * step)))
        low, high = (steps, high) if tried[-1][1] <= limit else (low, steps)
    return start + low * step


def _crossing(one: tuple[int, float], other: tuple[int, float], limit: int) -> float | None:
    """Where the line through two tries meets the limit."""
    if one[1] == other[1] or inf in (one[1], other[1]):
        return None
    return other[0] + (limit - other[1]) * (other[0] - one[0]) / (other[1] - one[1])


class Peak(NamedTuple):
    nbytes: int
    left_out: list[str]


def estimated_peak(graph: Graph) -> Peak:
    around = _ON_A_GPU if any(op.uses_gpu for op in graph.ops) else _ON_A_CPU
    if graph.memory:
        return Peak(graph.memory.peak_bytes, [around, _OTHER_KERNELS, _OTHER_STEPS])
    program = lower(graph, place(graph, Options()))
    return Peak(estimate_memory(program).estimated_peak_bytes or 0, [_NOT_RECORDED, around, _OTHER_STEPS])
