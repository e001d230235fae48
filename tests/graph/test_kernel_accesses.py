"""What a hand-written kernel writes, and whether made-up indices keep it within its tensors."""

import ast
import itertools
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etreplay.graph.triton import bounds
from etreplay.graph.triton.accesses import Tensor, accesses
from etreplay.graph.triton.bounds import ANY, Sum, within

FLOATS = Tensor(4096, ANY)


def followed(body, grid=(4,), **arguments):
    names = ", ".join(arguments)
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = f"def kernel({names}):\n{body}\ndef _launch({names}, _grid):\n    kernel[_grid]({names})"
    return accesses(ast.parse(source), arguments, grid)


def test_an_address_that_no_data_decides_is_as_valid_as_it_was():
    found = followed("at = tl.program_id(0) * 9999\ntl.store(y + at, tl.load(x + at))", x=FLOATS, y=FLOATS)
    assert (found.written, found.steering, found.doubts) == ({"y"}, set(), {})


@pytest.mark.parametrize(
    "index, is_valid",
    [
        ("row", False),
        ("row % 64", True),
        ("row & 63", True),
        ("row >> 1", True),
        ("row // 2", True),
        ("tl.minimum(row, 63)", True),
        ("tl.where(row < 64, row, 0)", True),
        ("tl.where(row < 64, 0, row)", False),
        ("row // 2 - 1", False),
        ("libdevice.unknown(row)", False),
    ],
)
def test_an_index_must_be_shown_to_fit(index, is_valid):
    body = f"""
    row = tl.load(rows + tl.program_id(0)).to(tl.int64)
    tl.store(y + tl.arange(0, 64), tl.load(table + ({index}) * 64 + tl.arange(0, 64)))
    """
    found = followed(body, table=FLOATS, rows=Tensor(4, (0, 127)), y=FLOATS)
    assert found.steering == {"rows"} and (not found.doubts) == is_valid


@pytest.mark.parametrize(
    "guarded",
    [
        "tl.store(y + at, 1.0, mask=at < 4096)",
        "tl.atomic_add(y + at, 1.0, (at >= 0) & (at < 4096))",
        "if at < 4096:\n    tl.store(y + at, 1.0)",
        "if at >= 4096:\n    return\ntl.store(y + at, 1.0)",
    ],
)
def test_a_mask_or_a_branch_is_a_bound(guarded):
    arguments = {"ids": Tensor(1, (0, 9999)), "y": FLOATS}
    found = followed(f"at = tl.load(ids)\n{guarded}", **arguments)
    assert (found.written, found.doubts) == ({"y"}, {})
    assert followed(f"at = tl.load(ids)\n{guarded.replace('4096', '4097')}", **arguments).doubts


@pytest.mark.parametrize(
    "body, cause",
    [
        ("tl.store(y + tl.load(x).to(tl.int32), 1.0)", "contents of x"),
        ("tl.store(ids, 5000)\ntl.store(y + tl.load(ids), 1.0)", "contents of ids"),
        ("tl.store(tl.load(ids).to(tl.pointer_type(tl.float32)), 1.0)", "pointer from a number"),
        ("for at in range(tl.load(ids + 1) - tl.load(ids)):\n    tl.store(y + at, 1.0)", "contents of ids"),
        ("while tl.atomic_cas(ids, 0, 1) == 1:\n    pass", "contents of ids"),
        ("at = 0\nfor _ in range(4096):\n    at += tl.load(ids)\ntl.store(y + at, 1.0)", "contents of ids"),
        ("for each in x:\n    pass", "could not be followed"),
    ],
    ids=["float", "written", "address", "offsets", "lock", "running sum", "no range"],
)
def test_what_made_up_data_could_break_is_named(body, cause):
    doubts = followed(body, x=FLOATS, ids=Tensor(8, (0, 7)), y=FLOATS).doubts
    assert any(cause in text for text in doubts.values())


def test_a_pointer_that_goes_to_unknown_code_may_be_written():
    assert followed("tl.inline_asm_elementwise('', '', [x + 1])", x=FLOATS, y=FLOATS).written == {"x"}


RANGES = st.tuples(st.integers(0, 9), st.integers(0, 5)).map(lambda pair: (pair[0], sum(pair)))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(RANGES, RANGES, st.integers(-3, 3), st.integers(0, 20))
def test_bounds_hold_for_every_value(first, second, factor, limit):
    left, right = within(first), within(second).plus(Sum(constant=1))
    mixed = left.plus(right, factor)
    fact = bounds.at_most(left.plus(right), Sum(constant=limit), is_strict=True).facts
    for a, b in itertools.product(range(first[0], first[1] + 1), range(second[0] + 1, second[1] + 2)):
        found = [
            (bounds.product(mixed, right).range(), (a + factor * b) * b),
            (bounds.quotient(left, right).range(), a // b),
            (bounds.remainder(left, right).range(), a % b),
            (bounds.bitwise_and(left, right).range(), a & b),
            *[(mixed.range(fact), a + factor * b)] * (a + b < limit),
        ]
        assert all(low <= value <= high for (low, high), value in found)
