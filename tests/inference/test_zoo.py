"""Real workloads from their profiles alone, against their Execution Traces."""

import pytest

import etreplay
from benchmarks.profiles.zoo import computing_ops, record_both
from benchmarks.zoo import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_profile_gives_the_ops_and_the_memory_of_the_trace(tmp_path, name, one_thread):
    traced, inferred = map(etreplay.load, record_both(WORKLOADS[name].build(), tmp_path))
    assert computing_ops(inferred.graph()._graph) == computing_ops(traced.graph()._graph)
    result = etreplay.replay(inferred, iters=1, warmup=0, strict=True)
    assert not {"not_finite", "results_differ"} & {warning.code for warning in result.warnings}
    peak_bytes = traced._inspect().ranks[0].estimated_peak_bytes
    assert result.memory.estimated_peak_bytes == pytest.approx(peak_bytes, rel=0.25)
