"""Bounds on a kernel's integers, as sums of unknowns that each have a range."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import inf, isnan

Number = int | Fraction
Range = tuple[float, float]  # Inclusive.
ANY: Range = -inf, inf
_NOTHING: frozenset[str] = frozenset()


@dataclass(eq=False)
class Unknown:
    range: Range
    loaded_from: frozenset[str] = _NOTHING  # If it is an element of a tensor.


@dataclass(frozen=True, eq=False)
class Sum:
    """What a variable holds, in any lane of any program. For a pointer, that is its offset."""

    terms: Mapping[Unknown, Number] = field(default_factory=dict)
    constant: Number = 0
    pointers: frozenset[str] = _NOTHING  # The parameters that it may point into.
    sources: frozenset[str] = _NOTHING  # Those whose contents it depends on.
    facts: tuple[Sum, ...] = ()  # For a condition: if it holds, none of these is above zero.

    def plus(self, other: Sum, factor: Number = 1) -> Sum:
        terms = dict(self.terms)
        for unknown, own in other.terms.items():
            terms[unknown] = terms.get(unknown, 0) + factor * own
        constant, terms = self.constant + factor * other.constant, {u: f for u, f in terms.items() if f}
        return Sum(terms, constant, self.pointers | other.pointers, self.sources | other.sources)

    def times(self, factor: Number) -> Sum:
        return Sum().plus(self, factor)

    def highest(self, facts: Sequence[Sum] = ()) -> float:
        """Taking a multiple of a fact away leaves a sum that is no smaller, and may have a lower bound."""
        best, value = self, self._highest()
        for fact in (*facts, *facts):
            for unknown, factor in fact.terms.items():
                if (ratio := Fraction(best.terms.get(unknown, 0), factor)) > 0:
                    rest = best.plus(fact, -ratio)
                    if (own := rest._highest()) < value or own == value == inf:
                        best, value = rest, own
        return value

    def _highest(self) -> float:
        return self.constant + sum(factor * each.range[factor > 0] for each, factor in self.terms.items())

    def range(self, facts: Sequence[Sum] = ()) -> Range:
        return -self.times(-1).highest(facts), self.highest(facts)


def within(range: Range, parts: Iterable[Sum] = (), loaded_from: frozenset[str] = _NOTHING) -> Sum:
    """A new unknown, which has been computed from `parts`."""
    parts = list(parts)
    pointers, sources = (
        _NOTHING.union(*(getattr(each, name) for each in parts)) for name in ("pointers", "sources")
    )
    return Sum({Unknown(range, loaded_from): 1}, 0, pointers, sources | loaded_from)


def hull(ranges: Iterable[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    return min(lows), max(highs)


def product(left: Sum, right: Sum) -> Sum:
    for one, other in ((left, right), (right, left)):
        if not (one.terms or one.sources):
            return other.times(one.constant)
    corners = [0 if isnan(a * b) else a * b for a in left.range() for b in right.range()]
    return within((min(corners), max(corners)), (left, right))


def quotient(left: Sum, right: Sum) -> Sum:
    (low, high), (least, most) = left.range(), right.range()
    if least <= 0 or low < 0:
        return within(ANY, (left, right))
    return within((low // most, high // least if high < inf else inf), (left, right))


def remainder(left: Sum, right: Sum) -> Sum:
    """It has the sign of the dividend, as in C."""
    (low, high), (least, most) = left.range(), right.range()
    found = (max(min(low, 0), 1 - most), min(max(high, 0), most - 1)) if least > 0 else ANY
    return within(found, (left, right))


def extreme(left: Sum, right: Sum, is_least: bool) -> Sum:
    low, high = map(min if is_least else max, left.range(), right.range())
    return within((low, high), (left, right))


def bitwise_and(left: Sum, right: Sum) -> Sum:
    tops = [high for low, high in (left.range(), right.range()) if low >= 0]
    found = within((0, min(tops)) if tops else ANY, (left, right))
    return Sum(found.terms, 0, found.pointers, found.sources, left.facts + right.facts)


def at_most(left: Sum, right: Sum, is_strict: bool) -> Sum:
    """The condition `left <= right`, or `<`."""
    found = within((0, 1), (left, right))
    fact = left.plus(right, -1).plus(Sum(constant=is_strict))
    return Sum(found.terms, 0, _NOTHING, found.sources, (fact,))


def negated(condition: Sum) -> Sum:
    if len(condition.facts) != 1:
        return within((0, 1), [condition])
    return at_most(Sum(), condition.facts[0], is_strict=True)
