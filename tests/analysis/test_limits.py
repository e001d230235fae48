"""Each limit and each condition of the gates, with a case just inside it and one just outside."""

from dataclasses import replace

import pytest

import etreplay
from etreplay.analysis.gate import paired
from etreplay.analysis.gate.comparability import knows_more_memory, low_coverage, replay_failures
from etreplay.analysis.gate.evidence import allowance, with_scaled_ops
from etreplay.analysis.gate.host import host_change, host_failures
from etreplay.analysis.gate.suite import result_files
from etreplay.analysis.stats import Estimate, Gate, inlier_positions, quartiles, verdict_of
from etreplay.results.model import CollectiveRow, Memory, Original, ReferenceTurn, WholeStep
from tests.replaying import codes
from tests.results.build import op, repeated, result_of

ALL_REDUCE = CollectiveRow(0, 9, "all_reduce", [0, 1], 64)


def changed(result, **fields):
    """A copy with other fields. `part__name` is a field of one of its parts."""
    for key, value in fields.items():
        part, _, name = key.partition("__")
        if name:
            old = getattr(result, part)
            value = old | {name: value} if isinstance(old, dict) else replace(old, **{name: value})
        result = replace(result, **{part: value})
    return result


def hosted(host_ms, recorded_ms=None, host_us=10.0, **row):
    """10 ms of ops, and this much between them."""
    result = result_of([op(1, original_host_us=host_us, **row)], [[10.0]])
    result.whole_step = WholeStep(10 + host_ms, [[10 + host_ms]], host_ms=host_ms)
    result.original = Original(recorded_ms or 10 + host_ms, "unprofiled")
    return result


@pytest.mark.parametrize(
    "new, spread_ms",
    [
        (hosted(9), 3.5),  # Three quarters of the base's, and half a millisecond.
        (hosted(9, recorded_ms=27), 5.5),  # And a quarter of the 8 ms that its ops lost,
        (hosted(9, recorded_ms=500), 13.5),  # up to 10 ms.
        (hosted(9, host_us=20), 10.5),  # Its machine was half as fast,
        (hosted(9, host_us=20, syncs=True), 3.5),  # which an op that waits does not show,
        (hosted(9, host_us=20, kind="collective"), 3.5),
        (hosted(9, host_us=None), 3.5),
    ],
)
def test_how_far_the_hosts_work_may_rise_by_chance(new, spread_ms):
    assert host_change(hosted(4), new).spread_ms == pytest.approx(spread_ms)


def test_one_recording_on_both_sides_does_not_hide_a_rise():
    assert host_change(hosted(4, 14), hosted(11, 14)).step_change == pytest.approx(0.5)


@pytest.mark.parametrize("lack", [{"whole_step": None}, {"whole_step__host_ms": None}])
def test_host_work_needs_both_sides(lack):
    assert host_change(changed(hosted(4), **lack), hosted(9)) is None
    assert host_change(hosted(4), changed(hosted(9), **lack)) is None
    assert host_change(changed(hosted(4), whole_step__median_ms=0), hosted(9)) is None


@pytest.mark.parametrize(
    "base, new, fails",
    [
        ({}, {"step_ms": 42.4}, False),  # Four times the threshold's 10.5 ms, and half a millisecond.
        ({}, {"step_ms": 42.6}, True),
        ({}, {"step_ms": 99, "source": "kineto"}, False),
        ({}, {"step_ms": 99, "device": "another"}, False),
        ({}, {"step_ms": None}, False),
        ({"step_ms": None}, {"step_ms": 99}, False),
    ],
)
def test_the_recorded_step_alone(base, new, fails):
    sides = [result_of(original=replace(Original(10, "unprofiled"), **own)) for own in (base, new)]
    assert bool(host_failures(*sides, None, 0.0, Gate())) == fails


def test_the_recorded_step_is_not_asked_where_the_hosts_work_is_known():
    sides = hosted(4), hosted(4, recorded_ms=500)
    assert host_failures(*sides, host_change(*sides), 0.0, Gate()) == []


def test_the_default_gate():
    assert Gate() == Gate(threshold=0.05, memory_threshold=0.1, fail_inconclusive=False, confidence=0.95)
    assert (paired.MIN_ROUNDS, paired.MAX_ROUNDS) == (3, 300)
    with pytest.raises(etreplay.InputError, match="at least 3; replay with --repeats 5"):
        etreplay.compare(*[repeated({"aten::mm": 10}, repeats=2)] * 2)


def test_a_small_gain_is_no_improvement_however_sure():
    assert verdict_of(Estimate(-0.04, -0.041, -0.039, 0.95), 0.05) == "unchanged"
    assert quartiles([2.0]) == (2.0, 2.0)


