"""The memory of collectives' buffers."""

import etreplay
from benchmarks.generated_job import RankTrace
from etreplay.cli.main import main

MIB = 1 << 20


def test_the_estimate_holds_them(tmp_path, capsys):
    for rank in range(2):
        trace = RankTrace(rank, {"0": [0, 1]})
        trace.wait(trace.all_reduce(trace.tensor(256 * MIB)))
        trace.save(tmp_path)
    assert etreplay.replay(tmp_path, dry_run=True).memory.estimated_peak_bytes == 1024 * MIB
    assert main(["inspect", str(tmp_path)]) == 0 and "1.00 GiB" in capsys.readouterr().out


def test_they_do_not_outlive_their_calls(tmp_path):
    for rank in range(2):
        trace = RankTrace(rank, {"0": [0, 1]})
        shard = trace.tensor(MIB // 8)
        for _ in range(100):
            trace.wait(trace.exchange("_allgather_base_", trace.full(0.0, MIB // 4), shard))
        trace.save(tmp_path)
    memory = etreplay.replay(tmp_path, iters=1, warmup=0, threads=1).memory
    assert memory.estimated_peak_bytes == 1.5 * MIB <= memory.peak_bytes <= 4 * MIB
