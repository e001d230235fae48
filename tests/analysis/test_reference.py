"""`compare` on a simulated machine whose speed changes, so that the right verdict is known."""

import random

import pytest
import torch

import etreplay
from etreplay.analysis.merge import merge_ranks, merge_repeats
from etreplay.results.model import ReferenceTurn
from tests.observe import observe
from tests.replaying import codes
from tests.results.build import op, result_of

STEPS = 10
OPS = {"compute": {"flops": 10**9, "bytes": 10**6}, "memory": {"bytes": 10**8}, "host": {"bytes": 8}}


def measured(work_ms, slowness=None, *, seed=0, drift=0.0, stops=0.0, **environment):
    """`work_ms` and `slowness` are by bound. Each process drifts, and `stops` hit a third of the turns."""
    draw, processes = random.Random(seed), []
    for _ in range(5):
        own = draw.lognormvariate(0, drift)
        factors = {bound: own * (slowness or {}).get(bound, 1) for bound in OPS}
        ops = [
            op(node, f"aten::{bound}", time_ms * 1e3 * factors[bound] * draw.gauss(1, 0.003), **OPS[bound])
            for node, (bound, time_ms) in enumerate(work_ms.items())
        ]
        step_ms = sum(row.replay_us for row in ops) / 1e3 * (1 + stops)
        result = result_of(ops, [[step_ms * draw.gauss(1, 0.005) for _ in range(STEPS)]])
        result.environment |= environment
        stopped = [1 + 3 * stops * (turn % 4 == 0) for turn in range(STEPS + 1)]
        result.step.reference = [
            [
                ReferenceTurn(
                    min(turn, 1), *(1e3 * each * stop * draw.gauss(1, 0.005) for each in factors.values())
                )
                for turn, stop in enumerate(stopped)
            ]
        ]
        processes.append(result)
    return merge_repeats(processes)


@pytest.mark.parametrize("bound", OPS)
@pytest.mark.parametrize("slowed", OPS)
def test_only_the_part_that_bounds_the_step_is_allowed_for(bound, slowed):
    base = measured({bound: 50})
    same = etreplay.compare(base, measured({bound: 50}, {slowed: 1.25}, seed=1))
    assert same.verdict == "unchanged" and not any(row.significant for row in same.ops)
    assert same.machine.change == pytest.approx(0.25 * (bound == slowed), abs=0.01)
    assert etreplay.compare(base, measured({bound: 55}, {slowed: 0.8}, seed=1)).verdict == "regression"


def test_a_slowdown_is_found_among_processes_that_differ_by_more():
    base = measured({"compute": 50}, drift=0.2)
    new = measured({"compute": 50, "memory": 5}, drift=0.2, seed=1)
    found = etreplay.compare(base, new)
    assert found.verdict == "regression" and found.change == pytest.approx(0.1, abs=0.01)
    assert [row.name for row in found.ops if row.significant] == ["aten::memory"]
    assert found.unexplained == pytest.approx(0, abs=0.1)
    base.step.reference = None
    as_before = etreplay.compare(base, new)
    assert (as_before.verdict, as_before.machine, as_before.adjusted) == ("inconclusive", None, False)


def test_a_load_that_starts_excuses_as_much_as_it_can_explain():
    found = etreplay.compare(measured({"host": 50}), measured({"host": 400}, {"compute": 3}))
    assert found.verdict == "inconclusive" and "machine changed too much" in repr(found)
    for machine in (2.1, 0.4):
        found = etreplay.compare(measured({"host": 50}), measured({"host": 500}, {"compute": machine}))
        assert found.verdict == "regression" and "longer" in repr(found)


def test_brief_stops_that_most_turns_escape_raise_no_alarm():
    found = etreplay.compare(measured({"compute": 50}), measured({"compute": 50}, stops=0.3))
    assert found.verdict == "inconclusive" and "machine_changed" in codes(found)


@pytest.mark.parametrize("other", [{"torch": "9.9"}, {"device": "Another CPU"}, {"threads": 1}])
def test_the_change_that_is_being_tested_is_never_allowed_for(other):
    found = etreplay.compare(measured({"compute": 50}), measured({"compute": 50}, {"compute": 1.3}, **other))
    assert found.verdict == "regression" and ("machine_changed" in codes(found)) == ("torch" in other)


def test_a_variable_that_tunes_a_library_is_no_change_of_the_machine():
    base = measured({"compute": 50}, variables={})
    found = etreplay.compare(
        base, measured({"compute": 50}, {"compute": 1.3}, variables={"MKL_CBWR": "SSE2"})
    )
    assert found.verdict == "regression" and "env.MKL_CBWR" in str(found)


def test_without_op_times_a_changed_machine_only_widens_the_interval():
    sides = measured({"compute": 50}), measured({"compute": 50}, dict.fromkeys(OPS, 1.2))
    for side in sides:
        side.ops[0].replay_us = None
    found = etreplay.compare(*sides)
    assert (found.verdict, found.adjusted) == ("inconclusive", False)


@pytest.mark.parametrize("damage", [{"steps": 7}, {"steps": -1}, {"memory_us": 0.0}, {"host_us": 1e300}])
def test_a_damaged_reference_is_left_out(damage):
    base, new = measured({"compute": 50}), measured({"compute": 60})
    vars(new.step.reference[2][3]).update(damage)
    found = etreplay.compare(base, new)
    assert found.verdict == "regression" and found.machine is None


def test_a_change_that_no_op_shows_is_unexplained():
    base, new = measured({"compute": 50}), measured({"compute": 60})
    base.step.reference = None
    new.ops = [*base.ops, op(9, "aten::new", 2500.0)]
    found = etreplay.compare(base, new)
    assert found.unexplained == pytest.approx(0.75, abs=0.02) and "% of the change (7." in str(found)


def test_ranks_share_the_slowest_turns():
    ranks = [result_of() for _ in range(2)]
    ranks[0].step.reference, ranks[1].step.reference = (
        [[ReferenceTurn(3, 1, 5, 2)]],
        [[ReferenceTurn(3, 4, 1, 2)]],
    )
    assert merge_ranks(ranks).step.reference == [[ReferenceTurn(3, 4, 5, 2)]]


def test_real_repeats_keep_a_turn_before_and_after_their_steps(tmp_path):
    x = torch.ones(64, 64)
    result = etreplay.replay(observe(lambda: x @ x, tmp_path), repeats=2, iters=5)
    result.save(tmp_path / "result.json")
    repeats = etreplay.Result.load(tmp_path / "result.json").step.reference
    assert [(turns[0].steps, sum(turn.steps for turn in turns)) for turns in repeats] == [(0, 5)] * 2
    assert all(min(turn.compute_us, turn.memory_us, turn.host_us) > 0 for turns in repeats for turn in turns)