@pytest.mark.parametrize("slow, kept", [(1.09, 5), (1.11, 4)])
def test_an_outlier_is_a_tenth_slower_at_least(slow, kept):
    assert len(inlier_positions([1, 1, 1, 1, slow], [1] * 5)[0]) == kept


@pytest.mark.parametrize("base, new, warned", [(None, 500, False), (100, None, True), (None, None, False)])
def test_memory_is_gated_only_between_two_peaks(base, new, warned):
    found = etreplay.compare(*(repeated({"aten::mm": 10}, memory=Memory(peak)) for peak in (base, new)))
    assert found.memory_change is None and ("no_memory" in codes(found)) == warned


@pytest.mark.parametrize("base, new, expected", [(100, 200, True), (100, 50, False), (None, 200, False)])
def test_a_true_peak_above_a_lower_bound(base, new, expected):
    sides = result_of(memory=Memory(base)), result_of(memory=Memory(new, lower_bound=False))
    assert knows_more_memory(*sides) == expected


def covering(share):
    skipped = op(2, original_us=share and 100 - 100 * share, status="skipped")
    return result_of([op(1, original_us=share and 100 * share), skipped])


@pytest.mark.parametrize(
    "base, new, fails", [(0.95, 0.86, False), (0.95, 0.84, True), (None, 0.5, False), (0.95, None, False)]
)
def test_coverage_by_time_may_fall_by_a_tenth(base, new, fails):
    assert bool(replay_failures(covering(base), covering(new))) == fails


def test_an_unknown_share_is_too_little():
    whole = result_of([op(1)])
    assert "an unknown part" in low_coverage(whole, changed(whole, coverage__hidden_work=True)).message


OTHER_TRACE, FEWER = {"trace__digest": "other"}, {"coverage__replayed": 1}


@pytest.mark.parametrize(
    "base, new, fails",
    [
        ({}, OTHER_TRACE | FEWER, False),
        ({}, OTHER_TRACE | FEWER | {"settings__subgraph": "head"}, True),
        ({}, OTHER_TRACE | {"settings__subgraph": "head"}, False),
        ({}, OTHER_TRACE | {"settings__skip": ["x"], "coverage__partial": True}, True),
        ({}, {"settings__skip": ["x"], "coverage__partial": True}, False),  # It has as many ops as before.
        ({}, OTHER_TRACE | FEWER | {"settings__ops": "all"}, False),
        ({"settings__subgraph": "head"}, OTHER_TRACE | FEWER, False),
        ({"step__rank_median_ms": [1, 1]}, {"trace__world_size": 2}, True),
        ({"step__rank_median_ms": [1, 1]}, {}, False),
        ({"step__rank_median_ms": [1, 1]}, {"trace__world_size": 2, "step__rank_median_ms": [1, 1]}, False),
        ({}, {"trace__world_size": 2}, False),
    ],
)
def test_when_a_run_has_left_work_out(base, new, fails):
    result = result_of([op(1), op(2)])
    assert bool(replay_failures(changed(result, **base), changed(result, **new))) == fails


def with_reference(turns=4, slowness=1.0, stop=1.0, ops=True):
    result = repeated({"aten::mm": 10_000}, noise=0)
    result.ops = [replace(row, flops=10**9, bytes=10**6) for row in result.ops] * ops
    result.step.samples_ms = [[10.0 * slowness] * (turns - 1)] * 5
    times_us = [1e3 * slowness * (stop if at == 1 else 1) for at in range(turns)]
    result.step.reference = [[ReferenceTurn(min(at, 1), us, us, us) for at, us in enumerate(times_us)]] * 5
    return result


@pytest.mark.parametrize(
    "base, new, adjusts",
    [({}, {}, True), ({}, {"turns": 3}, False), ({"ops": False}, {}, False), ({}, {"ops": False}, False)],
)
def test_adjusting_takes_four_turns_and_the_ops_bounds(base, new, adjusts):
    assert bool(allowance(with_reference(**base), with_reference(**new)).adjusted_ms) == adjusts


def test_adjusting_leaves_a_part_of_the_machines_change_as_doubt():
    found = etreplay.compare(with_reference(), with_reference(slowness=1.5))
    assert found.adjusted and found.interval[1] == pytest.approx(1.5**0.15 - 1, abs=1e-3)


@pytest.mark.parametrize("stop, warned", [(1.16, False), (1.28, True)])
def test_brief_stops_are_named_from_a_twentieth(stop, warned):
    assert (
        "machine_changed" in codes(etreplay.compare(with_reference(), with_reference(stop=stop)))
    ) == warned


