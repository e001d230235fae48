"""Finding the largest size whose memory fits. Each try is a whole resizing, so it makes few."""

from collections.abc import Callable, Iterator
from math import inf

LARGEST_SIZE = 1 << 24
_MOST_GROWTH = 16  # From one try to the next, where nothing else guides it.

# It never falls as the size grows, except that it is infinite at any size that cannot be had.
PeakAt = Callable[[int], float]


def largest_size(
    peak_at: PeakAt, limit: int, fitting: int, spacing: int, above: int = LARGEST_SIZE + 1
) -> int:
    """From `fitting` up to below `above`. It goes by `spacing` first, since the sizes between may round."""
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
