import pytest

from etreplay.analysis.gate.by_time import Evidence, compare_results, judge, parse_threshold
from etreplay.analysis.stats import Estimate, Gate
from etreplay.core.errors import InputError
from etreplay.results.model import CollectiveRow, Memory, Mismatch, Skip, TraceInfo, Verification
from tests.results.build import op, repeated, result_of

STEP = {"aten::mm": 30_000, "aten::gelu": 2_000, "aten::add": 5_000}
FASTER = STEP | {"aten::mm": 20_000}


def compare(base, new, **gate):
    return compare_results(base, new, Gate(**gate))


def flagged(rows):
    return [(row.name, row.status) for row in rows if row.significant]


def test_a_regression_names_its_op_despite_a_disturbed_process():
    found = compare(repeated(STEP), repeated(STEP | {"aten::gelu": 6_000}, seed=1, slow={2: 1.5}))
    assert (found.verdict, found.passed) == ("regression", False)
    assert found.interval[0] < 4 / 37 < found.interval[1]
    assert flagged(found.ops) == [("aten::gelu", "matched")]
    assert found.ops[0].share == pytest.approx(1, abs=0.2)
    assert [notice.code for notice in found.warnings] == ["outlier"]


def test_the_threshold_decides():
    base, new = repeated(STEP), repeated(STEP | {"aten::gelu": 6_000}, seed=1)
    assert compare(base, new, threshold=0.2).verdict == "unchanged"
    assert compare(new, base).verdict == "improvement"


def test_tight_steps_inside_processes_are_no_evidence():
    base = result_of(samples=[[time] * 200 for time in (50, 60, 70)])
    new = result_of(samples=[[time] * 200 for time in (55, 66, 77)])
    found = compare(base, new)
    assert (found.verdict, found.passed, found.warnings[0].code) == ("inconclusive", True, "inconclusive")
    assert not compare(base, new, fail_inconclusive=True).passed


def test_hundreds_of_unchanged_ops_are_not_flagged_by_chance():
    step = {("aten::mm", f"float32[{n}]", ""): 100.0 for n in range(150)}
    pairs = [
        (repeated(step, noise=0.05, seed=n), repeated(step, noise=0.05, seed=~n + 99)) for n in range(10)
    ]
    assert sum(len(flagged(compare(*pair).ops)) for pair in pairs) <= 1


def test_added_and_removed_ops_rank_with_the_rest():
    base = repeated({"aten::mm": 30_000, "aten::relu": 1_000, "aten::add": 1_000})
    new = repeated({"aten::mm": 30_000, "aten::erf": 2_000, "aten::add": 5_000}, seed=1)
    expected = [("aten::add", "matched"), ("aten::erf", "added"), ("aten::relu", "removed")]
    assert flagged(compare(base, new).ops) == expected


def test_ops_match_by_shapes_and_scope_but_not_by_node_or_iteration():
    base = repeated(
        {("mm", "[8]", "attention#3"): 9000, ("mm", "[8]", "mlp#3"): 9000, ("mm", "[4]", "mlp#3"): 9000}
    )
    new = repeated(
        {("mm", "[4]", "mlp#7"): 9000, ("mm", "[8]", "mlp#7"): 15_000, ("mm", "[8]", "attention#7"): 9000}
    )
    changes = [row for row in compare(base, new).ops if row.significant]
    assert [(row.shapes, row.scope, row.status) for row in changes] == [("[8]", "mlp", "matched")]


def test_a_renamed_annotation_adds_and_removes_nothing():
    assert flagged(compare(repeated({("mm", "", "old"): 900}), repeated({("mm", "", "new"): 900})).ops) == []


def test_a_change_spread_over_many_scopes_shows_by_operator():
    def layers(gelu_us):
        return {"aten::mm": 50_000} | {("aten::gelu", "", f"layer{n}"): gelu_us for n in range(100)}

    found = compare(repeated(layers(50)), repeated(layers(120), seed=1))
    assert (flagged(found.ops), flagged(found.operators)) == ([], [("aten::gelu", "matched")])


def test_a_collective_is_named_once_by_its_latency():
    def job(time_us):
        ops = [op(1, "mm", 5000), op(2, "launch", 10, kind="collective"), op(3, "wait", time_us, kind="wait")]
        row = CollectiveRow(0, 2, "all_reduce", [0, 1], 64, time_us, repeats_us=[time_us] * 3)
        return result_of(ops, [[5 + time_us / 1e3]] * 3, collectives=[row])

    assert [(row.name, row.delta_us) for row in compare(job(1000), job(3000)).ops] == [("all_reduce", 2000)]