@pytest.mark.parametrize(
    "base, new, same", [({}, {}, True), (None, {"A": "1"}, True), ({}, {"A": "1"}, False)]
)
def test_variables_count_only_if_both_sides_have_noted_them(base, new, same):
    sides = with_reference(), with_reference()
    for side, variables in zip(sides, (base, new), strict=True):
        side.environment |= {} if variables is None else {"variables": variables}
    assert allowance(*sides).machine.same_software == same


def test_a_reference_whose_turns_make_no_sense_is_ignored():
    new = with_reference()
    new.step.reference = [
        [replace(turn, steps=1 - (at == 3)) for at, turn in enumerate(new.step.reference[0])]
    ] * 5
    assert allowance(with_reference(), new) is None


@pytest.mark.parametrize(
    "fields, clock, expected_us",
    [
        ({}, "host", 20_000),  # On a CPU the ops add up to the step.
        ({"collectives": [ALL_REDUCE]}, "host", 8000),
        ({"step__rank_median_ms": [10, 10]}, "host", 8000),
        ({}, "device", 8000),
    ],
)
def test_op_times_are_scaled_with_the_step(fields, clock, expected_us):
    ops = [
        op(1, replay_us=4000, repeats_us=[4000] * 3, clock=clock),
        op(2),
        op(3, replay_us=7, repeats_us=[7]),
    ]
    scaled = with_scaled_ops(changed(result_of(ops, [[10.0]] * 3), **fields), [20.0] * 3)
    assert [row.replay_us for row in scaled.ops] == [pytest.approx(expected_us), None, 7]


@pytest.mark.parametrize("ops", [[op(1)], [op(1, replay_us=0.0, repeats_us=[0.0] * 3)]])
def test_ops_without_times_are_not_scaled(ops):
    result = result_of(ops, [[10.0]] * 3)
    assert with_scaled_ops(result, [20.0] * 3) is result and paired.scale_op_times(result, 20.0) is result


def test_a_rounds_ops_add_up_to_its_step_unless_it_communicates():
    result = result_of([op(1, replay_us=4000), op(2)])
    assert [row.replay_us for row in paired.scale_op_times(result, 20.0).ops] == [20_000, None]
    assert paired.scale_op_times(changed(result, collectives=[ALL_REDUCE]), 20.0).ops[0].replay_us == 4000


def working(flops=100, nbytes=100, rank=0, **fields):
    row = op(1, flops=flops, bytes=nbytes, syncs=False, rank=rank)
    return changed(result_of([row], memory=Memory(estimated_peak_bytes=100, lower_bound=False)), **fields)


@pytest.mark.parametrize(
    "new, leading", [(working(101, 200), "bytes"), (working(101, 50), "bytes"), (working(101), "flops")]
)
def test_the_leading_figure_is_the_first_that_rose_or_fell_or_changed(new, leading):
    assert etreplay.compare(working(), new, by="work").leading == leading


def test_a_job_of_other_ranks_has_lost_none():
    assert etreplay.compare(working(rank=1), working(), by="work").passed


def test_what_a_verdict_by_work_cannot_see():
    def unseen(new):
        return " ".join(etreplay.compare(new, new, by="work").unseen)

    assert "kept longer" not in unseen(working()) and "cannot run" not in unseen(working())
    assert "kept longer" in unseen(working(memory__lower_bound=True))
    assert "1 op(s) that cannot run" in unseen(covering(0.9))


def test_a_benchmark_of_operators_has_no_work_to_compare():
    step = changed(repeated({"aten::mm": 10}), ops=working().ops)
    calls = changed(step, settings__benchmark="ops")
    with pytest.raises(etreplay.InputError, match="single operators"):
        etreplay.compare(step, calls, by="work")
    assert etreplay.compare(step, calls).work == etreplay.compare(calls, step).work == {}


def test_a_rise_in_work_is_a_regression():
    assert etreplay.compare(working(), working(200), by="work").verdict == "regression"


def test_a_round_is_set_aside_from_three_deviations():
    def kept(last):
        ratios = [0.8, 0.9, 1.0, 1.0, 1.1, 1.25, last]
        return len(paired.paired_evidence([paired.Pair(1, each) for each in ratios], Gate(), "", "").new_ms)

    assert (kept(1.9), kept(2.3)) == (7, 6)


def test_a_suite_takes_only_visible_json_files(tmp_path):
    for name in ("a.json", "notes.txt", ".hidden/b.json", "c.json/d.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(result_files(tmp_path)) == ["a.json", "c.json/d.json"]
