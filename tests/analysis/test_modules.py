"""The tree of modules, and what a comparison says of them."""

import pytest

from etreplay import compare
from etreplay.analysis.breakdown.modules import folded_name, module_tree
from etreplay.analysis.gate.by_time import compare_results
from etreplay.analysis.merge import merge_repeats
from etreplay.analysis.stats import Gate
from etreplay.report.replay.modules import module_table
from tests.results.build import layered_result, op, result_of


@pytest.mark.parametrize(
    "names, folded",
    [
        (["h.3.fc1"], "h.3.fc1"),
        ([f"h.{n}.fc1" for n in range(12)], "h.[0-11].fc1"),
        (["h.0", "h.1", "h.3"], "h.[0-1,3]"),
        ([f"h.{n}" for n in range(0, 20, 2)], "h.[0,2,...,18]"),
    ],
)
def test_names_fold_by_their_numbers(names, folded):
    assert folded_name(names) == folded


def test_the_table_folds_equal_layers_and_puts_the_costliest_first():
    table = module_table(layered_result((64, 128, 64, 64)), 20)
    assert [(depth, row[0], row[1]) for depth, row in zip(table.depths, table.rows, strict=True)] == [
        (0, "Model", "Model"),
        (1, "blocks", "ModuleList"),
        (2, "[0,2-3]", "3 x Block"),
        (3, "mlp", "3 x MLP"),
        (3, "attention", "3 x Attention"),
        (2, "1", "Block"),
        (3, "mlp", "MLP"),
        (3, "attention", "Attention"),
        (0, "(optimizer)", ""),
    ]


def test_ops_outside_modules_are_told_apart_by_their_lines():
    result = layered_result()
    for node, line in enumerate((7, 9, 9), 100):
        result.ops.append(op(node, replay_us=50.0, source=f"train.py:{line}"))
    outside = next(branch for branch in module_tree(result).children if branch.name == "(outside modules)")
    lines = [(line.name, line.totals["replay_us"]) for line in outside.children]
    assert lines == [("train.py:9", 100), ("train.py:7", 50)]


def test_a_result_without_modules_has_no_tree():
    assert module_tree(result_of([op(1, replay_us=5.0)])) is None


def compared(base, new):
    return compare_results(merge_repeats([base] * 3), merge_repeats([new] * 3), Gate())


def test_one_widened_layer_is_one_changed_row():
    found = compared(layered_result(), layered_result((64, 128, 64)))
    (row,) = found.modules
    assert (row.name, row.status, row.source, row.delta_us) == ("blocks.1.mlp", "changed", "model.py:20", 300)
    assert row.shapes == "float32[8, 64] to float32[8, 128]"
    assert {(row.status, row.module) for row in found.ops} == {("matched", "blocks.1.mlp")}


def test_a_changed_layer_is_reported_even_if_its_time_is_the_same():
    new = layered_result((64, 128, 64))
    for row in new.ops:
        row.replay_us /= 2 if row.module == "blocks.1.mlp" else 1
    found = compare(*(merge_repeats([each] * 3) for each in (layered_result(), new)))
    assert [(row.status, row.significant) for row in found.modules] == [("changed", False)]
    assert "blocks.1.mlp" in str(found)


def test_layers_that_slowed_down_alike_are_one_row():
    (row,) = compared(layered_result(), layered_result(attention=200.0)).modules
    assert (row.name, row.status, row.delta_us) == ("blocks.[0-2].attention", "matched", 300)


def test_a_base_without_modules_is_still_matched_by_its_ops():
    base = layered_result()
    base.modules = []
    for row in base.ops:
        row.module = row.module_class = None
    found = compared(base, layered_result(mlp=600.0))
    assert [row.name for row in found.modules] == ["blocks.[0-2].mlp"]
    assert {row.status for row in found.ops} == {"matched"}