def skip_one(result):
    result.coverage.replayed -= 1
    result.coverage.skipped.append(Skip(0, 1, "aten::gelu", "--skip"))


def select_fewer(result):
    result.coverage.ops = result.coverage.replayed = 2


def skip_part_of_another_trace(result):
    result.trace.digest, result.settings["skip"] = "another", ["aten::mm"]
    result.coverage.partial = True


@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (skip_one, "lost_coverage"),
        (select_fewer, "lost_coverage"),
        (skip_part_of_another_trace, "lost_coverage"),
        (lambda result: setattr(result.trace, "salvaged", True), "salvaged"),
        (lambda result: setattr(result, "memory", Memory(120 << 20)), "memory"),
        (lambda result: setattr(result, "verification", Verification([Mismatch(0, 1, *"abcd")])), "mismatch"),
    ],
)
def test_a_faster_run_can_still_fail(spoil, code):
    new = repeated(FASTER)
    spoil(new)
    found = compare(repeated(STEP), new)
    assert (found.verdict, found.time_verdict, found.passed) == ("regression", "improvement", False)
    assert [failure.code for failure in found.failures] == [code]


def test_a_rank_alone_does_not_pass_for_the_job():
    base, new = repeated(STEP), repeated(FASTER, trace=TraceInfo("toy", "another", world_size=2))
    base.step.rank_median_ms = [37, 37]
    assert [failure.code for failure in compare(base, new).failures] == ["lost_coverage"]


def test_what_is_not_doing_less():
    base, new = repeated(STEP), repeated(STEP)
    skip_one(base), skip_one(new)
    assert compare(base, new).passed and compare(base, repeated(STEP)).passed
    assert compare(repeated(STEP), repeated({"fused": 9000}, trace=TraceInfo("toy", "another"))).passed
    assert compare(repeated(STEP), repeated(STEP, memory=Memory(120 << 20)), memory_threshold=0.2).passed


def test_differences_in_set_up_are_listed():
    new = repeated(STEP, environment={"torch": "2.14.0", "device": "Another CPU", "threads": 2})
    found = compare(repeated(STEP), new)
    assert [(row.name, row.base, row.new) for row in found.differences] == [
        ("environment.torch", "2.13.0", "2.14.0"),
        ("environment.device", "Some CPU", "Another CPU"),
    ]
    assert [notice.code for notice in found.warnings] == ["other_device"]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([], "no step times"),
        ([[9] * 99], "--repeats 5"),
        ([[9], [9], []], "2 repeats"),
        ([[0]] * 3, "no time"),
    ],
)
def test_results_that_could_never_fail_are_refused(samples, message):
    for pair in [(repeated(STEP), result_of(samples=samples)), (result_of(samples=samples), repeated(STEP))]:
        with pytest.raises(InputError, match=message):
            compare(*pair)


def test_evidence_from_another_method_decides_the_step_time():
    evidence = Evidence(Estimate(0.2, 0.15, 0.25, 0.99), [10, 11], [12, 13.2], "pairs", "wait")
    found = judge(result_of(), result_of(), evidence, Gate())
    assert (found.verdict, found.method, found.confidence) == ("regression", "pairs", 0.99)


def test_thresholds_are_percentages_or_fractions():
    assert [parse_threshold(text) for text in ("5%", "5", "0.05", 0.05, "0.5%", "0")] == [0.05] * 4 + [
        0.005,
        0,
    ]
    for text in ("-1", "nan", "inf", "five", ""):
        with pytest.raises(InputError):
            parse_threshold(text)


def test_a_compiled_step_does_not_look_as_if_its_ops_were_removed():
    def job(op_us, collective_us):
        row = CollectiveRow(0, 2, "all_reduce", [0, 1], 64, collective_us)
        return result_of([op(1, "mm", op_us), op(2, kind="collective")], [[9]] * 3, collectives=[row])

    assert [row.name for row in compare(job(5000, 100), job(None, 300)).ops] == ["all_reduce"]


def test_a_true_peak_above_a_lower_bound_is_not_gated():
    bound, true = repeated(STEP), repeated(STEP, memory=Memory(200 << 20, lower_bound=False))
    found = compare(bound, true)
    assert found.passed and "no_memory" in {notice.code for notice in found.warnings}
    assert not compare(repeated(STEP, memory=Memory(100 << 20, lower_bound=False)), true).passed
