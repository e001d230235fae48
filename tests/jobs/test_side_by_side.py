"""Ranks that are read in forked processes."""

import os
import subprocess
import sys
from dataclasses import asdict

import psutil
import pytest

import etreplay
from benchmarks.generated_job import write_grid_job
from benchmarks.timeline.made_up import profiles
from etreplay.core import side_by_side as forking
from etreplay.core.errors import InputError
from etreplay.core.options import Options
from etreplay.jobs.inspect import inspect_job
from etreplay.trace.job import open_job


@pytest.fixture
def always_fork(monkeypatch):
    monkeypatch.setattr(forking, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(forking, "_room", lambda: 2)


def test_short_work_stays_in_this_process():
    assert set(forking.side_by_side(lambda _: os.getpid(), range(5))) == {os.getpid()}


def test_long_work_is_forked_and_keeps_its_order(always_fork):
    items, pids = zip(*forking.side_by_side(lambda item: (item, os.getpid()), range(9)), strict=True)
    assert items == tuple(range(9)) and os.getpid() not in pids[1:]
    assert not any(map(psutil.pid_exists, pids[1:]))


def test_a_job_gives_the_same_answers_either_way(tmp_path, request):
    profiles(tmp_path, [("kernel", 100), ("all_reduce", 50)], ranks=4)
    write_grid_job(traces := tmp_path.with_name(f"{tmp_path.name}-traces"), 4, row=2)

    def answers():
        found = [
            asdict(inspect_job(open_job(each), Options(), with_spans=False)) for each in (tmp_path, traces)
        ]
        return found, etreplay.load(tmp_path).what_if(gpu=2), str(etreplay.compare(tmp_path, tmp_path))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forking, "_room", lambda: 0)
        in_turn = answers()
    request.getfixturevalue("always_fork")
    assert answers() == in_turn


def test_a_later_ranks_error_reaches_the_caller(always_fork, tmp_path):
    trace = etreplay.load(profiles(tmp_path, [("kernel", 100), ("all_reduce", 50)], ranks=4))
    (tmp_path / "rank3.json").unlink()
    with pytest.raises(InputError, match=r"cannot read .*rank3\.json"):
        trace.what_if(gpu=2)


def test_the_forks_end_with_a_parent_that_is_killed():
    code = """
import os, time
from etreplay.core import side_by_side as forking
forking._LEAST_SECONDS, forking._room = 0, lambda: 2
work = lambda item: item and (os.write(1, b"%d\\n" % os.getpid()), time.sleep(100))
list(forking.side_by_side(work, range(3)))
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        forks = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()
        assert parent.communicate(timeout=20)[0] == b""  # Each of the forks held the pipe open.
    assert len(set(forks)) == 2
