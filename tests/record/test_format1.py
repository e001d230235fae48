"""A recording in format 1. It is never made again: every later release must open it whole."""

from pathlib import Path

import etreplay

RECORDING = Path(__file__).parents[1] / "recordings" / "format1"


def test_it_replays_with_its_times_numbers_and_contents():
    result = etreplay.replay(RECORDING, iters=1, warmup=0, verify=True, strict=True)
    original = result.original
    assert (original.source, original.steps, original.linked, original.threads) == ("unprofiled", 3, 1, 1)
    assert original.page_faults is not None
    assert result.inputs.recorded and not result.inputs.lost_numbers
    assert [(row.recorded, row.replayed) for row in result.verification.scalars] == [(153, 153)]


def test_it_has_a_whole_step_and_calls_its_peak_a_lower_bound():
    result = etreplay.replay(RECORDING, iters=1, warmup=0)
    assert result.whole_step.median_ms > result.whole_step.host_ms > 0
    assert result.memory.lower_bound and result.original.peak_bytes is None
