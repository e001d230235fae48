import pytest
import torch

import etreplay
from etreplay import rules
from etreplay.operators import rules as book
from tests.observe import observe


@pytest.fixture(autouse=True)
def own_book(monkeypatch):
    monkeypatch.setattr(book, "_input_rules", dict(book._input_rules))
    monkeypatch.setattr(book, "_substitutes", {name: [*found] for name, found in book._substitutes.items()})


def mine(*arguments):
    return {}


def test_a_rule_for_all_overloads_wins_over_a_built_in_one_for_a_single_overload():
    flash, repeat = "aten::_scaled_dot_product_flash_attention", "aten::repeat_interleave"
    assert book.substitutes_for(flash, "", has_out=False) and book.input_rule(repeat, "Tensor")
    rules.substitute(flash)(mine)
    rules.inputs(repeat)(mine)
    assert book.substitutes_for(flash, "", has_out=False)[0].function is mine
    assert book.input_rule(repeat, "Tensor") is mine


def test_a_later_rule_for_one_overload_leaves_the_others_alone():
    built_in = book.input_rule("aten::scatter", "src")
    rules.inputs("aten::scatter.value")(mine)
    assert [book.input_rule("aten::scatter", overload) for overload in ("value", "src")] == [mine, built_in]


@pytest.mark.parametrize(
    "register",
    [
        lambda: rules.inputs(mine),
        lambda: rules.inputs(),
        lambda: rules.substitute("torch.ops.lib.op"),
        lambda: rules.substitute("lib::op", on="cuda:0"),
        lambda: rules.collective("all_reduce", "all_reduce", input="input"),
    ],
)
def test_a_rule_that_could_never_apply_is_refused(register):
    with pytest.raises(ValueError, match=r"lib::op|'cpu' or 'cuda'"):
        register()


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("aten::index_selct", "aten::index_select"),
        ("aten::sub.Tensr", "aten::sub.Tensor"),
        ("aten::sub.Tensor", None),
        ("aten::conv3d", None),  # Right, but for another trace.
    ],
)
@pytest.mark.parametrize("register", [rules.inputs, lambda name: rules.substitute(name, on="cuda")])
def test_a_misspelt_operator_is_reported(register, name, meant, tmp_path):
    x, ids = torch.ones(3), torch.tensor([1])
    register(name)(mine)
    result = etreplay.replay(observe(lambda: x.index_select(0, ids) - x, tmp_path), dry_run=True)
    found = [notice.message for notice in result.warnings if notice.code == "unused_rule"]
    assert [message.rpartition(". ")[2] for message in found] == ([f"Did you mean {meant}?"] if meant else [])


@pytest.mark.parametrize(
    "need", [{"indx": rules.Between(0, 2)}, {"index": rules.Between(0, 2), "slef": None}]
)
def test_a_misspelt_argument_is_reported(need, tmp_path):
    x, ids = torch.ones(3), torch.tensor([1])
    rules.inputs("aten::index_select")(lambda call: need)
    result = etreplay.replay(observe(lambda: x.index_select(0, ids), tmp_path), dry_run=True)
    assert "but its arguments are self, dim, index" in result.coverage.skipped[0].reason
