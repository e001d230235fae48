"""Held work in real recordings."""

import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.report.replay.summary import headline
from tests.cli.test_readme import blocks
from tests.operators.test_equivalents import installed
from tests.replaying import recorded

ROOT = Path(__file__).parents[2]
DDP, PAUSE_MS = ROOT / "traces/ddp", 40


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    """It has an op of a library that is gone afterwards."""
    square, linear = torch.ones(64, 64), torch.nn.Linear(64, 64)
    with installed("gone::pause(Tensor(a!) x) -> ()", lambda x: time.sleep(PAUSE_MS / 1e3)) as pause:
        return recorded(
            lambda: (pause(x := square.sin()), linear(x.cos())), tmp_path_factory.mktemp("pauses")
        )


def held(result):
    return {op.name: op.held_us / 1e3 for op in result.ops if op.held_us}


@pytest.mark.parametrize("mode", ["eager", "pt2"])
def test_on_like_hardware_what_cannot_run_is_held_in_the_whole_step_alone(trace, mode):
    result = etreplay.replay(trace, iters=3, mode=mode)
    [(name, held_ms)] = held(result).items()
    assert name == "gone::pause" and [skip.name for skip in result.coverage.skipped] == [name]
    assert result.whole_step.median_ms >= result.whole_step.held_ms == pytest.approx(held_ms)
    assert result.step.median_ms < PAUSE_MS <= held_ms and "of it held" in headline(result)


def test_on_other_hardware_only_what_is_asked_for(trace):
    other = {"threads": 1 + (torch.get_num_threads() == 1), "iters": 1}
    assert etreplay.replay(trace, **other).whole_step.held_ms is None
    assert list(held(etreplay.replay(trace, hold="GONE::*", **other))) == ["gone::pause"]


def test_a_glob_picks_an_op_out_of_a_composite(trace):
    result = etreplay.replay(trace, hold="aten::addmm", iters=1)
    assert list(held(result)) == ["gone::pause", "aten::addmm"]
    assert [op.status for op in result.ops if op.name == "aten::t"] == ["replayed"]


def test_with_everything_held_nothing_is_compared(trace):
    result = etreplay.replay(trace, hold="*", iters=3)
    assert result.coverage.replayed == 0 and result.whole_step.median_ms >= PAUSE_MS
    assert "times the original" not in headline(result)


def test_a_gate_fails_where_work_was_newly_held(trace):
    base, new = (etreplay.replay(trace, iters=1, hold=hold) for hold in ([], "aten::cos"))
    assert [each.code for each in etreplay.compare(base, new, by="work").failures] == ["lost_coverage"]


def test_a_lone_ranks_collectives_take_the_networks_time_and_pass_strict():
    result = etreplay.replay(DDP, rank=1, network="10MB/s", iters=2, threads=1, strict=True)
    expected_us = [row.bytes / 10 for row in result.collectives]
    rows = [op for op in result.ops if op.kind == "collective"]
    waiting_us = [op.held_us - us for op, us in zip(rows, expected_us, strict=True)]
    assert all(-1 < us < row.original_us for row, us in zip(result.collectives, waiting_us, strict=True))
    assert {op.status for op in rows} == {"skipped"}
    assert result.whole_step.median_ms >= max(expected_us) / 1e3


def test_the_other_ranks_files_tell_its_waiting():
    result = etreplay.replay(DDP, rank=1, iters=1, threads=1)
    assert [each.waiting_ms is not None for each in result.timeline.activities] == [True, True]


def test_a_job_holds_all_of_its_collectives():
    result = etreplay.replay(DDP, hold="c10d::*", iters=1, threads=1)
    assert {op.rank for op in result.ops if op.held_us and op.kind == "collective"} == {0, 1}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("{trace} --hold nothing*", "matches no op or kernel"),
        ("{trace} --hold * --skip aten::cos", "cannot be timed"),
        ("{ddp} --network 1GB/s", "Add --rank N"),
        ("{ddp} --rank 0 --network {trace}/rank0.recording.json", "no table"),
        ("inspect {trace} --network 1GB/s", "no transfer"),
    ],
)
def test_what_cannot_be_held_is_refused(trace, capfd, words, cause):
    assert main(words.format(trace=trace, ddp=DDP).split()) == 2
    assert cause in capfd.readouterr().err


def test_the_commands_of_the_manual(tmp_path, monkeypatch, capfd):
    for folder in ("traces/ddp", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for line in "".join(blocks("docs/one-gpu.md", "sh")).splitlines():
        words = [
            sys.executable if word == "python" else word for word in shlex.split(line, comments=True)[1:]
        ]
        is_replay = words[0] not in ("record", "inspect")
        assert main([*words, *("--iters", "2", "--warmup", "0") * is_replay]) == 0, line
    printed = capfd.readouterr().out
    assert (
        "job of 512 ranks, recorded under the fake process group" in printed and "12 collectives" in printed
    )
