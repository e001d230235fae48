"""Working out groups that gloo did not record."""

from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from etreplay.core.errors import InputError
from etreplay.core.recorded import Group
from etreplay.graph.collectives.agreement import agree
from etreplay.graph.collectives.schedule import Issue, Schedule

TABLE = [(0, 1, 2, 3), (0, 1), (2, 3), (0, 2), (1, 3), (0,), (1,), (2,), (3,)]


def inferred(calls, hinted=None, table=TABLE):
    """`calls` are (members, size). Returns the members found for each, on each rank, and the warnings."""
    schedules = {}
    for rank in range(4):
        own = [members for members in table if rank in members]
        events = []
        for node, (members, size) in enumerate(calls):
            if rank in members:
                issue = Issue(
                    node,
                    "all_reduce",
                    "all_reduce",
                    tuple(range(len(own))),
                    "float32",
                    (size,),
                    None,
                    0,
                    None,
                )
                events += [
                    issue._replace(likely=(own.index(hinted(members, rank)),)) if hinted else issue,
                    node,
                ]
        schedules[rank] = Schedule([Group(str(members), "", members, "gloo") for members in own], events)
    agreement = agree(schedules, "job")
    found = [{agreement.groups_of(rank)[node].ranks for rank in call[0]} for node, call in enumerate(calls)]
    return found, [notice.code for notice in agreement.warnings]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(TABLE), min_size=1, max_size=12))
def test_calls_of_different_sizes_find_their_groups(groups):
    found, _ = inferred([(members, size) for size, members in enumerate(groups)])
    assert found == [{members} for members in groups]


def test_groups_that_are_found_without_a_warning_are_right():
    table, unwarned = TABLE[:5], 0  # A group of one rank fits every call, so it always gives the warning.
    for calls in product(product(table, (1, 2)), repeat=3):
        try:
            found, warnings = inferred(calls, table=table)
        except InputError as refusal:
            assert "the guess may be wrong" in str(refusal), calls
            continue
        if not warnings:
            unwarned += 1
            assert found == [{members} for members, _ in calls], calls
    assert unwarned > 50


def test_hints_settle_what_sizes_cannot():
    calls = [((0, 2), 4), ((1, 3), 4)]
    assert inferred(calls) == ([{TABLE[0]}] * 2, ["guessed_group"])
    assert inferred(calls, lambda members, rank: members) == ([{(0, 2)}, {(1, 3)}], [])


def test_hints_that_would_hang_are_dropped():
    found, _ = inferred([((0, 1), 4)], lambda members, rank: TABLE[0] if rank else members)
    assert found == [{(0, 1)}]
