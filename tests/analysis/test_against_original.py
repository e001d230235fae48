import pytest

from etreplay.analysis.breakdown.bandwidth import throughput
from etreplay.analysis.breakdown.differences import costliest, differences
from etreplay.analysis.breakdown.original import coverage_by_time, outside_ops_us
from etreplay.analysis.breakdown.parts import leading_rank
from etreplay.report.replay.summary import full_document
from etreplay.results.model import Original
from tests.results.build import op, result_of, training_result

GPU = {"clock": "device", "original_clock": "device"}


@pytest.mark.parametrize(
    ("by", "name"),
    [("op", "aten::add"), ("shape", "aten::add"), ("operator", "aten::add"), ("phase", "backward")],
)
def test_an_inflated_op_heads_the_differences(by, name):
    result = training_result()
    result.ops[25].original_us += 9000
    first = differences(result, by)[0]
    assert first.name == name and first.delta_us < -9000


def test_annotations_include_what_is_nested_in_them():
    ops = [op(1, "a", 10, 5, scope=["model", "head"]), op(2, "b", 7, 5, scope=["model"]), op(3, "c", 99, 1)]
    groups = differences(result_of(ops), "annotation")
    assert [(group.name, group.delta_us) for group in groups] == [("model", 7), ("model / head", 5)]


def test_skipped_ops_count_in_full_and_unlinked_ops_not_at_all():
    ops = [op(1, "mm", 10, 12), op(2, "mm", 500), op(3, "custom", None, 36, status="skipped")]
    result = result_of(ops)
    assert [(group.name, group.delta_us) for group in differences(result)] == [("custom", -36), ("mm", -2)]
    assert [(group.replay_us, group.original_us) for group in costliest(result)] == [(510, None)]
    assert coverage_by_time(result) == 0.25
    ops[2].original_us = None
    assert coverage_by_time(result) is None


def test_kernel_time_and_host_time_are_never_added():
    result = result_of(
        [op(1, "add", 100, 90, replay_host_us=5, original_host_us=25, **GPU), op(2, "add", 3, 4)]
    )
    assert [(g.clock, g.delta_us) for g in differences(result, "operator")] == [("device", 10), ("host", -1)]
    assert [(g.clock, g.delta_us) for g in differences(result, "operator", host=True)] == [("host", -21)]


def test_groups_are_the_mean_over_ranks():
    result = result_of([op(1, "mm", 10, 5), op(1, "mm", 30, 5, rank=1)])
    assert [(group.calls, group.replay_us) for group in differences(result)] == [(2, 20)]
    assert [(group.rank, group.replay_us) for group in differences(result, "op")] == [(1, 30), (0, 10)]


def test_time_outside_ops_is_host_time_of_the_profiled_step():
    ops = [op(1, "mm", 1, 900, original_host_us=100, **GPU), op(2, "add", 1, 150)]
    result = result_of(ops, original=Original(0.4, "unprofiled", 1.0, profiled_step_ms=1.0))
    assert outside_ops_us(result) == 750
    assert "750" not in str(full_document(result).facts), "it is no part of the unprofiled step"
    result.original = Original(1.0, "kineto", 1.0)
    assert "for 750 µs of it the host was in no op" in dict(full_document(result).facts)["Original"]
    result.coverage.partial = True
    assert outside_ops_us(result) is None
    assert outside_ops_us(result_of(ops, original=Original(1.0, "kineto", 0.5))) is None


def test_the_slowest_rank():
    assert leading_rank(training_result(ranks=3)) == 2
    assert leading_rank(result_of([op(1, rank=5)])) == 5


def test_throughput_is_work_over_time():
    ops = [op(n, "mm", us, 2 * us, flops=10**6, bytes=10**3) for n, us in enumerate([5, 15])] + [
        op(9, "add", 1)
    ]
    [row] = throughput(result_of(ops))
    assert (row.flops_per_s, row.bytes_per_s, row.original_flops_per_s) == pytest.approx((1e11, 1e8, 5e10))


def test_ops_that_agree_are_no_differences():
    result = result_of([op(1, "same", 500, 500.2), op(2, "slower", 50, 20)])
    [table] = [each for each in full_document(result).sections if each.title.startswith("Largest diff")]
    assert [row[0] for row in table.rows] == ["slower"]


def test_a_skipped_gpu_op_counts_with_its_phase_on_the_cpu():
    ran = op(1, "aten::mm", 50.0, 5.0, original_clock="device")
    skipped = op(2, "lib::op", None, 7.0, original_clock="device", status="skipped")
    (group,) = differences(result_of([ran, skipped], settings={"device": "cpu"}), "phase")
    assert (group.clock, group.replay_us, group.original_us) == ("host against device", 50.0, 12.0)
