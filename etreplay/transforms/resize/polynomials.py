"""The polynomial through a few whole numbers, in exact arithmetic, and whether to believe it."""

from collections.abc import Sequence
from fractions import Fraction
from math import log, prod

Series = tuple[int, ...]  # One number as each recording has it, in the order of their sizes.
Polynomial = list[Fraction]  # Its coefficients, from the constant up.

HIGHEST_POWER = 4
LARGEST_OFFSET = 2  # Between a dimension and the size, such as for a class token or the last position.


def varies(series: Sequence[object]) -> bool:
    return any(value != series[0] for value in series)


def is_proportional(series: Series, other: Series) -> bool:
    return all(a * other[0] == b * series[0] for a, b in zip(series, other, strict=True))


def offset_from(series: Series, other: Series) -> int | None:
    """What must be added to `other` to give `series`, if one number does."""
    offsets = {a - b for a, b in zip(series, other, strict=True)}
    return offsets.pop() if len(offsets) == 1 else None


def through(sizes: Series, series: Series) -> Polynomial:
    """The one of the lowest degree, by Newton's divided differences."""
    differences = list(map(Fraction, series))
    for order in range(1, len(sizes)):
        for at in range(len(sizes) - 1, order - 1, -1):
            differences[at] = (differences[at] - differences[at - 1]) / (sizes[at] - sizes[at - order])
    polynomial: Polynomial = []
    for size, difference in zip(reversed(sizes), reversed(differences), strict=True):
        terms = zip([difference, *polynomial], [*polynomial, Fraction()], strict=True)
        polynomial = [lower - size * same for lower, same in terms]
    while len(polynomial) > 1 and not polynomial[-1]:
        polynomial.pop()
    return polynomial


def evaluate(polynomial: Polynomial, size: int) -> Fraction:
    return sum((factor * size**power for power, factor in enumerate(polynomial)), Fraction())


def is_confirmed(sizes: Series, polynomial: Polynomial) -> bool:
    """Whether it goes through more points than it took to determine it."""
    return len(polynomial) < len(sizes)


def believable(sizes: Series, series: Series) -> Polynomial | None:
    """The polynomial through these points, if it looks like a shape's arithmetic. Some always fits.

    Two points do not vouch for a fraction of the size, which is how a logarithm or a rounding begins.
    """
    for power in range(1, HIGHEST_POWER + 1):
        factor = Fraction(series[0], sizes[0] ** power)
        if is_proportional(series, tuple(size**power for size in sizes)):
            return [*[Fraction()] * power, factor] if len(sizes) > 2 or factor.denominator == 1 else None
    polynomial = through(sizes, series)
    if is_confirmed(sizes, polynomial):
        return polynomial
    # Rounding leaves odd fractions. Halves without a constant come from counting pairs.
    largest_denominator = 1 if polynomial[0] else 2
    is_whole = all(factor.denominator <= largest_denominator for factor in polynomial)
    # Where the true degree is higher, the constant comes out near the product of the sizes, or above it.
    largest_constant = max(LARGEST_OFFSET, prod(sizes) // 8 if len(sizes) > 2 else 0)
    return polynomial if is_whole and abs(polynomial[0]) <= largest_constant else None


def approximately(sizes: Series, series: Series, size: int) -> int:
    """An amount of memory at the new size: a line with a fixed part, or else a power of the size."""
    (small, large), (less, more) = sizes[-2:], series[-2:]
    if more <= less:
        return more
    if less * large >= more * small:
        return max(round(more + Fraction(more - less, large - small) * (size - large)), 0)
    power = min(round(log(more / less, large / small)), HIGHEST_POWER) if less else 1
    return round(more * Fraction(size, large) ** power)
