"""What is found before any rank starts."""

import gzip
import json
import shutil

import pytest

import etreplay
from benchmarks.generated_job import RELEASES, RankTrace, write_grid_job
from etreplay.cli.main import main
from etreplay.core.options import Options
from etreplay.graph.build import build_graph
from etreplay.jobs.ranks.whole_job import check_ranks
from etreplay.trace.job import open_job
from tests.distributed.launching import ROOT


def write(folder, program, ranks=2, groups=None, release="2.12"):
    for rank in range(ranks):
        own = {name: members for name, members in (groups or {}).items() if rank in members}
        trace = RankTrace(rank, {"0": range(ranks), **own}, release)
        program(trace, rank)
        trace.save(folder)
    return folder


def refusal(folder, capsys):
    assert main([str(folder), "--device", "cpu"]) == 2
    return " ".join(capsys.readouterr().err.split())


def graph_of(folder, rank=0, **options):
    return build_graph(open_job(folder).read(rank), Options(**options))


@pytest.mark.parametrize("release", RELEASES)
def test_each_layout_gives_one_call_and_pairs_its_wait(tmp_path, release):
    def program(trace, rank):
        works = [trace.all_reduce(trace.tensor(4)), trace.all_reduce(trace.tensor(8))]
        works.append((trace.recv if rank else trace.send)(trace.tensor(2), 1 - rank))
        for work in reversed(works):
            trace.wait(work)

    graph = graph_of(write(tmp_path, program, release=release))
    calls, waits = graph.ops[:3], graph.ops[3:]
    assert [op.collective.kind for op in calls] == ["all_reduce", "all_reduce", "send"]
    assert [op.waits for op in waits] == [[op] for op in reversed(calls)]
    assert not graph.final_waits


def test_waits_tell_groups_and_transfers_with_one_sequence_number_apart(tmp_path):
    def program(trace, rank):
        works = [trace.all_reduce(trace.tensor(4), group) for group in ("0", "1")]
        works.append((trace.recv if rank else trace.send)(trace.tensor(2), 1 - rank))
        assert {work.sequence for work in works} == {1}
        for work in reversed(works):
            trace.wait(work)

    graph = graph_of(write(tmp_path, program, groups={"1": [0, 1]}))
    assert [op.waits for op in graph.ops[3:]] == [[op] for op in reversed(graph.ops[:3])]


def test_without_a_recorded_wait_the_first_reader_waits(tmp_path):
    def program(trace, rank):
        trace.all_reduce(tensor := trace.full(1.0, 4))
        trace.full(2.0, 4)
        trace.total(tensor, 8)

    ops = graph_of(write(tmp_path, program)).ops
    assert [(op.name, op.waits) for op in ops if op.waits] == [("aten::sum", [ops[1]])]


def test_one_name_can_stand_for_different_groups(tmp_path):
    for rank in range(4):
        trace = RankTrace(rank, {"0": range(4), "2": [rank & 2, rank | 1]})
        trace.all_reduce(trace.tensor(4 + (rank & 2)), "2")
        trace.save(tmp_path)
    result = etreplay.replay(tmp_path, dry_run=True)
    assert [row.group for row in result.collectives] == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert result.step.median_ms is None and result.collectives[0].replay_us is None


def test_a_collective_removed_from_a_real_trace_is_named(tmp_path, capsys):
    for rank in range(2):
        trace = json.loads(gzip.decompress((ROOT / f"traces/ddp/rank{rank}.et.json.gz").read_bytes()))
        calls = sorted(
            (node for node in trace["nodes"] if node["name"] == "c10d::allreduce_"), key=lambda n: n["id"]
        )
        if rank:
            trace["nodes"].remove(calls[-1])
        else:
            orphan = calls[-1]["id"]
        (tmp_path / f"rank{rank}.et.json").write_text(json.dumps(trace))
    message = refusal(tmp_path, capsys)
    assert f"rank 0 node {orphan} (all_reduce" in message and "no partner on rank 1" in message


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        (lambda t, rank: t.all_reduce(t.tensor(4 + rank)), "of 4 float32) would meet rank 1 node"),
        (lambda t, rank: t.all_reduce(t.tensor(4, dtype=("float32", "float16")[rank])), "of 4 float16"),
        (
            lambda t, rank: [t.wait(call(t.tensor(2), 1 - rank)) for call in (t.recv, t.send)],
            "these wait for each other: rank 0 node",
        ),
        (
            lambda t, rank: [t.wait(t.all_reduce(t.tensor(2), name)) for name in ("01", "10")[rank]],
            "these wait for each other",
        ),
        (
            lambda t, rank: t.exchange("alltoall_base_", t.tensor(3), t.tensor(3), [1, 2], [1, 2]),
            "expects 2 elements from rank 1",
        ),
        (lambda t, rank: t.send(t.tensor(2), 5), "names member 5 of ranks 0, 1"),
    ],
    ids=["size", "dtype", "both receive first", "crossed groups", "splits", "no such peer"],
)
def test_ranks_that_would_hang_are_refused(tmp_path, capsys, program, expected):
    assert expected in refusal(write(tmp_path, program, groups={"1": [0, 1]}), capsys)


@pytest.mark.parametrize("missing", [1, 3])
def test_a_missing_rank_is_named(tmp_path, capsys, missing):
    write(tmp_path, lambda trace, rank: trace.all_reduce(trace.tensor(4)), ranks=4)
    (tmp_path / f"rank{missing}.et.json").unlink()
    assert f"4 ranks, but there is no trace of rank {missing}." in refusal(tmp_path, capsys)


def test_more_ranks_than_gpus_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    write(tmp_path, lambda trace, rank: trace.all_reduce(trace.tensor(4)))
    with pytest.raises(etreplay.InputError, match="2 ranks need a GPU each, and this machine has 1"):
        check_ranks(open_job(tmp_path), Options())


def test_one_rank_runs_alone_and_says_so(tmp_path):
    lone = shutil.copy(ROOT / "traces/ddp/rank1.et.json.gz", tmp_path)
    for path, options in ((lone, {}), (ROOT / "traces/ddp", {"rank": 1})):
        result = etreplay.replay(path, iters=1, warmup=0, threads=1, **options)
        # The lone file has no profile beside it, so nothing says how long to hold its collectives.
        assert ("communication_not_timed" in {notice.code for notice in result.warnings}) == (path == lone)
        assert {(row.rank, row.replay_us) for row in result.collectives} == {(1, None)}


def test_a_grid_of_ranks_passes_a_dry_run(tmp_path):
    write_grid_job(tmp_path, 32, layers=1)
    result = etreplay.replay(tmp_path, dry_run=True)
    assert result.coverage.replayed == result.coverage.ops
    own = [row.group for row in result.collectives if row.rank == 9]
    assert own[:2] == [list(range(8, 16)), [1, 9, 17, 25]] and own[2:] == [list(range(32))] * 3


@pytest.mark.parametrize("ops", ["all", "comms"])
def test_a_ring_of_sizes_forwards_only_what_has_arrived(corpus, ops):
    graph = graph_of(corpus / "chakra-synthetic/ring", ops=ops)
    arrived = sent = 0
    for op in graph.ops:
        arrived += sum(waited.collective.kind == "recv" for waited in op.waits)
        if op.collective and op.collective.kind == "send":
            assert arrived == sent
            sent += 1
    assert sent == 14
