"""Which files are taken for the job, and which device they are of. The profiles are made up."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

import etreplay
from etreplay.cli.main import main
from etreplay.core.options import Options
from etreplay.jobs.inspect import inspect_job
from etreplay.trace.job import open_job
from tests.observe import observe
from tests.replaying import codes

PROFILES = Path(__file__).with_name("profiles")


def inspected(path):
    return inspect_job(open_job(path), Options())


def names(job):
    return [job.files[rank].source.path.name for rank in job.ranks]


def test_a_trace_and_a_profile_of_other_work_in_one_process_stay_apart(tmp_path):
    model = torch.nn.Linear(16, 16)
    trace = observe(lambda: model(torch.ones(2, 16)), tmp_path, "small")
    with profile(record_shapes=True) as profiler:
        model(torch.ones(512, 16))
    profiler.export_chrome_trace(str(tmp_path / "big.json"))
    assert "[512, 16]" in etreplay.replay(tmp_path / "big.json", dry_run=True).ops[-1].shapes
    small = etreplay.replay(trace, dry_run=True)
    assert small.original.step_ms is None and "kineto_other_run" in codes(small)


def test_a_trace_of_a_part_does_not_stand_for_the_named_profile(tmp_path):
    model, x = torch.nn.Linear(16, 16), torch.ones(2, 16)
    observe(lambda: model(x), tmp_path, "forward")
    with profile(record_shapes=True) as profiler:
        model(x).sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "whole.json"))
    assert names(open_job(tmp_path / "whole.json")) == ["whole.json"]


@pytest.mark.parametrize("cold_name", ["a.json", "z.json"])
def test_a_cold_profile_is_passed_over_whatever_it_is_called(tmp_path, cold_name):
    cold, warm, *_ = sorted((PROFILES / "cold-first").iterdir())
    shutil.copy(cold, tmp_path / cold_name)
    shutil.copy(warm, tmp_path / "m.json")
    for folder in (tmp_path, PROFILES / "cold-first"):
        assert inspected(folder).ranks[0].original.step_ms == pytest.approx(20, abs=0.1)


@pytest.mark.parametrize("step", [9, 19])
def test_a_step_is_found_in_whichever_folder_holds_it(step, tmp_path):
    folder, saved = PROFILES / "by-iteration", tmp_path / "found.json"
    assert main(["inspect", str(folder), "--step", str(step), "--json", str(saved)]) == 0
    assert [rank["step"] for rank in json.loads(saved.read_text())["ranks"]] == [step, step]
    trace = etreplay.load(folder)
    assert etreplay.replay(trace, step=step, dry_run=True).trace.step == step
    assert len(trace.graph(rank=1, step=step)) == 4


@pytest.mark.parametrize("lost, step", [("iteration_10", 19), ("iteration_20", 9)])
def test_a_window_that_lacks_a_rank_is_passed_over(tmp_path, lost, step):
    folder = shutil.copytree(PROFILES / "by-iteration", tmp_path / "job")
    (folder / lost / "rank1_trace.json").unlink()
    assert [rank.step for rank in inspected(folder).ranks] == [step, step]


@pytest.mark.parametrize("name, word", [("frontend-beside-workers", "dp0"), ("merged-beside-ranks", "TP-")])
@pytest.mark.parametrize("claims_rank_0", [False, True])
def test_only_the_ranks_own_files_are_the_job(tmp_path, name, word, claims_rank_0):
    folder = shutil.copytree(PROFILES / name, tmp_path / "job")
    other = next(path for path in folder.iterdir() if word not in path.name)
    if claims_rank_0:
        content = json.loads(gzip.decompress(other.read_bytes()))
        other.write_text(json.dumps({"distributedInfo": {"rank": 0, "world_size": 2}} | content))
    assert [word in each for each in names(open_job(folder))] == [True, True]
    assert not inspected(folder).problems


def test_all_ranks_take_the_same_steps():
    found = inspected(PROFILES / "rank-steps")
    assert not found.problems and [rank.chosen for rank in found.ranks] == [[3, 4], [3, 4]]
    assert etreplay.replay(PROFILES / "rank-steps", rank=1, dry_run=True).trace.steps == [3, 4]


@pytest.mark.parametrize("kind, name", [("mps", "Apple GPU"), ("npu", "Ascend NPU")])
def test_a_device_without_kernels_is_named_and_gets_no_verdict(kind, name):
    [rank] = inspected(PROFILES / f"{kind}.json").ranks
    assert rank.original.device == name and rank.devices[0].startswith(kind)
    assert rank.activity is None


def test_intels_gpu_is_not_called_cuda(tmp_path):
    text = max((PROFILES / "cold-first").iterdir()).read_text()
    (tmp_path / "xpu.json").write_text(text.replace("cuda_runtime", "xpu_runtime"))
    [rank] = inspected(tmp_path / "xpu.json").ranks
    assert rank.devices == ["xpu:0"] and rank.activity.on_gpu
    assert etreplay.replay(tmp_path / "xpu.json", iters=1, device="cpu").coverage.replayed == 4
