"""What each integer of the recordings becomes at the new size.

The dimensions that ops have been seen to produce come first, because they hold any rounding: an integer that
was the length of a strided convolution's output in every recording is that length at the new size too.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import combinations
from math import gcd, prod

from etreplay.core.recorded import leaves
from etreplay.graph.model import Op
from etreplay.operators import rules
from etreplay.operators.domains import Lengths, Offsets
from etreplay.transforms.resize.alignment import Alignment, Numbers
from etreplay.transforms.resize.polynomials import (
    LARGEST_OFFSET,
    Series,
    believable,
    evaluate,
    is_proportional,
    offset_from,
    varies,
)

Dimension = tuple[Series, int]  # As recorded, and at the new size.
Shapes = Sequence[Sequence[Dimension]]

LARGER_TABLE = "Choose a smaller size, or record a model that was built for this one"
_MOST_FACTORS = 4


class NoFitError(Exception):
    """The text completes a sentence about an op, and says what to record."""


class Dimensions:
    """Those of some tensors, and the products of each tensor's own. Several values mean a coincidence."""

    def __init__(self, shapes: Shapes = ()) -> None:
        self._values: dict[Series, set[Fraction]] = defaultdict(set)
        self._units: dict[tuple[int, Series], set[Fraction]] = defaultdict(set)  # By count of factors too.
        self._multiples: dict[Series, set[int]] = defaultdict(set)  # Of each unit, those that were seen.
        for shape in shapes:
            self.add(shape)

    def add(self, shape: Sequence[Dimension]) -> None:
        growing = [(series, value) for series, value in shape if varies(series)]
        for series, value in growing:
            self._values[series].add(Fraction(value))
        for count in range(1, min(len(growing), _MOST_FACTORS) + 1):
            for factors in combinations(growing, count):
                product, value = _product(factors)
                if any(product):
                    unit, multiple = _in_lowest_terms(product)
                    self._units[count, unit].add(Fraction(value, multiple))
                    self._multiples[unit].add(multiple)

    def equal_to(self, series: Series) -> set[Fraction]:
        return self._values.get(series, set())

    def multiples(self, series: Series) -> set[Fraction]:
        """A fraction of one takes a third recording."""
        unit, multiple = _in_lowest_terms(series)
        if len(series) == 2 and all(multiple % seen for seen in self._multiples.get(unit, ())):
            return set()
        found = (self._units.get((count, unit)) for count in range(1, _MOST_FACTORS + 1))
        return {value * multiple for value in next(filter(None, found), ())}

    def near(self, series: Series) -> set[Fraction]:
        offsets = ((offset_from(series, known), values) for known, values in self._values.items())
        return {
            value + offset
            for offset, values in offsets
            if offset is not None and abs(offset) <= LARGEST_OFFSET
            for value in values
        }


