"""A registered op that refuses made-up inputs is never replaced without a word."""

import pytest
import torch

import etreplay
from etreplay.operators import rules
from tests.observe import observe

NAME = "failing_tests::sorted_take"


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    def sorted_take(values, order):
        if order.tolist() != sorted(order.tolist()):
            raise ValueError("order must be sorted")
        return values.index_select(0, order)

    library = torch.library.Library("failing_tests", "DEF")
    library.define("sorted_take(Tensor values, Tensor order) -> Tensor")
    library.impl("sorted_take", sorted_take, "CPU")
    values, order = torch.randn(64, 4), torch.arange(32)
    yield observe(lambda: torch.ops.failing_tests.sorted_take(values, order), tmp_path_factory.mktemp("t"))


def test_running_its_children_instead_is_a_warning(trace):
    result = etreplay.replay(trace, iters=1)
    [message] = [notice.message for notice in result.warnings if notice.code == "ran_as_children"]
    assert NAME in message and "rules.inputs" in message


def test_a_rule_with_a_misspelt_argument_is_named(trace, monkeypatch):
    monkeypatch.setitem(rules._input_rules, NAME, lambda call: {"orders": etreplay.rules.Between(0, 0)})
    [skip] = etreplay.replay(trace, iters=1).coverage.skipped
    assert skip.reason == "its rule names 'orders', but its arguments are values, order"
