"""`etreplay resize`: what it writes and says, and that the other commands take its output."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import etreplay
from benchmarks.resize import calls_of
from etreplay.cli.main import main
from etreplay.trace.job import open_job
from etreplay.transforms.resize.memory import heap_faults
from tests import warm_start
from tests.record.scripts import TORCHRUN
from tests.replaying import assert_whole, codes, host_pauses
from tests.resizing.programs import mlp, on_ones, recordings, resized


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return recordings(mlp, (2, 4), tmp_path_factory.mktemp("sources"))


@pytest.fixture(scope="module")
def made(sources, tmp_path_factory):
    return etreplay.resize(sources, sizes=(2, 4), to=64, output=tmp_path_factory.mktemp("made")).path


def command(*arguments):
    return main(list(map(str, arguments)))


def said(capsys):
    return " ".join("".join(capsys.readouterr()).split())


def test_it_has_no_original_and_says_that_it_was_resized(made, capsys):
    result = etreplay.replay(made, iters=1, verify=True, strict=True)
    assert_whole(result)
    assert (result.original.source, result.original.step_ms) == ("resized", None)
    assert {op.original_us for op in result.ops} == {None}
    assert result.trace.resized_to == 64
    assert command("inspect", made) == 0
    text = said(capsys)
    assert "resized to 64" in text and "Original none, since" in text and "lower bound" not in text


def test_it_keeps_the_hosts_time_between_ops(tmp_path):
    program = on_ones(lambda x: (x.sin(), time.sleep(0.03), x.cos()), int)
    [(before, pause_ms)] = host_pauses(resized(program, (2, 4), 4096, tmp_path).path)
    assert before == "aten::cos" and pause_ms > 25


def test_page_faults_grow_with_the_heap(sources, tmp_path):
    small, large = (replace(open_job(each).read(0).recording, page_faults=100) for each in sources)
    made = etreplay.resize(sources, sizes=(2, 4), to=4096, output=tmp_path / "resized")
    faults = [heap_faults([small, large], each.memory["cpu"]) for each in (small, large)]
    assert sum(faults) == pytest.approx(200, abs=2)
    assert heap_faults([small, large], open_job(made.path).read(0).recording.memory["cpu"]) > 10_000


def test_a_shared_copy_is_still_known_to_be_resized(made, sources, tmp_path):
    assert command("share", made, "-o", tmp_path / "copy") == 0
    result = etreplay.replay(tmp_path / "copy", iters=1, verify=True)
    assert_whole(result)
    assert (result.trace.resized_to, result.trace.shared) == (64, True) and result.original.step_ms is None
    assert not any(str(sources[0]) in path.read_text() for path in (tmp_path / "copy").iterdir())


def test_shared_copies_can_be_resized(made, sources, tmp_path):
    copies = [tmp_path / source.name for source in sources]
    assert [command("share", one, "-o", other) for one, other in zip(sources, copies, strict=True)] == [0, 0]
    from_copies = etreplay.resize(copies, sizes=(2, 4), to=64, output=tmp_path / "out")
    assert [call[::2] for call in calls_of(from_copies.path)] == [call[::2] for call in calls_of(made)]


def test_it_exports(made, tmp_path):
    assert command("export", made, "--to", "chakra", "-o", tmp_path / "step.et") == 0
    assert_whole(etreplay.replay(next(tmp_path.glob("step*.et")), iters=1, verify=True))
    assert command("export", made, "--to", "python", "-o", tmp_path / "step.py") == 0
    assert "64, 32" in (tmp_path / "step.py").read_text()


def test_it_compiles(made):
    result = etreplay.replay(made, mode="pt2", iters=1, verify=True)
    assert_whole(result)
    assert result.whole_step and "nothing_compiled" not in codes(result)


def test_the_gate_sees_the_work_grow(made, sources):
    small, large = (etreplay.replay(each, dry_run=True) for each in (sources[1], made))
    assert not etreplay.compare(small, large, by="work").passed
    assert etreplay.compare(large, large, by="work").passed


def test_fit_gives_the_largest_size_and_says_what_it_leaves_out(sources, tmp_path, capsys):
    assert command("resize", *sources, "--sizes", "2,4", "--fit", "10MB", "-o", tmp_path / "out") == 0
    found, text = etreplay.resize(sources, sizes=(2, 4), fit=10**7), said(capsys)
    assert f"fits in 10MB is {found.size:,}" in text and "The estimate leaves out" in text
    one_more = etreplay.resize(sources, sizes=(2, 4), to=found.size + 1)
    peak_bytes = etreplay.replay(tmp_path / "out", iters=1).memory.peak_bytes
    assert peak_bytes == pytest.approx(10**7, rel=0.01) and one_more.estimated_peak_bytes > 10**7


def test_fit_stops_at_the_end_of_a_table(tmp_path):
    table = torch.ones(100, 4)
    sources = recordings(on_ones(lambda x: table[torch.arange(len(x))], int), (8, 16), tmp_path)
    found = etreplay.resize(sources, sizes=(8, 16), fit="1GiB")
    assert found.size == 100 and "a table of 100" in found.limit


def test_fit_says_when_nothing_does(sources, capsys):
    assert command("resize", *sources, "--sizes", "2,4", "--fit", "1KB") == 2
    assert "no size fits in 1,000 bytes" in said(capsys)


def test_it_replaces_only_its_own_output(sources, tmp_path, capsys):
    def resize_into(folder, size):
        return command("resize", *sources, "--sizes", "2,4", "--to", size, "-o", folder)

    assert resize_into(tmp_path / "out", 8) == resize_into(tmp_path / "out", 16) == 0
    assert open_job(tmp_path / "out").read(0).resized.size == 16
    (tmp_path / "out/notes.txt").write_text("mine")
    assert resize_into(tmp_path / "out", 8) == resize_into(sources[0], 8) == 2
    text = said(capsys)
    assert "it holds notes.txt" in text and "it holds the original" in text
    assert (tmp_path / "out/notes.txt").exists()


def test_a_result_without_an_output_is_no_path(sources):
    with pytest.raises(etreplay.InputError, match="Give `resize` an `output`"):
        etreplay.replay(etreplay.resize(sources, sizes=(2, 4), to=8))


JOB = """
import sys

import etreplay
from benchmarks.zoo.distributed import WORKLOADS, process_group

with process_group():
    for batch in (8, 16, 72):
        step = WORKLOADS[sys.argv[1]].build(batch=batch)
        with etreplay.record(f"b{batch}", iters=1, profiled=1) as recorder:
            while not recorder.done:
                step()
                recorder.step()
"""


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallel", "pipeline"])
def test_all_ranks_are_resized_together(name, workplace):
    Path("job.py").write_text(JOB)
    subprocess.run([sys.executable, *TORCHRUN, "job.py", name], check=True)
    # In a new process, torch registers FSDP's ops only midway through.
    resize = ["-m", "etreplay", "resize", "b8", "b16", "--sizes", "8,16", "--to", "72", "-o", "resized"]
    cold = {warm_start.COLD: "1"} if name == "fsdp2" else {}
    subprocess.run([sys.executable, *resize], check=True, env=os.environ | cold)
    # FSDP may gather a weight again at its old address. Backward then reads the view that `linear` made.
    assert calls_of(Path("resized"), "aten::linear") == calls_of(Path("b72"), "aten::linear")
    result = etreplay.replay("resized", iters=1, verify=True)
    assert_whole(result)
    assert {each.rank for each in result.collectives} == {0, 1}