class Integers:
    def __init__(self, sizes: Series, size: int, from_data: Iterable[Series] = ()) -> None:
        """`from_data` has the integers that depend on the contents of tensors."""
        self.sizes, self.size = sizes, size
        self.known = Dimensions([[(sizes, size)]])
        self.estimates = 0  # How many times one was given.
        self.from_data = set(from_data)

    @property
    def one_more_size(self) -> str:
        """Advice. The further it lies from the others, the more it tells."""
        largest = self.sizes[-1]
        size = min(self.size, 4 * largest) if self.size > largest else 2 * largest
        return f"Record at one more size, such as {size:,}"

    def value(self, series: Series, own: Shapes = ()) -> int:
        """`own` has the shapes of tensors that the integer is known to describe."""
        if not varies(series):
            return series[0]
        tables = Dimensions(own), self.known
        values = next(filter(None, (table.equal_to(series) for table in tables)), None)
        if not values and series in self.from_data:
            return self.estimate(series)
        values = values or next(filter(None, (table.multiples(series) for table in tables)), None)
        return self._only(series, values or self._fitted(series))

    def estimate(self, series: Series, shapes: Shapes = ()) -> int:
        """A number that depends on the data in tensors of these shapes, scaled as the last of them is."""
        self.estimates += 1
        if len(known := Dimensions(shapes).equal_to(series) or self.known.equal_to(series)) == 1:
            return int(min(known))
        growing = (whole for shape in reversed(shapes) if shape and varies((whole := _product(shape))[0]))
        value = self.share(series, next(growing, (self.sizes, self.size)))
        # A mask may be regular, as one for all but the diagonal. Chance seldom gives such a polynomial.
        regular = believable(self.sizes, series) if len(series) > 2 else None
        if regular and not regular[0] and value / 2 < (exact := evaluate(regular, self.size)) < value * 2:
            value = round(exact)
        self.known.add([(series, value)])
        return value

    def share(self, series: Series, whole: Dimension) -> int:
        """The same share of `whole` as in the recordings."""
        self.estimates += 1
        if not varies(series):
            return series[0]  # Other ops repeat it, and nothing tells it from a constant there.
        return round(Fraction(sum(series) * whole[1], sum(whole[0]) or 1))

    def _fitted(self, series: Series) -> set[Fraction]:
        if polynomial := believable(self.sizes, series):
            return {evaluate(polynomial, self.size)}
        if (offset := offset_from(series, self.sizes)) is not None:
            return {Fraction(self.size + offset)}
        return self.known.near(series)

    def _only(self, series: Series, values: set[Fraction]) -> int:
        seen = f"has a number that is {listed(series)} at sizes {listed(self.sizes)}"
        rounding = (
            f"Something rounds: choose a size that differs from a recorded one by a multiple of "
            f"{spacing(self.sizes)}, or record at sizes that round as {self.size} does"
        )
        if not (self.size - self.sizes[0]) % spacing(self.sizes):
            rounding = f"Record at other sizes, nearer to {self.size}"
        if not values:
            raise NoFitError(
                f"{seen}, which does not settle it at {self.size}. {self.one_more_size}. If the program "
                f"pads or rounds, record at sizes that round as {self.size} does"
            )
        if len(values) > 1:
            choices = " or ".join(f"{float(each):g}" for each in sorted(values)[:2])
            raise NoFitError(f"{seen}, and could be {choices} at {self.size}. {rounding}")
        [value] = values
        if value.denominator > 1:
            raise NoFitError(f"{seen}, and would be {float(value):g} at {self.size}. {rounding}")
        if value * max(series, key=abs) < 0:
            raise NoFitError(
                f"{seen}, and would be {value} at {self.size}. The program pads, or has a limit: record at "
                f"sizes nearer to {self.size}"
            )
        return int(value)


def spacing(sizes: Series) -> int:
    """Sizes that lie a multiple of this apart round alike, if the recorded ones do."""
    return gcd(*(size - sizes[0] for size in sizes))


def listed(items: Sequence[object]) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def _product(factors: Sequence[Dimension]) -> Dimension:
    recorded, values = zip(*factors, strict=True)
    return tuple(map(prod, zip(*recorded, strict=True))), prod(values)


def _in_lowest_terms(series: Series) -> tuple[Series, int]:
    multiple = gcd(*series) * (-1 if max(series, key=abs) < 0 else 1)
    return tuple(value // multiple for value in series), multiple


def integers_from_data(aligned: Alignment) -> set[Series]:
    """What was read back from a tensor, and how many items were divided into bags of uneven length."""
    found: set[Series] = set()
    for ops, call in zip(zip(*(g.ops for g in aligned.graphs), strict=True), aligned.calls, strict=True):
        if ops[-1].operator.reads_on_host:
            found.update(tuple(each) for each in leaves(call.outputs, Numbers) if type(each[0]) is int)
        found.update(zip(*map(_totals, ops), strict=False))
    return {series for series in found if not is_proportional(series, aligned.sizes)}


def _totals(op: Op) -> Iterator[int]:
    rule = rules.input_rule(op.operator.name, op.operator.overload_name)
    try:
        needs = rule(op.call()) if rule else {}
    except Exception:  # A rule that does not suit the call. A replay says so.
        return
    yield from (need.total for need in needs.values() if isinstance(need, Offsets | Lengths))
