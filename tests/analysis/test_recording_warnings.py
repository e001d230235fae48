from etreplay.analysis.comparability import recording_warnings
from etreplay.results.model import Original
from tests.results.build import op, result_of


def recording(step_ms=20.0, rows=8, source="unprofiled"):
    ops = [op(node, shapes=f"float32[{rows}, 64]") for node in range(4)]
    return result_of(ops, original=Original(step_ms, source))


def codes(base, new, change=0.0):
    return [notice.code for notice in recording_warnings(base, new, change)]


def test_a_recorded_step_that_rose_far_more_than_its_replay_is_pointed_out():
    assert codes(recording(), recording(100.0)) == ["slower_outside_ops"]
    assert codes(recording(), recording(100.0), change=4.0) == []
    assert codes(recording(), recording(22.0)) == []
    assert codes(recording(), recording(100.0, source="kineto+observer")) == []


def test_the_same_ops_with_other_shapes_are_pointed_out():
    [notice] = recording_warnings(recording(), recording(rows=9), 0.1)
    assert notice.code == "other_shapes" and "float32[8, 64] before, float32[9, 64] now" in notice.message
