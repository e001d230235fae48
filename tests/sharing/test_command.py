"""`etreplay share`: where it writes, what it says, and that every kind of trace survives it."""

import os
import signal
import sys
from collections import Counter

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.report.replay.summary import subject
from tests.record.scripts import TORCHRUN, run, script
from tests.replaying import assert_whole, recorded


@torch.library.custom_op("sharing_test::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def share(trace, folder):
    return main(["share", str(trace), "-o", str(folder)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def original(tmp_path):
    x = torch.ones(4, 4)
    return recorded(lambda: halve(x @ x).relu(), tmp_path / "original")


def test_it_says_what_the_copy_still_discloses(original, tmp_path, capsys):
    assert share(original, tmp_path / "copy") == 0
    said = " ".join(capsys.readouterr().out.split())
    assert all(word in said for word in ("shapes", "sharing_test::halve", torch.__version__, "took"))


def test_it_lists_the_results_of_item_that_remain_and_no_others(tmp_path, capsys):
    table, row, length = torch.ones(9000, 2), torch.tensor(7531), torch.tensor(8642)
    share(recorded(lambda: table[row] + table[:length], tmp_path / "original"), tmp_path / "copy")
    said = capsys.readouterr().out
    assert "8642" in said and "7531" not in said


@pytest.mark.parametrize("low, high", [(20, 30), (10.5, 20), (-30, -20), (0.11, 0.12), (2.9, 3.1)])
def test_the_ends_of_a_range_stay_in_order(low, high, tmp_path):
    x = torch.ones(8)
    share(recorded(lambda: x.histc(4, low, high), tmp_path / "original"), tmp_path / "copy")
    assert_whole(etreplay.replay(tmp_path / "copy", iters=1, verify=True))


def test_the_copy_keeps_the_originals_times_and_says_what_it_is(original, tmp_path):
    share(original, tmp_path / "copy")
    before, after = (etreplay.replay(each, iters=1, verify=True) for each in (original, tmp_path / "copy"))
    assert_whole(after)
    assert after.original.step_ms == before.original.step_ms
    assert [op.original_us for op in after.ops] == pytest.approx(
        [op.original_us for op in before.ops], abs=0.01
    )
    assert after.original.peak_bytes == before.original.peak_bytes > 0
    assert after.trace.shared and not before.trace.shared and "a shared copy" in subject(after)


@pytest.mark.parametrize(
    "target, cause",
    [("original", "holds the original"), ("original/copy", "lies within"), ("notes", "no earlier output")],
)
def test_it_writes_only_where_nothing_else_is(original, tmp_path, capsys, target, cause):
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "todo.txt").write_text("private")
    before = contents(tmp_path)
    assert share(original, tmp_path / target) == 2
    assert cause in " ".join(capsys.readouterr().err.split())
    assert contents(tmp_path) == before


def test_an_earlier_copy_is_replaced_but_another_recording_is_not(original, tmp_path):
    assert share(original, tmp_path / "copy") == share(original, tmp_path / "copy") == 0
    before = contents(original)
    assert share(tmp_path / "copy", original) == 2
    assert contents(original) == before


def test_a_trace_that_was_put_into_an_earlier_copy_is_not_replaced(original, tmp_path):
    assert share(original, tmp_path / "copy") == 0
    (tmp_path / "copy/rank0.et.json").write_bytes((original / "rank0.et.json").read_bytes())
    before = contents(tmp_path)
    assert share(original, tmp_path / "copy") == 2
    assert contents(tmp_path) == before


def test_sigterm_leaves_nothing_and_sigkill_nothing_in_the_way(original, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(
            "etreplay.transforms.share.trace.write_recording", lambda *_: os.kill(os.getpid(), signal.SIGTERM)
        )
        share(original, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    (tmp_path / "copy/.etreplay-0123abcd").mkdir(parents=True)
    assert share(original, tmp_path / "copy") == 0
    assert sorted(os.listdir(tmp_path / "copy")) == ["rank0.et.json", "rank0.recording.json"]


def test_the_copy_of_a_distributed_job_replays_its_collectives(workplace):
    script("""
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        for _ in range(9):
            train()
        del model  # If it keeps gloo's threads until Python exits, they abort now and then.
        torch.distributed.destroy_process_group()
    """)
    assert run(sys.executable, *TORCHRUN, "train.py") == share("out", "copy") == 0
    result = etreplay.replay("copy", iters=1, warmup=0, verify=True)
    assert_whole(result)
    assert [(row.kind, row.group, row.bytes) for row in result.collectives] == [
        ("all_reduce", [0, 1], 80)
    ] * 2


@pytest.mark.parametrize(
    "pattern",
    [
        *("simple-add/*_et*", "resnet-1.0.3/*", "resnet-1.1.0-rank1of2/*", "all-gather-1.0.2/*", "triton/*"),
        *("chakra-from-1.1.1", "chakra-synthetic/all_to_all", "*/h100-bert-small*", "*/mi300-vit*"),
    ],
)
def test_the_copy_of_a_public_trace_has_its_ops_and_their_dependencies(pattern, corpus, tmp_path):
    (path,) = corpus.glob(pattern)
    assert share(path, tmp_path / "copy") == 0
    before, after = (etreplay.load(each).graph().to_networkx() for each in (path, tmp_path / "copy"))
    assert set(after.edges) == set(before.edges)
    assert torchs_ops(after) == torchs_ops(before) and len(after) == len(before) > 0


def torchs_ops(dag):
    return Counter(name for _, name in dag.nodes("name") if name.startswith(("aten::", "c10d::")))
