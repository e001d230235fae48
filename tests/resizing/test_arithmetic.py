"""The polynomials and the search, against plain evaluation."""

from math import inf

from hypothesis import given, settings
from hypothesis import strategies as st

from etreplay.transforms.resize.fit import LARGEST_SIZE, largest_size
from etreplay.transforms.resize.polynomials import believable, evaluate, through

quick = settings(max_examples=200, derandomize=True, deadline=None)


def distinct_sizes(count):
    return st.lists(st.integers(2, 512), min_size=count, max_size=count, unique=True).map(sorted).map(tuple)


def values(factors, sizes):
    return tuple(sum(factor * size**power for power, factor in enumerate(factors)) for size in sizes)


@quick
@given(st.lists(st.integers(-999, 10**12), min_size=1, max_size=4), distinct_sizes(4), st.integers(2, 10**9))
def test_enough_points_give_the_polynomial_exactly(factors, sizes, size):
    assert (evaluate(through(sizes, values(factors, sizes)), size),) == values(factors, [size])


@quick
@given(st.lists(st.integers(0, 4096), min_size=2, max_size=2), st.integers(1, 64), distinct_sizes(2))
def test_a_parabola_is_not_taken_for_a_line(lower, square, sizes):
    factors = [min(lower[0], 2), lower[1], square]
    found = believable(sizes, values(factors, sizes))
    assert found is None or found == factors


@quick
@given(
    st.lists(st.integers(0, 1000), min_size=3, max_size=3),
    st.integers(0, 10**12),
    st.sampled_from([1, 2, 16, 24]),
    st.sampled_from([inf, 100, 1025]),
)
def test_the_search_finds_the_largest_size_in_few_tries(factors, spare, spacing, table):
    tried = set()

    def peak_at(size):
        tried.add(size)
        return values(factors, [size])[0] if size < table else inf

    limit = peak_at(32) + spare
    size = largest_size(peak_at, limit, 32, spacing)
    assert len(tried) < 70
    assert peak_at(size) <= limit and (peak_at(size + 1) > limit or size == LARGEST_SIZE)


def test_the_search_steps_over_sizes_that_cannot_be_had():
    assert largest_size(lambda size: inf if size % 8 else size, 1003, 16, 16) == 1000
