"""Recording a step that takes much time or room."""

import gzip
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import etreplay
from etreplay.cli.main import main
from etreplay.core import files
from etreplay.core.errors import InputError
from etreplay.recorder import launch, phases
from etreplay.recorder.folder import amend
from etreplay.trace.job import open_job
from tests.record.files import listing
from tests.record.scripts import SHORT, run, script
from tests.replaying import assert_whole, recorded

pytestmark = pytest.mark.usefixtures("workplace")
PACKED = ["rank0.et.json.gz", "rank0.kineto.json.gz", "rank0.recording.json"]


def step(batch=2):
    return (torch.ones(batch, 5) @ torch.ones(5, 3)).relu()


@pytest.fixture
def all_files_are_large(monkeypatch):
    monkeypatch.setattr(files, "LARGE_BYTES", 0)


def test_large_files_are_gzipped_json_and_replace_the_plain_ones(monkeypatch):
    folder = recorded(step, Path("out"))
    plain = listing(folder)
    with monkeypatch.context() as patch:
        patch.setattr(files, "LARGE_BYTES", 0)
        assert listing(recorded(step, folder)) == PACKED
    trace, profile = (json.loads(gzip.decompress((folder / name).read_bytes())) for name in PACKED[:2])
    assert "aten::mm" in {node["name"] for node in trace["nodes"]} & {
        e["name"] for e in profile["traceEvents"]
    }
    assert_whole(result := etreplay.replay(folder, iters=1, verify=True))
    assert result.original.source == "unprofiled" and result.whole_step
    assert listing(recorded(step, folder)) == plain != PACKED


def test_large_copies_are_gzipped_and_can_be_written_again(all_files_are_large):
    for batch in (2, 4):
        recorded(lambda batch=batch: step(batch), Path(f"b{batch}"))
    for _ in range(2):
        assert main(["share", "b2", "-o", "shared"]) == 0
        assert main(["resize", "b2", "b4", "--sizes", "2,4", "--to", "16", "-o", "resized"]) == 0
    for folder, shapes in (("shared", "[2, 5]"), ("resized", "[16, 5]")):
        assert listing(Path(folder)) == [PACKED[0], PACKED[2]]
        assert any(shapes in row.shapes for row in etreplay.replay(folder, iters=1).ops)


def test_a_later_profile_replaces_one_that_was_packed_otherwise(monkeypatch):
    with etreplay.record("out", warmup=1, iters=1, profiled=1) as recorder:
        sidecars = []
        monkeypatch.setattr(phases.Phases, "_add_times", lambda _, sidecar, *more: sidecars.append(sidecar))
        while not recorder.done:
            step()
            recorder.step()
    monkeypatch.setattr(files, "LARGE_BYTES", 0)
    assert amend(Path("out"), sidecars[0], Path(shutil.copy("out/rank0.kineto.json", "later.json")))
    assert listing(Path("out")) == ["rank0.et.json", *PACKED[1:]]


@pytest.mark.parametrize(("options", "profiled"), [((), 1), (("--profiled", "3"), 3)])
def test_fewer_long_steps_are_profiled_unless_a_count_is_given(options, profiled):
    body = """
        from etreplay.recorder import phases
        phases.MOST_CALLS = 10
        for _ in range(16):
            train()
    """
    assert run(*script(body), options=options) == 0
    assert open_job("out").read().baseline.steps == profiled


LONG = """
    import time
    def generate():
        for token in range(60):
            model(torch.ones(2, 4))
            time.sleep(0.005)
        sizes = [os.path.getsize(f"{where}/{name}") for where, _, names in os.walk("out") for name in names]
        print("drafted", sum(sizes))
    for _ in range(6):
        generate()
    print("the end")
"""


def test_a_trace_stops_in_the_middle_of_its_step_at_the_limit_and_the_script_runs_on(capfd):
    options = (*SHORT, "--step-on", "generate")
    assert run(*script(LONG), options=options) == 0
    drafted = int(re.findall(r"drafted (\d+)", capfd.readouterr().out)[0])
    before = {path: path.read_bytes() for path in Path("out").iterdir() if path.is_file()}
    with pytest.raises(InputError, match=r"passed the limit of 1e-05 GB\. Raise --max-gb"):
        run(*script(LONG), options=(*options, "--max-gb", "1e-5"))
    out = capfd.readouterr().out
    assert out.endswith("the end\n")
    assert max(map(int, re.findall(r"drafted (\d+)", out))) < sum(map(len, before.values())) + drafted * 0.8
    assert {path: path.read_bytes() for path in Path("out").iterdir() if not path.is_dir()} == before
    assert not list(Path("out").glob(".*"))


def test_a_trace_stops_before_the_disk_is_full(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    def long_step():
        for _ in range(2000):
            step()

    with pytest.raises(InputError, match="would fill the disk"):
        recorded(long_step, Path("out"))
    assert not list(Path("out").rglob("*"))


def test_a_slow_recording_says_what_it_is_doing(capfd, monkeypatch):
    monkeypatch.setattr(launch, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(launch, "_PROGRESS_SECONDS", 0.02)
    assert run(*script(LONG), options=(*SHORT, "--step-on", "generate")) == 0
    assert re.search(r"etreplay: tracing step \d, with \d+ MB drafted", capfd.readouterr().err)
