import etreplay
from etreplay.analysis.breakdown.differences import differences
from etreplay.report.replay.sections import waiting_table
from etreplay.results.model import CollectiveRow
from etreplay.timeline.layout import Waiting, original_waiting
from tests.results.build import op, result_of


def call(rank, original_us, kind="all_reduce", group=(0, 1)):
    return CollectiveRow(rank, 0, kind, list(group), 64, original_us=original_us)


def test_the_rank_with_the_shortest_calls_is_the_one_waited_for():
    rows = [
        call(0, 900.0),
        call(0, 5.0, "broadcast"),
        call(0, 300.0),
        call(0, 70.0),
        call(0, 1.0, group=(0, 2)),
    ]
    rows += [call(1, 100.0), call(1, 800.0, "broadcast"), call(1, 200.0), call(1, None)]
    assert original_waiting(result_of(collectives=rows)) == [
        Waiting(1, calls=2, came_last=2, total_us=300.0, waited_us=0.0),
        Waiting(0, calls=2, came_last=0, total_us=1200.0, waited_us=900.0),
    ]


def test_a_dry_run_of_a_gpu_job_shows_who_waited(corpus):
    result = etreplay.replay(corpus / "dlrm-8-ranks", dry_run=True, ops="comms")
    assert sorted(row[0] for row in waiting_table(result, 8).rows) == list("01234567")
    assert all(own.calls == 8 and own.waited_us < own.total_us for own in original_waiting(result))


def test_a_skipped_gpu_op_counts_with_its_phase_on_the_cpu():
    ran = op(1, "aten::mm", 50.0, 5.0, original_clock="device")
    skipped = op(2, "lib::op", None, 7.0, original_clock="device", status="skipped")
    (group,) = differences(result_of([ran, skipped], settings={"device": "cpu"}), "phase")
    assert (group.clock, group.replay_us, group.original_us) == ("host against device", 50.0, 12.0)
