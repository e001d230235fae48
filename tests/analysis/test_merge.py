import pytest

from etreplay.analysis.breakdown.bandwidth import fill_bandwidth
from etreplay.analysis.merge import merge_ranks, merge_repeats
from etreplay.core.notice import Notice
from etreplay.results.model import CollectiveRow, Memory, Mismatch, Original, Verification
from tests.results.build import op, result_of


def test_a_sample_of_several_ranks_is_the_slowest_ranks():
    shared = Notice("a", "on every rank")
    first = result_of([op(1)], [[1, 5, 3]], original=Original(4, "kineto", 1.0), warnings=[shared])
    second = result_of(
        [op(1, rank=1), op(2, rank=1), op(3, rank=1, status="skipped")],
        [[2, 4, 6]],
        memory=Memory(peak_bytes=1 << 40),
        original=Original(7, "kineto", 0.0),
        warnings=[shared, Notice("b", "here only")],
    )
    job = merge_ranks([first, second])
    assert (job.step.samples_ms, job.step.median_ms, job.step.rank_median_ms) == ([[2, 5, 6]], 5, [3, 4])
    assert (job.coverage.ops, job.coverage.replayed, len(job.coverage.skipped), len(job.ops)) == (4, 3, 1, 4)
    assert (job.memory.peak_bytes, job.memory.input_bytes) == (1 << 40, None)
    assert (job.original.step_ms, job.original.linked) == (7, 0.25)
    assert [notice.code for notice in job.warnings] == ["a", "b"]


def test_dry_runs_merge_without_gaining_times():
    job = merge_repeats([merge_ranks([result_of([op(1, rank=rank)], []) for rank in range(2)])])
    assert (job.step.median_ms, job.step.samples_ms, job.step.rank_median_ms) == (None, [], None)
    assert [(row.replay_us, row.repeats_us) for row in job.ops] == [(None, None)] * 2


def test_repeats_stay_apart_and_ops_take_their_median():
    def repeat(time_us, samples, matches=True, **fields):
        batch = [CollectiveRow(0, 2, "send", [0, 1], 8000, t, custom_matches=matches) for t in (time_us, 1.0)]
        return result_of([op(1, replay_us=time_us, original_us=9)], [samples], collectives=batch, **fields)

    mismatch = Verification([Mismatch(0, 1, "aten::mm", "shape", "a", "b")])
    merged = merge_repeats(
        [
            repeat(4, [1, 2]),
            repeat(100, [3, 9], False, verification=mismatch),
            repeat(2, [4], verification=mismatch),
        ]
    )
    assert (merged.step.samples_ms, merged.step.median_ms) == ([[1, 2], [3, 9], [4]], 3)
    assert (merged.ops[0].replay_us, merged.ops[0].repeats_us, merged.ops[0].original_us) == (
        4,
        [4, 100, 2],
        9,
    )
    assert [(row.algbw_gbps, row.custom_matches) for row in merged.collectives] == [(2, False), (8, False)]
    assert len(merged.verification.mismatches) == 1


def test_an_op_skipped_in_any_repeat_counts_as_skipped():
    merged = merge_repeats([result_of([op(1, replay_us=5)]), result_of([op(1, status="skipped")])])
    assert (merged.coverage.replayed, merged.ops[0].status, merged.ops[0].replay_us) == (0, "skipped", None)


@pytest.mark.parametrize(
    ("kind", "sent_bytes", "factor"),
    [("all_reduce", None, 1.5), ("all_to_all", 500_000, 0.125)]
    + [(kind, None, 0.75) for kind in ("all_gather", "reduce_scatter", "gather", "scatter", "all_to_all")]
    + [(kind, None, 1) for kind in ("broadcast", "reduce", "send", "recv")],
)
def test_bus_bandwidth_on_four_ranks(kind, sent_bytes, factor):
    row = CollectiveRow(0, 1, kind, [0, 1, 2, 3], 4_000_000, 1000, original_us=2000, sent_bytes=sent_bytes)
    fill_bandwidth(result_of(collectives=[row]))
    assert (row.algbw_gbps, row.busbw_gbps) == (4, 4 * factor)
    assert (row.original_algbw_gbps, row.original_busbw_gbps) == (2, 2 * factor)


def test_no_bandwidth_without_data_or_a_time():
    rows = [CollectiveRow(0, 1, "barrier", [0, 1], 4, 10), CollectiveRow(0, 2, "all_reduce", [0, 1], 4)]
    fill_bandwidth(result_of(collectives=rows))
    assert {(row.algbw_gbps, row.busbw_gbps) for row in rows} == {(None, None)}
