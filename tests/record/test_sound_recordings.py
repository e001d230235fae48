"""A sound recording gives no warning, and a job gives each of its warnings once."""

import pytest
import torch

import etreplay
from benchmarks.zoo import WORKLOADS
from etreplay.cli.main import main
from etreplay.core.notice import Notice, once_each
from tests.replaying import recorded


@pytest.mark.parametrize("name", ["tiny_ops", "expert_routing", "checkpointing", "kv_sampling"])
def test_the_zoo_and_its_shared_copies(name, tmp_path, capsys):
    folder = recorded(WORKLOADS[name].build("cpu", "small"), tmp_path / "recording")
    assert main(["share", str(folder), "-o", str(tmp_path / "copy")]) == 0
    assert main(["inspect", str(tmp_path / "copy")]) == 0
    assert "warning" not in capsys.readouterr().err
    assert etreplay.replay(folder, dry_run=True).warnings == []


def test_a_job_of_several_ranks(request):
    assert etreplay.replay(request.config.rootpath / "traces/ddp", dry_run=True).warnings == []


def test_a_label_that_the_observer_does_not_escape(tmp_path):
    def step():
        with torch.profiler.record_function('layer "a\\b"'):
            torch.ones(4).relu()

    result = etreplay.replay(recorded(step, tmp_path), dry_run=True)
    assert result.warnings == [] and result.ops[-1].scope == ['layer "a\\b"']


def test_what_every_rank_says_is_said_once():
    cut = [Notice("salvaged", f"rank{rank}.et.json: it lost {rank * 900:,} nodes.") for rank in (1, 2, 10)]
    other = [Notice("salvaged", "rank1.et.json: it is empty."), Notice("repaired", cut[0].message)]
    first = Notice("salvaged", "rank1.et.json: it lost 900 nodes. (2 more like it.)")
    assert once_each([*cut, *other, *cut]) == [first, *other]
