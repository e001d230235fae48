"""Record a CUDA step, replay it, and look at what the replay put on the GPU."""

import json
from functools import partial
from statistics import median

import torch

import etreplay
from benchmarks.gpu_check.profiles import last_step
from etreplay.core.options import Options
from etreplay.jobs.replay import replay_here
from etreplay.jobs.run import default_mode
from etreplay.pipeline import host_work_alone
from etreplay.trace.job import open_job
from tests.replaying import assert_whole


def replay_in_process(trace, **options):
    """Unlike `etreplay.replay`, which starts a process that has never profiled. A test can watch this one."""
    job = open_job(trace)
    options = Options(**{"mode": default_mode(job, options.get("device"))} | options)
    return etreplay.Result(**vars(replay_here(job, options, profile_host=partial(host_work_alone, job))))


def replayed(trace, **options):
    """The result, which is whole and has no mismatch."""
    result = replay_in_process(trace, **{"iters": 2, "warmup": 0, "verify": True} | options)
    assert_whole(result)
    return result


def launches_of(trace, folder, **options):
    """The Kineto events of one replayed step's kernels and copies."""
    result = replay_in_process(trace, iters=1, warmup=0, profile=folder / "replayed.json", **options)
    assert result.coverage.skipped == []
    return last_step(folder / "replayed.json")


def keep_busy(time_ms):
    """The current stream, on a GPU with an H100's clock."""
    torch.cuda._sleep(int(time_ms * 1.98e6))


def recorded_step_ms(step, folder):
    with etreplay.record(folder, iters=3, profiled=1) as recorder:
        while not recorder.done:
            step()
            recorder.step()
    return median(json.loads((folder / "rank0.recording.json").read_text())["step_ms"])


def rewrite(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))
