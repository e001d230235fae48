"""What the headline, the warnings and the gate make of work that did not replay."""

import pytest

from etreplay.analysis.gate.by_time import compare_results
from etreplay.analysis.stats import Gate
from etreplay.analysis.timing_warnings import timing_warnings
from etreplay.report.replay.summary import headline
from etreplay.results.model import OpRow, Original, Skip
from tests.results.build import repeated


def hiding(share):
    result = repeated({"aten::mm": 1000})
    result.original = Original(5.0, "unprofiled", op_source="kineto")
    result.ops[0].original_us = 1000 * (1 - share)
    result.ops.append(OpRow(0, 9, "compiled region", original_us=1000 * share, status="skipped"))
    result.coverage.ops += 1
    result.coverage.skipped.append(Skip(0, 9, "compiled region", "fused"))
    return result


def test_the_headline_compares_only_if_nearly_all_of_the_work_ran():
    assert "times the original" in headline(hiding(0.02))
    assert "for 12.0% of the work" in headline(hiding(0.88)) and "fast" not in headline(hiding(0.88))


@pytest.mark.parametrize(
    ("base", "new", "verdict"),
    [(0.05, 0.05, "unchanged"), (0.5, 0.5, "inconclusive"), (0.05, 0.4, "regression")],
)
def test_a_gate_does_not_vouch_for_what_it_cannot_see(base, new, verdict):
    comparison = compare_results(hiding(base), hiding(new), Gate())
    assert comparison.verdict == verdict
    assert [each.code for each in comparison.failures] == ["lost_coverage"] * (verdict == "regression")


@pytest.mark.parametrize(("original_us", "warned"), [(100, True), (900, False)])
def test_an_op_that_replays_many_times_slower_is_named(original_us, warned):
    result = hiding(0)
    result.ops[0].original_us = original_us
    assert ("slower_than_original" in [each.code for each in timing_warnings(result)]) == warned
