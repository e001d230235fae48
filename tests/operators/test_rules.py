import pytest

from etreplay import rules
from etreplay.operators import rules as book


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
