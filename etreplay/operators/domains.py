"""Domains: descriptions of the values that a tensor must hold for an op to accept it.

A trace has no tensor contents, so a replay generates each input from its domain.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from etreplay.core.histogram import Histogram


@dataclass(frozen=True)
class Between:
    """Values spread from `low` to `high`, both included. `high` None sets no upper limit."""

    low: float
    high: float | None = None


@dataclass(frozen=True)
class Offsets:
    """Sorted start offsets, from 0, that divide `total` items into bags, as for EmbeddingBag."""

    total: int
    closed: bool = False  # The last one is `total`.
    ends: bool = False  # The leading 0 is left out.
    even: bool = False  # The bags are of one size, as far as that is possible.


@dataclass(frozen=True)
class Groups(Offsets):
    """Offsets of which more is known than a user's rule can say."""

    multiple: int = 1  # Every group but the last has a multiple of so many items.
    longest: int | None = None
    may_end_early: bool = False  # Items after the last group are padding.
    lengths: Histogram = ()  # The original's, which take the place of `even`.


@dataclass(frozen=True)
class Lengths:
    """Counts that add up to `total`. With `longest`, they start at that and never rise."""

    total: int
    longest: int | None = None


@dataclass(frozen=True)
class Mask:
    """Exactly `count` non-zero elements."""

    count: int


@dataclass(frozen=True)
class PositiveDefinite:
    """Symmetric, well-conditioned matrices."""


@dataclass(frozen=True)
class Normal:
    std: float


@dataclass(frozen=True)
class Made:
    """Whatever `make(generator)` returns: a CPU tensor or a list of the recorded shape."""

    make: Callable[[Any], Any]


@dataclass(frozen=True)
class Saved:
    """The contents that were recorded, as row-major bytes."""

    read: Callable[[], bytes]


@dataclass(frozen=True)
class DropoutState:
    """The random state of cuDNN's recurrent layers. Only cuDNN can make it, in a size that suits the GPU."""


@dataclass(frozen=True)
class Preferably:
    """A domain that may be overridden: other values give NaN or odd timings, but no error."""

    domain: Between | Normal


Domain = (
    Between | Offsets | Lengths | Mask | PositiveDefinite | Normal | Made | Saved | DropoutState | Preferably
)


def intersect(first: Between, second: Between) -> Between | None:
    low = max(first.low, second.low)
    high = min((limit for limit in (first.high, second.high) if limit is not None), default=None)
    return None if high is not None and high < low else Between(low, high)


def hull(first: Between | None, second: Between | None) -> Between | None:
    """The smallest range that holds both. None is the empty range."""
    if first is None or second is None:
        return first or second
    high = None if first.high is None or second.high is None else max(first.high, second.high)
    return Between(min(first.low, second.low), high)


def contains(outer: Between, inner: Between) -> bool:
    return intersect(outer, inner) == inner
