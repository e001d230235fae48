"""Weights for the steps of two sides, such that the batches which each happened to get do not decide.

A step's work is a polynomial in its size, such as the batch's length. So its least-squares fit at sizes
that both sides have is a weighted sum of the steps, and the same weights serve for every op and figure.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction
from operator import mul
from statistics import fmean
from typing import NamedTuple

from etreplay.analysis.diff.match import in_columns
from etreplay.core.confidence import t_quantile

_DEGREE = 2  # Attention is quadratic in the length.
_DIMENSION = re.compile(r"(?<=[\[ ])(\d{1,18})(?=[],])", re.ASCII)
_SHAPE = re.compile(r"\[[^][]*\]")

_Series = tuple[int, ...]  # One dimension, as each step has it.
_Vector = list[Fraction]


class Steps(NamedTuple):
    calls: Sequence[Sequence[tuple[str, str]]]  # Of each step, with their names and shapes.
    are_sample: bool  # The loop has other batches too.


class Weights(NamedTuple):
    of_steps: _Vector  # They add up to 1.
    basis: list[_Vector] | None = None  # Orthogonal, and spanning the fit. None if the mean is exact.

    def mean(self, values: Iterable[float]) -> float:
        return float(sum(map(mul, self.of_steps, map(Fraction, values))))

    def margin(self, values: Sequence[float], confidence: float) -> float:
        """Half the width of the mean's confidence interval, from what the fit leaves."""
        if self.basis is None:
            return 0.0
        if (freedom := len(values) - len(self.basis)) < 1:
            return math.inf
        rest = _without(list(map(Fraction, values)), self.basis, len(values))
        variance = sum(each**2 for each in rest) / freedom * sum(each**2 for each in self.of_steps)
        return t_quantile(confidence, freedom) * math.sqrt(variance)


class Batches(NamedTuple):
    base: Weights
    new: Weights
    sizes: tuple[float, float, float] | None = (
        None  # The mean of each side, and that at which they are compared.
    )

    @property
    def are_exact(self) -> bool:
        return self.base.basis is None and self.new.basis is None

    def margin(self, base: Sequence[float], new: Sequence[float], confidence: float) -> float:
        """Of the difference between the two means of these values."""
        return math.hypot(self.base.margin(base, confidence), self.new.margin(new, confidence))

    def describe(self) -> str:
        if self.sizes:
            return "they vary in size, {:.4g} before and {:.4g} now on average; compared at {:.4g}".format(
                *self.sizes
            )
        return "" if self.are_exact else "they vary, so the spread between steps is allowed for"


def weigh(base: Steps, new: Steps) -> Batches:
    if not (base.are_sample or new.are_sample or min(len(base.calls), len(new.calls)) > 1):
        return Batches(_even(base, False), _even(new, False))
    (before, old_shapes), (after, new_shapes) = _sizes(base), _sizes(new)
    are_alike = bool(old_shapes & new_shapes)  # The size is the same dimension on both sides.
    # The same batches, as with one seed, are compared as they are.
    if (
        sorted(before) == sorted(after)
        if are_alike
        else _calls_in_any_order(base) == _calls_in_any_order(new)
    ):
        return Batches(_even(base, False), _even(new, False))
    if are_alike:
        least, most = max(min(before), min(after)), min(max(before), max(after))
        if common := [size for size in (*before, *after) if least <= size <= most]:
            return Batches(
                _fitted(before, common), _fitted(after, common), (fmean(before), fmean(after), fmean(common))
            )
    return Batches(_even(base, base.are_sample), _even(new, new.are_sample))


def masked(shapes: Iterable[str]) -> str:
    """One text for a call's shapes in several steps, with a star for each dimension that differs."""
    first, *others = distinct = list(dict.fromkeys(shapes))
    if not others or len({len(parts) for parts in map(_DIMENSION.split, distinct)}) > 1:
        return first
    columns = enumerate(zip(*map(_DIMENSION.split, distinct), strict=True))
    return "".join("*" if at % 2 and len(set(column)) > 1 else column[0] for at, column in columns)


def _calls_in_any_order(steps: Steps) -> Counter[tuple[tuple[str, str], ...]]:
    return Counter(map(tuple, steps.calls))


def _even(steps: Steps, is_sample: bool) -> Weights:
    count = len(steps.calls)
    return Weights([Fraction(1, count)] * count, [[Fraction(1)] * count] if is_sample else None)


def _sizes(steps: Steps) -> tuple[_Series, set[str]]:
    """The dimension that varies most often, or what that is a multiple of, and the shapes that have it."""
    counts: Counter[_Series] = Counter()
    shapes: dict[_Series, set[str]] = {}
    columns = (
        own.values() for own in in_columns(steps.calls, lambda call: call[0]) if len(own) == len(steps.calls)
    )
    for texts, count in Counter(tuple(text for _, text in own) for own in columns).items():
        for tensor in zip(*map(_SHAPE.findall, texts), strict=False) if len(set(texts)) > 1 else ():
            for series in zip(*(map(int, _DIMENSION.findall(each)) for each in tensor), strict=False):
                if len(set(series)) > 1:
                    counts[series] += count
                    shapes.setdefault(series, set()).add(masked(tensor))
    if not counts:
        return (), set()
    [(usual, _)] = counts.most_common(1)
    size = min(
        each for each in counts if all(a * usual[0] == b * each[0] for a, b in zip(each, usual, strict=True))
    )
    return size, shapes[size]


def _fitted(sizes: _Series, targets: list[int]) -> Weights:
    """By polynomials that are orthogonal over the sizes. Each vector has its values at the targets too."""
    count, basis = len(sizes), list[_Vector]()
    for power in range(min(_DEGREE, len(set(sizes)) - 1, max(count - 2, 1)) + 1):
        basis.append(_without([Fraction(size) ** power for size in (*sizes, *targets)], basis, count))
    factors = [sum(each[count:], Fraction()) / len(targets) / _dot(each, each, count) for each in basis]
    weights = [_dot([each[at] for each in basis], factors, len(basis)) for at in range(count)]
    return Weights(weights, [each[:count] for each in basis])


def _without(vector: _Vector, basis: list[_Vector], count: int) -> _Vector:
    for other in basis:
        factor = _dot(vector, other, count) / _dot(other, other, count)
        vector = [mine - factor * theirs for mine, theirs in zip(vector, other, strict=True)]
    return vector


def _dot(first: _Vector, second: _Vector, count: int) -> Fraction:
    return sum(map(mul, first[:count], second[:count]), Fraction())
