"""The whole step from a profile alone, against the real step: `python -m benchmarks.profiles.whole_step`.

The workloads are host-bound, where the profiler's own cost matters most. The two take turns in one process.
"""

import tempfile
from pathlib import Path
from statistics import fmean, median

import torch
from torch.profiler import profile, schedule

from benchmarks.own_clock import period_ms
from benchmarks.zoo import WORKLOADS
from benchmarks.zoo.workload import Step
from etreplay.core.options import Options
from etreplay.jobs.replay import replay_here
from etreplay.trace.job import open_job

SIZES = {"tiny_ops": "full", "kv_sampling": "small", "gpt2": "small", "llama": "small"}
PROFILES, TURNS, STEPS = 5, 12, 10


def error_of(step: Step, with_stack: bool, path: Path) -> float:
    one_step = schedule(wait=1, warmup=2, active=1, repeat=1)
    with profile(record_shapes=True, with_stack=with_stack, schedule=one_step) as profiler:
        for _ in range(4):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    ratios = []

    def take_turns(timer) -> None:
        timer.time(3)
        whole = timer.whole
        for _ in range(TURNS):
            with torch.enable_grad():
                real_ms = period_ms(step, STEPS)
            whole.warm_up()
            ratios.append(fmean(whole.time(STEPS)) / real_ms)

    replay_here(open_job(path), Options(), take_turns)
    return median(ratios) - 1


if __name__ == "__main__":
    print(f"{'':<16}{'plain':>8}{'with_stack':>12}")
    for name, size in SIZES.items():
        step = WORKLOADS[name].build("cpu", size)
        with tempfile.TemporaryDirectory() as folder:
            plain, traced = (
                median(error_of(step, with_stack, Path(folder, "profile.json")) for _ in range(PROFILES))
                for with_stack in (False, True)
            )
        print(f"{name:<16}{plain:>+8.1%}{traced:>+12.1%}", flush=True)
